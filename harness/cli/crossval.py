"""`crossval`."""

from collections.abc import Sequence
from pathlib import Path

from harness.cli.terminal import print_wrapped
from harness.config.options import from_arguments, single
from harness.crossval.folds import FINAL_CONFIG, run_folds
from harness.crossval.results import conclude
from harness.data.interface import data_info
from harness.errors import Interrupted
from harness.export.table import TABLE
from harness.files import made_folder
from harness.report.render.page import PAGE
from harness.report.render.tables import text_table
from harness.run.folder import LOGS, pasteable
from harness.run.run import Run
from harness.tracking.quiet import quieten


def main(command: str, arguments: Sequence[str]) -> int:
    options = from_arguments(arguments, command)
    quieten()
    out = single(options, "out")
    place = Path(out or Path(single(options, "trainer.default_root_dir") or "", LOGS, command)).expanduser()
    with made_folder(place, numbered=not out) as folder:
        try:
            verdict, table = conclude(folder, run_folds(options, folder, _announce))
        except Interrupted as stop:
            stop.args = (
                f"{str(stop).partition('.')[0]}. To continue, repeat the command with --out {pasteable(folder)}.",
            )
            raise
    print(f"\n{text_table(table.headers, table.rows)}\n")
    for line in (verdict.headline, *verdict.reasons):
        print_wrapped(line, "")
    print(f"\nReport: {folder / PAGE}\nOut-of-fold predictions: {folder / TABLE}")
    print(f"To train the final model: harness fit --config {pasteable(folder / FINAL_CONFIG)}")
    return 0


def _announce(run: Run) -> None:
    print(f"\n{str(run.config.settings.name).capitalize()}: {data_info(run.data).overview()}", flush=True)
