"""`profile`."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.cli.terminal import print_help, print_wrapped
from harness.config.options import from_arguments, last, number, without
from harness.files import staged, write_json
from harness.profiling.measure import measure
from harness.report.render.drawing import shortened
from harness.report.render.tables import text_table
from harness.report.results import RESULTS, RESULTS_FORMAT
from harness.study.store import out_folder, results_folder
from harness.tracking.quiet import quieten

TRACE = "trace.json"
_SHOWN = 8
_OPTIONS = {
    "steps": "How many batches to time. By default at least 32, and at least two seconds' worth.",
    "out": f"The folder for {RESULTS} and {TRACE}. By default lightning_logs/profile_N.",
}


def main(command: str, arguments: Sequence[str]) -> int:
    quieten()
    options = from_arguments(arguments, command)
    if last(options, "help"):
        closing = "It also takes the options of fit, such as --model, --data, --precision and --compile."
        print_help("profile [--config NAME_OR_FILE] [options]", _OPTIONS, closing)
        return 0
    out_folder(command, options)
    steps = number("steps", last(options, "steps"), int, 1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")  # of the callbacks that are set aside
    profile, trace = measure(without(options, _OPTIONS), steps)
    with results_folder(command, options) as folder, staged(folder) as draft:
        write_json(draft / RESULTS, {"format": RESULTS_FORMAT, "command": command, **profile})
        (draft / TRACE).write_bytes(trace)
    _print_time(profile)
    _print_lists(profile)
    print(f"\nSaved {folder / RESULTS} and {folder / TRACE}, which opens at ui.perfetto.dev.\n\nWhat would help most")
    for rank, change in enumerate(profile["advice"], 1):
        print_wrapped(change["text"], f"  {rank}. ")
    return 0


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.3f}" if value < 10 else f"{value:,.1f}"


def _kernel_name(name: str) -> str:
    """Without C++'s namespaces, the part that tells kernels apart fits on a line."""
    name = re.sub(r"^void |\(anonymous namespace\)::|\b(at|native|c10|std|cudnn)::", "", name)
    return name if len(name) <= 80 else f"{name[:79]}…"


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{text_table(headers, rows[:_SHOWN])}")


def _print_time(profile: dict[str, Any]) -> None:
    time, environment = profile["time"], profile["environment"]
    speedups = [name.replace("_", " ") for name in ("cuda_graph", "compile", "channels_last") if environment[name]]
    batch = [f"batch {profile['batch_size']}"] if profile["batch_size"] else []
    print(
        ", ".join(
            [Path(profile["model"]).name, *batch, f"{profile['precision']} on {environment['device']}", *speedups]
        )
    )
    if environment["cuda_graph"]:
        replay = profile["replay"]
        replayed = (
            ["the whole step"] if replay["whole_step"] else replay["training"] + ["the update"] * replay["update"]
        )
        print_wrapped(shortened(", ".join(replayed), 200), "Replayed: ")
    parts = {"Waiting for data": "data_ms", "Host work": "host_ms", "Device work": "device_ms", "Wall time": "wall_ms"}
    rows = [[name, _figure(time[key]), f"{time[key] / time['wall_ms']:.0%}"] for name, key in parts.items()]
    _table([f"A step, as the mean of {time['timed_steps']:,}", "ms", "Share"], rows)


def _print_lists(profile: dict[str, Any]) -> None:
    layers = [
        [
            shortened(each["name"], 48) + (f" ({each['kind']})" if each["kind"] else ""),
            f"{each['parameters']:,}" if each["parameters"] else "",
            *map(_figure, (each["forward_ms"], each["backward_ms"] or None)),
            f"{each['share']:.0%}",
        ]
        for each in profile["layers"]
    ]
    _table(["Layers, run eagerly", "Parameters", "Forward ms", "Backward ms", "Share"], layers)
    kinds = [[each["name"], _figure(each["ms"]), f"{each['share']:.0%}"] for each in profile["kernel_kinds"]]
    _table(["Kinds of kernel", "ms", "Share"], kinds)
    kernels = [
        [_kernel_name(each["name"]), f"{each['calls']:.3g}", _figure(each["ms"]), f"{each['share']:.0%}"]
        for each in profile["kernels"]
    ]
    _table(["Kernels, under the profiler", "Calls", "ms", "Share"], kernels)
    title = "Waits for the GPU" if profile["environment"]["versions"].get("cuda") else "Lines that would wait for a GPU"
    waits = [
        [
            f"{Path(each['file']).name}:{each['line']}  {shortened(each['code'], 64)}",
            f"{each['per_step']:.2g}",
            _figure(each["ms"]),
        ]
        for each in profile["waits"]
    ]
    _table([title, "Per step", "ms" * any(row[2] for row in waits)], waits) if waits else print(f"\n{title}: none")
    holders = [
        [
            each["name"],
            _figure(each["mib"]),
            *(f"{shortened(top['name'], 48)}: {_figure(top['mib'])}" for top in each["layers"][:1]),
        ]
        for each in profile["memory"]["holders"]
        if each["mib"] >= 0.001 * profile["memory"]["peak_mib"]
    ]
    _table([f"The peak of {_figure(profile['memory']['peak_mib'])} MiB, run eagerly", "MiB", "Largest layer"], holders)
