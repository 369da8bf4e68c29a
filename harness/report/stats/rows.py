"""A study's cells, gathered over repeats into rows, and each row set against its baseline."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from harness.report import metrics
from harness.report.results import Study
from harness.report.stats.intervals import ERROR_RATE, FIRST_LOOK, Interval, Method

ACCURACY_TOLERANCE = 0.01
RELATIVE_TOLERANCE = 0.01


def varied_text(varied: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in varied.items()) or "as configured"


@dataclass
class Row:
    """The repeats of one precision, or of one choice of the varied options.

    Attributes:
        changes: In the metric against the baseline, for each seed that both finished.
        log_speedups: Likewise. Empty where a timing is emulated.
    """

    label: str
    results: list[dict[str, Any]]
    changes: list[float] = field(default_factory=list)
    log_speedups: list[float] = field(default_factory=list)
    method: Method = field(default_factory=Method)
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

    @property
    def is_constant(self) -> bool:
        """Whether at least half of its runs were no better than a constant answer."""
        share = self.mean("beats_constant")
        return share is not None and share <= 0.5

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
    """The rows of one model, batch size and kind of step. The first is the baseline.

    Attributes:
        of_precisions: Whether the rows differ in precision. Otherwise they differ in the varied options.
        held: Says how the other of those two is set in all rows.
    """

    study: Study
    model: str
    batch_size: int | None
    kind: str
    rows: list[Row]
    of_precisions: bool = True
    held: str = ""

    def _first(self, key: str) -> Any:
        return next((result[key] for row in self.rows for result in row.finished if result.get(key)), None)

    @property
    def metric(self) -> str:
        return self._first("metric") or "metric"

    @property
    def evaluated_samples(self) -> int | None:
        """The size of the set that the metric was measured on."""
        return ((self._first("data") or {}).get("samples") or {}).get(metrics.stage_of(self.metric))

    @property
    def is_accuracy(self) -> bool:
        """Whether the metric is a fraction to be shown in percent."""
        return metrics.is_accuracy(self.metric) and all(0 <= (row.mean("metric") or 0) <= 1 for row in self.rows)

    @property
    def sign(self) -> int:
        """Times a change in the metric, it gives the gain."""
        return -1 if (self.study["judging"]["goal"] or metrics.goal_of(self.metric)) == "min" else 1

    @property
    def tolerance(self) -> float:
        if (given := self.study["judging"]["tolerance"]) is not None:
            return given
        return ACCURACY_TOLERANCE if self.is_accuracy else RELATIVE_TOLERANCE * abs(self.rows[0].mean("metric") or 0)

    @property
    def noun(self) -> str:
        return "precision" if self.of_precisions else "setting"

    @property
    def subject(self) -> str:
        step = f", {self.kind.replace('_', ' and ')}" if self.study["command"] == "bench" else ""
        return PurePath(self.model).name + step

    @property
    def title(self) -> str:
        parts = (self.subject, self.batch_size and f"batch {self.batch_size}", self.held)
        return f"{', '.join(str(part) for part in parts if part)}, on {self.study['machine']['device']}"


def groups_of(study: Study) -> list[Group]:
    gathered: dict[tuple, dict[tuple[str, str], list]] = defaultdict(lambda: defaultdict(list))
    for result in study["cells"]:
        cell = result["cell"]
        subject = cell["model"], cell["batch_size"], cell["kind"]
        gathered[subject][varied_text(cell.get("varied", {})), cell["label"]].append(result)
    groups = []
    for (model, batch_size, kind), results in gathered.items():
        for rows, of_precisions, held in _arrange(study, results):
            used = next((each["batch_size"] for row in rows for each in row.results if "batch_size" in each), None)
            groups.append(Group(study, model, batch_size or used, kind, rows, of_precisions, held))
            _compare(groups[-1])
    return groups


def _arrange(study: Study, results: dict[tuple[str, str], list[Any]]) -> Iterator[tuple[list[Row], bool, str]]:
    """The varied options in the first precision, then the precisions under each choice of those options."""
    found = dict.fromkeys(variant for variant, _ in results)
    variants = [each for each in dict.fromkeys([*map(varied_text, study.get("variants", ())), *found]) if each in found]
    labels = [label for label in study["precisions"] if any((each, label) in results for each in variants)]
    if len(variants) > 1:
        rows = [Row(each, results[each, labels[0]]) for each in variants if (each, labels[0]) in results]
        yield rows, False, f"precision {labels[0]}"
    for variant in variants if len(labels) > 1 or len(variants) == 1 else ():
        rows = [Row(label, results[variant, label]) for label in labels if (variant, label) in results]
        yield rows, True, "" if variants == [varied_text({})] else variant


def _compare(group: Group) -> None:
    baseline, *others = group.rows
    time = "train_s" if group.study["command"] == "compare" else "step_ms"
    for row in others:
        row.changes = [ours - theirs for ours, theirs in _pairs(row, baseline, "metric")]
        if not row.emulated and not baseline.emulated:
            pairs = _pairs(row, baseline, time)
            row.log_speedups = [math.log(theirs / ours) for ours, theirs in pairs if min(ours, theirs) > 0]
    if group.study["judging"].get("sequential"):
        _share_error_rate(group)
    for row in others:
        row.difference = row.method.interval(row.changes)
        if logarithm := Method(row.method.sequential_rate).interval(row.log_speedups):
            mean, *ends = logarithm
            row.speedup = Interval(_ratio(mean), *(None if end is None else _ratio(end) for end in ends))


def _pairs(row: Row, baseline: Row, figure: str) -> list[tuple[float, float]]:
    ours, theirs = row.values(figure), baseline.values(figure)
    return [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]


def _ratio(logarithm: float) -> float:
    return math.exp(min(logarithm, 50))


def _share_error_rate(group: Group) -> None:
    """Holm's method: the rows share one error rate, and a precision that is shown to be safe passes its share on."""
    others = group.rows[1:]
    sharing = sum(len(row.changes) >= FIRST_LOOK or not row.failures for row in others)
    least = _metric_step(group) / 2
    unproven = others
    while unproven:
        method = Method(ERROR_RATE / max(1, sharing), least)
        for row in unproven:
            row.method = method
        left = [row for row in unproven if worst_and_best(group, method.interval(row.changes))[0] < -group.tolerance]
        if len(left) == len(unproven) or not group.of_precisions:
            return
        unproven, sharing = left, sharing - (len(unproven) - len(left))


def worst_and_best(group: Group, difference: Interval | None) -> tuple[float, float]:
    """The ends of a difference's interval, as gains."""
    if difference is None or difference.low is None or difference.high is None:
        return -math.inf, math.inf
    worst, best = sorted((group.sign * difference.low, group.sign * difference.high))
    return worst, best


def _metric_step(group: Group) -> float:
    """What one sample is worth, if the metric is a count of samples."""
    samples = group.evaluated_samples
    if not samples or not group.is_accuracy:
        return 0.0
    counts = [samples * value for row in group.rows for value in row.values("metric").values()]
    return 1 / samples if all(abs(count - round(count)) < 0.01 for count in counts) else 0.0
