"""`bench`, `compare` and `report`."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from harness.cli.terminal import print_studies, print_table, print_wrapped
from harness.config.options import from_arguments
from harness.errors import HarnessError, require
from harness.files import staged
from harness.report.render.page import PAGE, write_report
from harness.report.render.side_by_side import runs_table, settings_table
from harness.report.results import RESULTS, read_saved, write_results
from harness.run.saved import gather
from harness.study.runner import run_study


def main(command: str, arguments: Sequence[str]) -> int:
    if command == "report":
        return _report(command, arguments)
    options = from_arguments(arguments, command)
    study, folder = run_study(command, options, shlex.join(["harness", command, *arguments]))
    print_studies([study])
    for details in {result["traceback"] for result in study["cells"] if "traceback" in result}:
        print(f"\n{details}")
    print(f"\nReport: {folder / PAGE}")
    if command == "compare":
        print(f"Curves: tensorboard --logdir {shlex.quote(str(folder / 'runs'))}")
    if all(result["status"] == "crashed" for result in study["cells"]):
        raise HarnessError("Every run crashed.")
    return 0


def _report(command: str, arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("harness report", description="Make one page from saved results or runs.")
    sources = "Folders that fit, bench or compare wrote, a folder of them, or a results.json."
    parser.add_argument("results", nargs="+", type=Path, help=sources)
    parser.add_argument("--out", type=Path, default=Path("lightning_logs", "report"), help="By default %(default)s.")
    given = parser.parse_args(arguments)
    studies, runs = gather(given.results)
    require(not given.out.is_file(), f"--out must be a folder, but {given.out} is a file.")
    there = read_saved(given.out) if (given.out / RESULTS).exists() else {"command": command}
    own = there["command"] == command
    problem = f"{given.out} holds the results of {there['command']}. Choose another --out."
    require(own or ([there] == studies and not runs), problem)
    with staged(given.out) as draft:
        if own:
            write_results(draft / RESULTS, command, {"studies": studies, "runs": runs})
        write_report(draft, studies, runs)
    print_studies(studies)
    if runs:
        print_table(runs_table(runs))
        settings = settings_table(runs)
        if settings.rows:
            print(f"\n{settings.headers[1]}")
        for name, differing in settings.rows:
            print_wrapped(differing, f"  {name}: ")
    print(f"\nReport: {given.out / PAGE}")
    return 0
