"""`diagnose`."""

from collections.abc import Sequence

from harness.cli.terminal import print_help
from harness.config.options import from_arguments, last
from harness.diagnosis.examination import PICTURE, Examination
from harness.diagnosis.presentation import TABLE, summary_text
from harness.errors import naming_flags
from harness.report.results import RESULTS
from harness.tracking.quiet import quieten

_OPTIONS = {
    "steps": "How many steps to take in each mode. By default 4.",
    "out": f"The folder for {RESULTS}, {TABLE} and {PICTURE}.",
    "loss_scale": "Try the fp16 modes, and show gradients, at this scale. By default a dynamic one.",
    "precision": "The mode to give advice for. By default 16-mixed. Every half mode is tried.",
}


def main(command: str, arguments: Sequence[str]) -> int:
    quieten()
    options = from_arguments(arguments, command)
    if last(options, "help"):
        closing = "It also takes the options of fit, such as --model, --data, --resume and --ckpt_path."
        print_help("diagnose [--config NAME_OR_FILE] [options]", _OPTIONS, closing)
        return 0
    examination = Examination(options)
    with naming_flags():
        print(summary_text(examination.carry_out()))
    print(f"\nSaved {RESULTS}, {TABLE} and {PICTURE} in {examination.folder}")
    return 0
