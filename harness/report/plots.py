"""The page's plots."""

import io
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.precision.modes import MODES
from harness.report.analysis import Group, Row
from harness.report.tables import BURN_IN_POINTS

# A palette that colour-blind readers can tell apart, in the order of the table of modes.
_COLOURS = dict(
    zip(
        (mode.name for mode in MODES),
        ("#555555", "#000000", "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9"),
        strict=True,
    )
)
_ABOVE: Any = "outside upper center"
STYLE: Any = {
    "text.parse_math": False,  # users' names are text, dollar signs included
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "legend.frameon": False,
}


def plots_of(groups: list[Group]) -> Iterator[tuple[str, bytes]]:
    """Captions and PNG images for groups with one subject, which differ in batch size or machine."""
    with matplotlib.rc_context(STYLE):
        if not any(row.finished for group in groups for row in group.rows):
            return
        if groups[0].study["command"] == "compare":
            yield "Means over runs. Error bars show one standard deviation.", png(_overview(groups))
        else:
            yield "Median step time, with a bar up to the 95th percentile, and peak memory.", png(_overview(groups))
        if curves := [group for group in groups if any(_series(group, "curve"))]:
            yield "Training loss. Each line is the mean over runs, and its band their range.", png(_curves(curves))
        for group in groups:
            if any(len(points) >= BURN_IN_POINTS for points in _series(group, "timeline")):
                yield f"Burn-in of {group.title}.", png(_burn_in(group))


def png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()


def _series(group: Group, key: str) -> list[list]:
    return [result.get(key, []) for row in group.rows for result in row.finished]


def _colour(row: Row) -> str:
    return _COLOURS.get(row.label, "#aaaaaa")


def _name(row: Row) -> str:
    return row.label + (" (emulated)" if row.emulated else "")


def _place(group: Group, groups: list[Group]) -> str:
    several = len({id(other.study) for other in groups}) > 1
    parts = [group.batch_size and f"batch {group.batch_size}", several and group.study["machine"]["device"]]
    return "\n".join(str(part) for part in parts if part)


def _panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    lines, columns = -(-count // columns), min(count, columns)
    figure = Figure(figsize=(max(7, 3.8 * columns), 0.4 + 3 * lines), layout="constrained")
    return figure, [figure.add_subplot(lines, columns, index + 1) for index in range(count)]


def _add_legend(figure: Figure) -> Figure:
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries.keys(), loc=_ABOVE, ncols=min(len(entries), 5))
    return figure


def _overview(groups: list[Group]) -> Figure:
    comparing = groups[0].study["command"] == "compare"
    panels = {
        "train_s" if comparing else "step_ms": "Training time (s)" if comparing else "Step time (ms)",
        "allocated_mib": "Peak GPU memory (MiB)",
        "host_rss_mib": "Host memory (MiB)",
        "metric": groups[0].metric + (" (%)" if groups[0].is_accuracy else ""),
    }
    rows = [row for group in groups for row in group.rows]
    panels = {figure: title for figure, title in panels.items() if any(row.values(figure) for row in rows)}
    figure, all_axes = _panels(len(panels), 3 if len(groups) < 5 else 1)
    for axes, (name, title) in zip(all_axes, panels.items(), strict=True):
        for place, group in enumerate(groups):
            width = 0.8 / max(3, len(group.rows))
            for index, row in enumerate(group.rows):
                x = place + (index - (len(group.rows) - 1) / 2) * width
                _mark(axes, x, width, row, name, 100 if name == "metric" and group.is_accuracy else 1)
        axes.set(title=title, xlim=(-0.5, len(groups) - 0.5))
        axes.set_xticks(range(len(groups)), [_place(group, groups) for group in groups])
        axes.grid(axis="y", color="#e5e5e5")
    return _add_legend(figure)


def _mark(axes: Axes, x: float, width: float, row: Row, figure: str, factor: float) -> None:
    mean = row.mean(figure)
    if mean is None:
        if row.failures:
            text = next(iter(row.failures)).replace("_", " ")
            axes.text(x, 0.03, text, transform=axes.get_xaxis_transform(), rotation=90, ha="center", color=_colour(row))
        return
    spread = factor * (row.deviation(figure) or 0)
    error = [[0.0], [(row.mean("step_p95_ms") or mean) - mean]] if figure == "step_ms" else [[spread], [spread]]
    if figure == "metric":  # a bar from zero would hide the differences
        axes.errorbar(x, factor * mean, error, fmt="o", color=_colour(row), capsize=3)
    else:
        axes.bar(x, mean, 0.9 * width, yerr=error, color=_colour(row), label=_name(row), capsize=3, ecolor="#222222")


def _curves(groups: list[Group]) -> Figure:
    figure, all_axes = _panels(len(groups))
    for axes, group in zip(all_axes, groups, strict=True):
        for row in group.rows:
            if curves := [result["curve"] for result in row.finished if result.get("curve")]:
                points = np.array([curve[: min(map(len, curves))] for curve in curves], dtype=float)
                batches, losses = points[0, :, 0], points[:, :, 1]
                axes.plot(batches, losses.mean(axis=0), color=_colour(row), label=_name(row), linewidth=1.2)
                axes.fill_between(batches, losses.min(axis=0), losses.max(axis=0), color=_colour(row), alpha=0.12, lw=0)
        axes.set(title=_place(group, groups).replace("\n", ", "), xlabel="Batches", ylabel="Loss")
    return _add_legend(figure)


def _burn_in(group: Group) -> Figure:
    panels = {"step_ms": "Step time (ms)", "temperature_c": "Temperature (°C)", "clock_mhz": "Clock (MHz)"}
    points = [point for timeline in _series(group, "timeline") for point in timeline]
    panels = {key: title for key, title in panels.items() if any(point[key] is not None for point in points)}
    figure, all_axes = _panels(len(panels))
    for axes, (key, title) in zip(all_axes, panels.items(), strict=True):
        for row in group.rows:
            for result in row.finished:
                values = np.array([(point["seconds"], point[key]) for point in result["timeline"]], dtype=float)
                axes.plot(*values.reshape(-1, 2).T, color=_colour(row), label=_name(row))
        axes.set(title=title, xlabel="Seconds", ylim=(0, 1.15 * max(point[key] or 0 for point in points)))
    return _add_legend(figure)
