"""`report`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harness.cli.terminal import print_studies
from harness.errors import require
from harness.files import write_json
from harness.report.page import PAGE, write_report
from harness.report.results import RESULTS, RESULTS_FORMAT, Study, read_results


def main(command: str, arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("harness report", description="Make one page from saved results.")
    parser.add_argument(
        "results", nargs="+", type=Path, help="Folders that bench or compare wrote, or their results.json."
    )
    parser.add_argument("--out", type=Path, default=Path("lightning_logs", "report"), help="By default %(default)s.")
    given = parser.parse_args(arguments)
    studies: list[Study] = []
    for path in given.results:
        studies += [study for study in read_results(path) if study not in studies]
    there = read_results(given.out, flatten=False)[0] if (given.out / RESULTS).exists() else {"command": command}
    if there["command"] == command:
        write_json(given.out / RESULTS, {"format": RESULTS_FORMAT, "command": command, "studies": studies})
    else:
        require([there] == studies, f"{given.out} holds the results of {there['command']}. Choose another --out.")
    write_report(given.out, studies)
    print_studies(studies)
    print(f"\nReport: {given.out / PAGE}")
    return 0
