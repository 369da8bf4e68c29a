"""Single runs next to each other, told apart by the settings in which they differ."""

import itertools
from collections import Counter
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

import numpy as np

from harness.report.metrics import is_accuracy, is_own, stage_of, usual_metric
from harness.report.render.drawing import Plot, panel, plot, series_colour, shortened, styled
from harness.report.render.tables import Table
from harness.report.results import RunRecord

_MOST_CURVES, _MOST_RESULTS = 9, 4
_NAMING = ("precision", "model")
_TIMINGS = {"step_ms": "Step ms", "samples_per_s": "Samples/s", "data_wait_share": "Waiting for data"}
_MEMORY = {"memory/allocated_peak_mib": "GPU MiB", "memory/host_rss_mib": "Host MiB"}


def names_of(runs: list[RunRecord]) -> list[str]:
    """Runs of one name get as much of their paths as tells them apart."""
    names, depth = [run["name"] for run in runs], 0
    while len(set(names)) < len(names) and depth < 8:
        depth, counts = depth + 1, Counter(names)
        for at, run in enumerate(runs):
            if counts[names[at]] > 1:
                parts = PurePath(run["folder"]).parts
                place = "/".join(parts[-depth:])
                names[at] = place if parts[-1:] == (run["name"],) else f"{run['name']} ({place})"
    return names


def differences(runs: list[RunRecord]) -> dict[str, list[str]]:
    """A switch that is off equals one that an earlier release did not have."""
    settings = [run["settings"] for run in runs]
    values = {key: [each.get(key, "") for each in settings] for one in settings for key in one}
    found = {key: row for key, row in values.items() if len(set(row)) > 1 and not set(row) <= {"", "false", "0", "0.0"}}
    devices = [run["summary"].get("environment", {}).get("device", "") for run in runs]
    return found | ({"device": devices} if len(set(devices) - {""}) > 1 else {})


def _metrics(run: RunRecord) -> dict[str, Any]:
    return run["summary"].get("metrics") or {tag: curve[-1][1] for tag, curve in run["curves"].items() if curve}


def _figures(run: RunRecord) -> dict[str, Any]:
    summary, metrics = run["summary"], _metrics(run)
    figures = {
        "Status": summary["status"],
        "Steps": summary.get("steps"),
        "Skipped steps": summary.get("skipped_steps"),
    }
    figures |= {tag: metrics[tag] for tag in sorted(filter(is_own, metrics))}
    figures |= {"Train s": summary.get("train_seconds"), "Timed from step": summary.get("timed_from_step") or None}
    figures |= {title: summary.get("timing", {}).get(key) for key, title in _TIMINGS.items()}
    return figures | {title: metrics.get(tag) for tag, title in _MEMORY.items()}


def _text(name: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return shortened(PurePath(value).name, 28) if name == "model" and value else value or ""
    if (is_accuracy(name) or name == _TIMINGS["data_wait_share"]) and 0 <= value <= 1:
        return f"{value:.2%}"
    return f"{value:,.0f}" if abs(value) >= 1000 or isinstance(value, int) else f"{value:#.4g}"


def _table(runs: list[RunRecord], titles: Collection[str], notes: list[str]) -> Table:
    figures = [_figures(run) | {key: run["settings"].get(key) for key in _NAMING} for run in runs]
    lines = zip(names_of(runs), figures, strict=True)
    return Table.of([{"Run": name} | {key: _text(key, each.get(key)) for key in titles} for name, each in lines], notes)


def figures_table(runs: list[RunRecord]) -> Table:
    return _table(runs, dict.fromkeys(title for run in runs for title in _figures(run)), [])


def settings_table(runs: list[RunRecord]) -> Table:
    differing = differences(runs)
    rows = [
        [name, ", ".join(f"{key}={values[at]}" for key, values in differing.items() if values[at])]
        for at, name in enumerate(names_of(runs))
    ]
    return Table(["Run", "Settings that differ"], rows if differing else [], [], last_is_text=True)


def runs_table(runs: list[RunRecord]) -> Table:
    """The main results, as few as fit a laptop's screen."""
    names, logged = names_of(runs), [[tag for tag in _metrics(run) if is_own(tag)] for run in runs]
    tags = sorted(set().union(*logged), key=lambda tag: ("loss" not in tag, tag))
    results = [*filter(None, map(usual_metric, logged)), *filter(stage_of, tags)] or tags
    unusual = ["Status"] * any(run["summary"]["status"] != "finished" for run in runs)
    titles = [*list(dict.fromkeys(results))[:_MOST_RESULTS], *unusual, "Steps", "Train s", "Timed from step", "Step ms"]
    titles += [*_MEMORY.values(), *(key for key in _NAMING if key in differences(runs))]
    notes = [
        f"{name}: {error}" for name, run in zip(names, runs, strict=True) if (error := run["summary"].get("error"))
    ]
    if len({run["summary"].get("data", {}).get("fingerprint") for run in runs} - {None}) > 1:
        notes.append("These runs did not all see the same data.")
    if any(run["summary"].get("environment", {}).get("emulated") for run in runs):
        notes.append("A CPU emulates half precision, so those timings say nothing about a GPU.")
    if len(runs) > 1:
        notes.append("Single runs differ by chance too. `harness compare --vary` repeats them, and gives intervals.")
    return _table(runs, titles, notes)


def runs_records(runs: list[RunRecord]) -> list[dict[str, Any]]:
    """For the spreadsheet."""
    differing = differences(runs)
    return [
        {"command": run["summary"]["command"], "name": name, "folder": run["folder"]}
        | {key: values[at] for key, values in differing.items()}
        | _figures(run)
        for at, (name, run) in enumerate(zip(names_of(runs), runs, strict=True))
    ]


@styled
def runs_plots(runs: list[RunRecord]) -> list[Plot]:
    drawn = {tag for run in runs for tag, curve in run["curves"].items() if len(curve) > 1 or stage_of(tag) == "val"}
    tags = sorted(drawn, key=lambda tag: (not ("loss" in tag or is_accuracy(tag)), not stage_of(tag), tag))
    panels = {tag: panel(shortened(tag, 36)) for tag in tags[:_MOST_CURVES]}
    for (tag, axes), (at, run) in itertools.product(panels.items(), enumerate(runs)):
        points = np.array(run["curves"].get(tag, ()), dtype=float).reshape(-1, 2)
        axes.plot(*points.T, color=series_colour(at), linewidth=1.2, marker="o" if len(points) < 8 else "", ms=4)
        axes.set_xlabel("Steps")
    legend = {name: series_colour(at) for at, name in enumerate(names_of(runs))}
    return [plot("The runs' logged curves.", panels.values(), legend)] if panels else []
