"""Intervals over paired runs, for a number of repeats that was fixed beforehand or that depends on the results."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

MOST_REPEATS = 1000
# The sequential values change little beyond this, and each takes time to integrate.
_LOOKS_FORESEEN = 40
ERROR_RATE = 0.05
FIRST_LOOK = 3
_STEP, _REACH, _ANGLES = 0.004, 7.0, 200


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


def spent_share(pairs: int) -> float:
    """A fifth at the first look, two thirds by the tenth pair, and never all: a study can always be extended."""
    return max(0, pairs - FIRST_LOOK + 1) / (pairs + 2)


def critical_t(pairs: int, error_rate: float) -> float:
    """The chance that the t statistic ever passes these values, on one side, is below `error_rate`."""
    known, further = _table(error_rate)
    while len(known) <= pairs - FIRST_LOOK:
        known.append(next(further))
    return known[pairs - FIRST_LOOK] if pairs >= FIRST_LOOK else math.inf


@cache
def _table(error_rate: float) -> tuple[list[float], Iterator[float]]:
    return [], _boundary(error_rate)


def _boundary(error_rate: float) -> Iterator[float]:
    """The test spends a fixed share of its error rate at each look.

    On the edge of the tolerance, with normal differences, u = sum / root of the sum of squares is a Markov chain that
    depends on no unknown: a further pair takes it to u·cos(a) + sin(a), where a has a density proportional to
    cos(a) ** (pairs - 1). So the chance of a first crossing at each look can be integrated exactly.
    """
    grid = np.arange(-_REACH, _REACH + _STEP, _STEP)
    turn = np.linspace(0, np.pi, 20_001)[1::2]
    values, weights = math.sqrt(2) * np.cos(turn), np.full(len(turn), 1 / len(turn))  # after two pairs
    pairs = 2
    while True:
        mass = _on_grid(values, weights, len(grid))
        if pairs >= FIRST_LOOK:
            allowed = error_rate * (spent_share(pairs) - spent_share(pairs - 1))
            above = np.cumsum(mass[::-1])[::-1]
            last = int(np.argmax(above < allowed)) - 1  # the cell in which the boundary lies
            crossing = (allowed - above[last + 1]) / mass[last]
            edge = min(grid[last] + _STEP * (0.5 - crossing), math.sqrt(pairs) - 1e-9)
            mass[last] *= 1 - crossing
            mass[last + 1 :] = 0
            yield edge * math.sqrt((pairs - 1) / (pairs - edge**2))
        widest = min(np.pi / 2, 6 / math.sqrt(pairs))
        angles = np.linspace(-widest, widest, 2 * _ANGLES + 1)[1::2]
        density, alive = np.cos(angles) ** (pairs - 1), mass > 1e-15
        values = (np.outer(grid[alive], np.cos(angles)) + np.sin(angles)).ravel()
        weights = np.outer(mass[alive], density / density.sum()).ravel()
        pairs += 1


def _on_grid(values: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    """Shares each weight between the two nearest points."""
    place = np.clip((values + _REACH) / _STEP, 0, size - 2)
    below = place.astype(int)
    upper = weights * (place - below)
    return np.bincount(below, weights - upper, size) + np.bincount(below + 1, upper, size)
