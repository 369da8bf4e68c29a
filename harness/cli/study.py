"""`bench` and `compare`."""

import shlex
from collections.abc import Sequence

from harness.cli.terminal import print_help, print_studies
from harness.config.options import from_arguments, last
from harness.errors import HarnessError
from harness.report.render.page import PAGE
from harness.study.runner import run_study
from harness.study.variants import OWN_OPTIONS, SHARED_OPTIONS


def main(command: str, arguments: Sequence[str]) -> int:
    options = from_arguments(arguments, command)
    if last(options, "help"):
        closing = "It also takes the options of fit, such as --data, --compile and --trainer.*."
        print_help(f"{command} [--config NAME_OR_FILE] [options]", SHARED_OPTIONS | OWN_OPTIONS[command], closing)
        return 0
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
