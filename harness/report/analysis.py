"""A study's cells, gathered over repeats and compared with the baseline precision."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from scipy.special import stdtrit

from harness.report.results import Study


class Interval(NamedTuple):
    """A mean with its 95% interval, which one run cannot give."""

    mean: float
    low: float | None
    high: float | None


def interval(values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return Interval(values[0], None, None) if values else None
    mean = statistics.fmean(values)
    margin = float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))
    return Interval(mean, mean - margin, mean + margin)


@dataclass
class Row:
    """The repeats of one precision."""

    label: str
    results: list[dict[str, Any]]
    speedup: Interval | None = None
    difference: Interval | None = None

    @property
    def finished(self) -> list[dict[str, Any]]:
        return [result for result in self.results if result["status"] == "finished"]

    @property
    def failures(self) -> Counter[str]:
        return Counter(result["status"] for result in self.results if result["status"] != "finished")

    @property
    def emulated(self) -> bool:
        return any(result.get("environment", {}).get("emulated") for result in self.results)

    def values(self, figure: str) -> dict[int, float]:
        """By seed."""
        found = {result["cell"]["seed"]: result["figures"].get(figure) for result in self.finished}
        return {seed: value for seed, value in found.items() if value is not None}

    def mean(self, figure: str) -> float | None:
        values = self.values(figure).values()
        return statistics.fmean(values) if values else None

    def deviation(self, figure: str) -> float | None:
        values = self.values(figure).values()
        return statistics.stdev(values) if len(values) > 1 else None


@dataclass
class Group:
    """The precisions of one model, batch size and kind of step. The first row is the baseline."""

    study: Study
    model: str
    batch_size: int | None
    kind: str
    rows: list[Row] = field(default_factory=list)

    @property
    def metric(self) -> str:
        return next((result["metric"] for row in self.rows for result in row.finished if "metric" in result), "metric")

    @property
    def is_accuracy(self) -> bool:
        """Whether the metric is a fraction to be shown in percent."""
        return "acc" in self.metric.lower() and all(0 <= (row.mean("metric") or 0) <= 1 for row in self.rows)

    @property
    def subject(self) -> str:
        step = f", {self.kind.replace('_', ' and ')}" if self.study["command"] == "bench" else ""
        return PurePath(self.model).name + step

    @property
    def title(self) -> str:
        batch = f", batch {self.batch_size}" if self.batch_size else ""
        return f"{self.subject}{batch}, on {self.study['machine']['device']}"


def groups_of(study: Study) -> list[Group]:
    gathered: dict[tuple, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for result in study["cells"]:
        cell = result["cell"]
        gathered[cell["model"], cell["batch_size"], cell["kind"]][cell["label"]].append(result)
    groups = []
    for (model, batch_size, kind), by_label in gathered.items():
        rows = [Row(label, by_label[label]) for label in study["precisions"] if label in by_label]
        used = next((result["batch_size"] for row in rows for result in row.results if "batch_size" in result), None)
        for row in rows[1:]:
            _compare(row, rows[0], "train_s" if study["command"] == "compare" else "step_ms")
        groups.append(Group(study, model, batch_size or used, kind, rows))
    return groups


def _compare(row: Row, baseline: Row, time: str) -> None:
    def paired(figure: str, combine: Callable[[float, float], float]) -> Interval | None:
        ours, theirs = row.values(figure), baseline.values(figure)
        return interval([combine(ours[seed], theirs[seed]) for seed in ours if seed in theirs])

    row.difference = paired("metric", lambda ours, theirs: ours - theirs)
    # Ratios are averaged as logarithms. Emulated timings are compared with nothing.
    logarithm = paired(time, lambda ours, theirs: math.log(theirs / ours))
    if logarithm and not row.emulated and not baseline.emulated:
        mean, low, high = logarithm
        row.speedup = Interval(math.exp(mean), *(None if end is None else math.exp(end) for end in (low, high)))
