"""A study's cells, gathered over repeats into rows, and the rows that are set against each other."""

import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from harness.report import metrics
from harness.report.results import Study
from harness.report.stats.intervals import Interval, Method

ACCURACY_TOLERANCE = 0.01
RELATIVE_TOLERANCE = 0.01


def varied_text(varied: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in varied.items()) or "as configured"


@dataclass
class Row:
    """The repeats of one precision, or of one choice of the varied options.

    Each claim about it is True, False, or None where the interval cannot tell.

    Attributes:
        changes: In the metric against the baseline, for each seed that both finished.
        log_speedups: Likewise. Empty where a timing is emulated.
        gain: The mean change, with its sign such that more is better.
        safe: The metric is within the tolerance.
        better: The metric gains more than the tolerance. Only settings can win by that, not precisions.
    """

    label: str
    results: list[dict[str, Any]]
    changes: list[float] = field(default_factory=list)
    log_speedups: list[float] = field(default_factory=list)
    method: Method = field(default_factory=Method)
    speedup: Interval | None = None
    difference: Interval | None = None
    gain: float = 0.0
    safe: bool | None = None
    faster: bool | None = None
    better: bool | None = None

    @property
    def wins(self) -> bool:
        return bool(self.better or (self.safe and self.faster))

    @property
    def could_win(self) -> bool:
        return not self.wins and self.safe is not False and (self.faster is not False or self.better is None)

    @property
    def needs_runs(self) -> bool:
        """No number of runs times an emulated precision."""
        return self.could_win and (self.safe is None or self.better is None or self.speedup is not None)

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
    def title(self) -> str:
        return self.label + " (emulated)" * self.emulated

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
        judged: The rows about which the intervals make claims.
    """

    study: Study
    model: str
    batch_size: int | None
    kind: str
    rows: list[Row]
    of_precisions: bool
    held: str
    judged: list[Row] = field(default_factory=list)

    def _merit(self, row: Row) -> tuple[float, float]:
        gains = row.better is not False and row.gain > self.tolerance
        return row.gain if gains else 0.0, row.speedup.mean if row.speedup else 0.0

    @property
    def winner(self) -> Row | None:
        return max((row for row in self.judged if row.wins), key=self._merit, default=None)

    @property
    def undecided(self) -> list[Row]:
        """Those that more runs could make the recommendation, or on a CPU show to be safe."""
        winner = self.winner
        return [row for row in self.judged if row.needs_runs and (not winner or self._merit(row) > self._merit(winner))]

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
