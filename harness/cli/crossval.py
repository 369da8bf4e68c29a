"""`crossval`."""

from collections.abc import Sequence

from harness.cli.terminal import print_wrapped
from harness.config.options import from_arguments
from harness.crossval.folds import FINAL_CONFIG, run_folds
from harness.crossval.results import conclude
from harness.data.interface import data_info
from harness.errors import Interrupted
from harness.export.table import TABLE
from harness.report.render.page import PAGE
from harness.report.render.tables import text_table
from harness.run.folder import pasteable
from harness.run.run import Run
from harness.study.store import results_folder


def main(command: str, arguments: Sequence[str]) -> int:
    options = from_arguments(arguments, command)
    with results_folder(command, options) as folder:
        try:
            verdict, table = conclude(folder, run_folds(options, folder, _announce))
        except Interrupted as stop:
            cause = str(stop).partition(".")[0]
            stop.args = (f"{cause}. To continue, repeat the command with --out {pasteable(folder)}.",)
            raise
    print(f"\n{text_table(table.headers, table.rows)}\n")
    for line in (verdict.headline, *verdict.reasons):
        print_wrapped(line, "")
    print(f"\nReport: {folder / PAGE}\nOut-of-fold predictions: {folder / TABLE}")
    print(f"To train the final model: harness fit --config {pasteable(folder / FINAL_CONFIG)}")
    return 0


def _announce(run: Run) -> None:
    print(f"\n{str(run.config.settings.name).capitalize()}: {data_info(run.data).overview()}", flush=True)
