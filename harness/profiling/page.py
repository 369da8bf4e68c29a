"""A profile's tables, for the terminal and the page, and its pictures."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from harness.profiling.advice import Profile
from harness.report.render.drawing import Plot, colour, panel, plot, series_colour, shortened, styled
from harness.report.render.page import Section, write_page
from harness.report.render.tables import Table
from harness.report.stats.verdict import Verdict

_PARTS = {"Waiting for data": "data_ms", "Host work": "host_ms", "Device work": "device_ms"}
_SHADES = {"Waiting for data": colour(4), "Host work": colour(6), "Device work": colour(2)}
_PASSES = {"Forward": colour(7), "Backward": colour(3), "Outside layers": colour(0)}
_DRAWN = 8
_METHOD = (
    "The step was timed as `fit` runs it, with its CUDA graphs and compilation, and then traced for its kernels and "
    "waits. Host work that overlaps the GPU's costs nothing, and is left out. Layers and memory come from a second, "
    "eager run, so they show no gain from compilation or replay."
)


def description(profile: Profile) -> str:
    environment, replay = profile["environment"], profile["replay"]
    speedups = [name.replace("_", " ") for name in ("cuda_graph", "compile", "channels_last") if environment[name]]
    batch = [f"batch {profile['batch_size']}"] if profile["batch_size"] else []
    parts = [Path(profile["model"]).name, *batch, f"{profile['precision']} on {environment['device']}", *speedups]
    if not environment["cuda_graph"]:
        return ", ".join(parts)
    replayed = ["the whole step"] if replay["whole_step"] else replay["training"] + ["the update"] * replay["update"]
    return f"{', '.join(parts)}. Replayed: {shortened(', '.join(replayed), 200)}"


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.3f}" if value < 10 else f"{value:,.1f}"


def _kernel_name(name: str) -> str:
    """Without C++'s namespaces, the part that tells kernels apart fits on a line."""
    name = re.sub(r"^void |\(anonymous namespace\)::|\b(at|native|c10|std|cudnn)::", "", name)
    return name if len(name) <= 80 else f"{name[:79]}…"


def _layer_name(layer: dict[str, Any], length: int) -> str:
    return shortened(layer["name"], length) + (f" ({layer['kind']})" if layer["kind"] else "")


def tables(profile: Profile) -> dict[str, Table]:
    time, memory = profile["time"], profile["memory"]
    parts = (_PARTS | {"Wall time": "wall_ms"}).items()
    step = [[name, _figure(time[key]), f"{time[key] / time['wall_ms']:.0%}"] for name, key in parts]
    layers = [
        [
            _layer_name(each, 48),
            f"{each['parameters']:,}" if each["parameters"] else "",
            *map(_figure, (each["forward_ms"], each["backward_ms"] or None)),
            f"{each['share']:.0%}",
        ]
        for each in profile["layers"]
    ]
    kinds = [[each["name"], _figure(each["ms"]), f"{each['share']:.0%}"] for each in profile["kernel_kinds"]]
    kernels = [
        [_kernel_name(each["name"]), f"{each['calls']:.3g}", _figure(each["ms"]), f"{each['share']:.0%}"]
        for each in profile["kernels"]
    ]
    waiting = (
        "Waits for the GPU" if profile["environment"]["versions"].get("cuda") else "Lines that would wait for a GPU"
    )
    waits = [
        [
            f"{Path(each['file']).name}:{each['line']}  {shortened(each['code'], 64)}",
            f"{each['per_step']:.2g}",
            _figure(each["ms"]),
        ]
        for each in profile["waits"]
    ]
    holders = [
        [
            each["name"],
            _figure(each["mib"]),
            "".join(f"{shortened(top['name'], 48)}: {_figure(top['mib'])}" for top in each["layers"][:1]),
        ]
        for each in memory["holders"]
        if each["mib"] >= 0.001 * memory["peak_mib"]
    ]
    return {
        "step": Table([f"A step, as the mean of {time['timed_steps']:,}", "ms", "Share"], step),
        "Every layer": Table(["Layers, run eagerly", "Parameters", "Forward ms", "Backward ms", "Share"], layers),
        "kinds": Table(["Kinds of kernel", "ms", "Share"], kinds),
        "The costliest kernels": Table(["Kernels, under the profiler", "Calls", "ms", "Share"], kernels),
        "waits": Table([waiting, "Per step", "ms" * any(row[2] for row in waits)], waits),
        "peak": Table([f"The peak of {_figure(memory['peak_mib'])} MiB, run eagerly", "MiB", "Largest layer"], holders),
    }


@styled
def write_profile(path: Path, profile: Profile) -> None:
    table, time = tables(profile), profile["time"]
    most = max(_PARTS, key=lambda name: time[_PARTS[name]])
    headline = (
        f"A step takes {_figure(time['wall_ms'])} ms, of which {time[_PARTS[most]] / time['wall_ms']:.0%} is "
        f"{most.lower()}. Its memory peaks at {_figure(profile['memory']['peak_mib'])} MiB."
    )
    caption = "What holds a step up, and the layers that take most of the device's work."
    sections = [
        Section("Time", plots=[plot(caption, _time_panels(profile), _SHADES | _PASSES)]),
        Section("", [("", table[name]) for name in ("step", "kinds", "waits")]),
        *(Section(name, [("", table[name])], folded=True) for name in ("Every layer", "The costliest kernels")),
        Section("Memory", plots=[_memory_plot(profile)]),
        Section("", [("", table["peak"])], text=[profile["memory"]["advice"]]),
        Section("How this was measured", text=[_METHOD]),
    ]
    verdict = Verdict(headline, [change["text"] for change in profile["advice"]])
    write_page(path, "Where does a step go?", [(description(profile), verdict)], sections)


def _time_panels(profile: Profile) -> Iterator[Axes]:
    axes, times = panel("A step (ms)"), [profile["time"][key] for key in _PARTS.values()]
    starts = [sum(times[:at]) for at in range(len(times))]
    axes.barh([name.replace(" ", "\n", 1) for name in _PARTS], times, left=starts, color=list(_SHADES.values()))
    axes.invert_yaxis()
    yield axes
    axes, layers = panel("Layers, run eagerly (ms)", 4.6), profile["layers"][:_DRAWN]
    forward, backward = ([each[key] for each in layers] for key in ("forward_ms", "backward_ms"))
    axes.barh(
        range(len(layers)), forward, color=[_PASSES["Forward" if each["kind"] else "Outside layers"] for each in layers]
    )
    axes.barh(range(len(layers)), backward, left=forward, color=_PASSES["Backward"])
    axes.set_yticks(range(len(layers)), [_layer_name(each, 20) for each in layers], size=9)
    axes.invert_yaxis()
    yield axes


def _memory_plot(profile: Profile) -> Plot:
    """What lasts lies at the bottom."""
    held = profile["memory"]["over_time"]
    kinds = [kind for kind in held if max(held[kind], default=0) > 0.002 * profile["memory"]["peak_mib"]]
    kinds.sort(key=lambda kind: (min(held[kind]) < max(held[kind]), -min(held[kind]), kind))
    legend = {kind: series_colour(at) for at, kind in enumerate(kinds)}
    axes = panel("Tensors through a step (MiB)", 5.2, 3.1)
    if kinds:
        axes.stackplot(range(len(held[kinds[0]])), *map(held.get, kinds), colors=list(legend.values()), step="mid")
    axes.set(xticks=[], xlabel="Forward, backward and update, operation by operation", xmargin=0)
    return plot("What the device holds, run eagerly.", [axes], legend)
