"""A study's plots."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from harness.precision.modes import MODES
from harness.report.metrics import is_accuracy
from harness.report.render.drawing import Plot, colour, panel, plot, series_colour, shortened, styled
from harness.report.render.tables import BURN_IN_POINTS
from harness.report.stats.rows import Group, Row

_BANDS = "Each line is the mean over runs, and its band their range."


@styled
def plots_of(groups: list[Group]) -> list[Plot]:
    """For groups with one subject, which differ in batch size, settings or machine."""
    comparing, plots = groups[0].study["command"] == "compare", []
    if panels := list(_overview(groups, comparing)):
        caption = "Means over runs. Error bars show one standard deviation."
        timed = "Median step time, with a bar up to the 95th percentile, and peak memory."
        plots.append(plot(caption if comparing else timed, panels, _legend(groups)))
    if curves := [(group, tag) for group in groups for tag in _curve_tags(group)]:
        validated = " and validation" if any(tag for _, tag in curves) else ""
        plots.append(plot(f"Training loss{validated}. {_BANDS}", _curves(curves, groups), _legend(groups)))
    for group in groups:
        if any(len(points) >= BURN_IN_POINTS for points in _series(group, "timeline")):
            plots.append(plot(f"Burn-in of {group.title}.", _burn_in(group), _legend([group])))
    return plots


def _series(group: Group, key: str) -> list[Any]:
    return [result.get(key, []) for row in group.rows for result in row.finished]


def _colour(row: Row, groups: list[Group]) -> str:
    """A precision has the same one on every page."""
    modes = [mode.name for mode in MODES]
    if row.label in modes:
        return colour(modes.index(row.label))
    others = list(dict.fromkeys(each.label for group in groups for each in group.rows if each.label not in modes))
    place = others.index(row.label)
    return colour(len(modes) + place) if groups[0].of_precisions else series_colour(place)


def _legend(groups: list[Group]) -> dict[str, str]:
    return {row.title: _colour(row, groups) for group in groups for row in group.rows}


def _place(group: Group, groups: list[Group]) -> str:
    several = len({id(other.study) for other in groups}) > 1
    parts = [group.batch_size and f"batch {group.batch_size}", *group.held.split(", ")]
    return "\n".join(
        shortened(str(part), 30) for part in [*parts, several and group.study["machine"]["device"]] if part
    )


def _is_timed(group: Group) -> bool:
    """Whether its times and memory say anything about the choice that it weighs."""
    if group.study["command"] == "compare":
        return group.study["machine"]["device"] != "cpu"
    return not any(row.emulated for row in group.rows)


def _overview(groups: list[Group], comparing: bool) -> Iterator[Axes]:
    titles = {
        "train_s" if comparing else "step_ms": "Training time (s)" if comparing else "Step time (ms)",
        "allocated_mib": "Peak GPU memory (MiB)",
        "host_rss_mib": "Host memory (MiB)",
        "metric": shortened(groups[0].metric, 36) + (" (%)" if groups[0].is_accuracy else ""),
    }
    for name, title in titles.items():
        shown = [group for group in groups if name == "metric" or _is_timed(group)]
        if not any(row.values(name) for group in shown for row in group.rows):
            continue
        axes = panel(title, min(11, max(3.9, 1.1 * len(groups))))
        for place, group in enumerate(shown):
            width = 0.8 / max(3, len(group.rows))
            factor = 100 if name == "metric" and group.is_accuracy else 1
            for index, row in enumerate(group.rows):
                x = place + (index - (len(group.rows) - 1) / 2) * width
                _mark(axes, x, width, row, name, factor, _colour(row, groups))
        axes.set(xlim=(-0.5, len(shown) - 0.5))
        axes.set_xticks(range(len(shown)), [_place(group, groups) for group in shown])
        axes.grid(axis="y", color="#e5e5e5")
        yield axes


def _mark(axes: Axes, x: float, width: float, row: Row, figure: str, factor: float, shade: str) -> None:
    mean = row.mean(figure)
    if mean is None:
        if row.failures:
            text = next(iter(row.failures)).replace("_", " ")
            axes.text(x, 0.03, text, transform=axes.get_xaxis_transform(), rotation=90, ha="center", color=shade)
        return
    spread = factor * (row.deviation(figure) or 0)
    error = [[0.0], [max(0, (row.mean("step_p95_ms") or 0) - mean)]] if figure == "step_ms" else [[spread], [spread]]
    if figure == "metric":  # a bar from zero would hide the differences
        axes.errorbar(x, factor * mean, error, fmt="o", color=shade, capsize=3)
    else:
        axes.bar(x, mean, 0.9 * width, yerr=error, color=shade, capsize=3, ecolor="#222222")


def _curve_tags(group: Group) -> list[str]:
    """An empty tag stands for the training loss."""
    validated = dict.fromkeys(tag for curves in _series(group, "validation") for tag in curves)
    return [""] * any(_series(group, "curve")) + list(validated)


def _curves(curves: list[tuple[Group, str]], groups: list[Group]) -> Iterator[Axes]:
    for group, tag in curves:
        axes = panel("")
        in_percent = is_accuracy(tag) and group.is_accuracy
        for row in group.rows:
            found = (each.get("validation", {}).get(tag) if tag else each.get("curve") for each in row.finished)
            _band(axes, [dict(curve) for curve in found if curve], 100 if in_percent else 1, _colour(row, groups))
        lowest, highest = axes.dataLim.intervaly
        if "loss" in (tag or "loss") and 0 < lowest < highest / 1000:  # one spike would flatten the rest
            axes.set_yscale("log")
        title = shortened(tag, 36) + " (%)" * in_percent or "Training loss"
        place = _place(group, groups).replace("\n", ", ") if len(groups) > 1 else ""
        axes.set(title=f"{title}\n{shortened(place, 40)}".strip(), xlabel="Batches")
        yield axes


def _band(axes: Axes, runs: list[dict[int, float | None]], factor: float, shade: str) -> None:
    """Runs that stopped early may have been sampled at other batches, so each is read at the shortest one's."""
    curves = [known for curve in runs if (known := {at: value for at, value in curve.items() if value is not None})]
    if curves:
        batches = sorted(min(curves, key=max))
        values = factor * np.array([np.interp(batches, *np.array(sorted(curve.items())).T) for curve in curves])
        axes.plot(
            batches, values.mean(axis=0), color=shade, linewidth=1.2, marker="o" if len(batches) < 8 else "", ms=4
        )
        axes.fill_between(batches, values.min(axis=0), values.max(axis=0), color=shade, alpha=0.12, lw=0)


def _burn_in(group: Group) -> Iterator[Axes]:
    titles = {"step_ms": "Step time (ms)", "temperature_c": "Temperature (°C)", "clock_mhz": "Clock (MHz)"}
    points = [point for timeline in _series(group, "timeline") for point in timeline]
    titles = {key: title for key, title in titles.items() if any(point[key] is not None for point in points)}
    for key, title in titles.items():
        axes = panel(title)
        for row in group.rows:
            for result in row.finished:
                values = np.array([(point["seconds"], point[key]) for point in result.get("timeline", ())], dtype=float)
                axes.plot(*values.reshape(-1, 2).T, color=_colour(row, [group]))
        axes.set(xlabel="Seconds", ylim=(0, 1.15 * max(point[key] or 0 for point in points)))
        yield axes
