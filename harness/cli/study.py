"""`bench` and `compare`."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict

from harness.cli.terminal import print_help, print_studies
from harness.config.options import from_arguments, last
from harness.errors import HarnessError
from harness.report.analysis import groups_of
from harness.report.page import PAGE, write_report
from harness.report.verdict import judge
from harness.study.plan import OWN_OPTIONS, SHARED_OPTIONS, make_plan
from harness.study.runner import run_study
from harness.study.store import choose_folder, save_study


def main(command: str, arguments: Sequence[str]) -> int:
    options = from_arguments(arguments, command)
    if last(options, "help"):
        closing = "It also takes the options of fit, such as --data, --lr, --compile and --trainer.*."
        print_help(f"{command} [--config NAME_OR_FILE] [options]", SHARED_OPTIONS | OWN_OPTIONS[command], closing)
        return 0
    plan = make_plan(command, options)
    folder = choose_folder(plan, options)
    study = run_study(plan, folder)
    study["verdicts"] = [{"about": group.title, **asdict(judge(group))} for group in groups_of(study)]
    save_study(folder, study)
    write_report(folder, [study])
    print_studies([study])
    for details in {result["traceback"] for result in study["cells"] if "traceback" in result}:
        print(f"\n{details}")
    print(f"\nReport: {folder / PAGE}")
    if command == "compare":
        print(f"Curves: tensorboard --logdir {shlex.quote(str(folder / 'runs'))}")
    if all(result["status"] == "crashed" for result in study["cells"]):
        raise HarnessError("Every run crashed.")
    return 0
