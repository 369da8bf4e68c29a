"""Intervals over paired runs, for a number of repeats that was fixed beforehand or that depends on the results."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy.special import stdtrit

from harness.report.stats.sequential import FIRST_LOOK, critical_t

MOST_REPEATS = 1000
# The sequential values change little beyond this, and each takes time to integrate.
_LOOKS_FORESEEN = 40


class Interval(NamedTuple):
    """A mean with its interval, which too few runs cannot give."""

    mean: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Method:
    """By default a two-sided 95% t-interval.

    Attributes:
        sequential_rate: Makes the interval valid at any stop: the chance that one given end is ever wrong.
        least_deviation: Keeps a few ties in a coarse metric from passing for certainty.
    """

    sequential_rate: float | None = None
    least_deviation: float = 0.0

    def _critical(self, pairs: int) -> float:
        return critical_t(pairs, self.sequential_rate) if self.sequential_rate else float(stdtrit(pairs - 1, 0.975))

    def _deviation(self, values: Sequence[float]) -> float:
        return max(statistics.stdev(values), self.least_deviation)

    def interval(self, values: Sequence[float]) -> Interval | None:
        if not values:
            return None
        mean = statistics.fmean(values)
        if len(values) < (FIRST_LOOK if self.sequential_rate else 2):
            return Interval(mean, None, None)
        margin = self._critical(len(values)) * self._deviation(values) / math.sqrt(len(values))
        return Interval(mean, mean - margin, mean + margin)

    def repeats_to_clear(self, values: Sequence[float], *limits: float) -> int | None:
        """How many pairs with this mean and deviation would put the interval to one side of one of these limits."""
        if len(values) < 2:
            return None
        distance = max(abs(statistics.fmean(values) - limit) for limit in limits)
        deviation = self._deviation(values)
        for pairs in range(len(values) + 1, MOST_REPEATS + 1):
            look = min(pairs, _LOOKS_FORESEEN) if self.sequential_rate else pairs
            if self._critical(look) * deviation < distance * math.sqrt(pairs):
                return pairs
        return MOST_REPEATS + 1
