"""`diagnose`."""

from collections.abc import Sequence

from harness.config.options import from_arguments
from harness.diagnosis.examination import PICTURE, Examination
from harness.diagnosis.presentation import TABLE, summary_text
from harness.errors import naming_flags
from harness.report.results import RESULTS


def main(command: str, arguments: Sequence[str]) -> int:
    options = from_arguments(arguments, command)
    examination = Examination(options)
    with naming_flags():
        print(summary_text(examination.carry_out()))
    print(f"\nSaved {RESULTS}, {TABLE} and {PICTURE} in {examination.folder}")
    return 0
