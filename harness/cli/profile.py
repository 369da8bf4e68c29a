"""`profile`."""

import os
import warnings
from collections.abc import Sequence

from harness.cli.terminal import print_table, print_wrapped
from harness.config.options import from_arguments, last, number, without
from harness.files import staged
from harness.profiling.measure import measure
from harness.profiling.page import description, tables, write_profile
from harness.report.render.page import PAGE
from harness.report.results import RESULTS, write_results
from harness.study.store import out_folder, results_folder

TRACE = "trace.json"
_SHOWN = 8


def main(command: str, arguments: Sequence[str]) -> int:
    options = from_arguments(arguments, command)
    out_folder(command, options)
    steps = number("steps", last(options, "steps"), int, 1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")  # of the callbacks that are set aside
    profile, trace = measure(without(options, ["steps", "out"]), steps)
    with results_folder(command, options) as folder, staged(folder) as draft:
        write_results(draft / RESULTS, command, profile)
        (draft / TRACE).write_bytes(trace)
        write_profile(draft / PAGE, profile)
    print_wrapped(description(profile))
    for table in tables(profile).values():
        print_table(table, _SHOWN) if table.rows else print(f"\n{table.headers[0]}: none")
    print("\nWhat would help most")
    for rank, change in enumerate(profile["advice"], 1):
        print_wrapped(change["text"], f"  {rank}. ")
    print()
    print_wrapped(profile["memory"]["advice"])
    print(f"\nReport: {folder / PAGE}\nTrace:  {folder / TRACE}, which opens at ui.perfetto.dev")
    return 0
