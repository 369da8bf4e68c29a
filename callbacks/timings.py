"""The timings of a run's batches, and their summary, in bounded memory."""

import random
import statistics
from collections.abc import Sequence
from typing import NamedTuple

KEPT = 4096


class Timing(NamedTuple):
    """One batch. `step_ms`, `wait_ms` and `loop_ms` add up to the time from the end of the batch before it."""

    step_ms: float
    wait_ms: float
    host_ms: float
    samples: int
    loop_ms: float = 0.0


class Timings:
    def __init__(self) -> None:
        self.count = self.samples = 0
        self.step_ms = self.wait_ms = self.loop_ms = 0.0
        self.fastest_host_ms = float("inf")
        self.kept_steps: list[float] = []
        self._random = random.Random(0).random

    def add(self, timing: Timing) -> None:
        step_ms, wait_ms, host_ms, samples, loop_ms = timing
        self.count += 1
        self.samples += samples
        self.step_ms += step_ms
        self.wait_ms += wait_ms
        self.loop_ms += loop_ms
        self.fastest_host_ms = min(self.fastest_host_ms, host_ms)
        if self.count <= KEPT:
            self.kept_steps.append(step_ms)
        elif (slot := int(self._random() * self.count)) < KEPT:  # keeps a fair sample of all steps
            self.kept_steps[slot] = step_ms

    def shares(self) -> dict[str, float]:
        """Waits are given as means, since a median hides a loader that stalls now and then."""
        cycle_ms = max(self.step_ms + self.wait_ms + self.loop_ms, 1e-9)
        means = {"data_wait_ms": self.wait_ms / self.count, "loop_ms": self.loop_ms / self.count}
        speed = {"samples_per_s": 1000 * self.samples / cycle_ms} if self.samples else {}
        return means | {"data_wait_share": self.wait_ms / cycle_ms} | speed

    def summary(self) -> dict[str, float]:
        if not self.count:
            return {}
        steps = sorted(self.kept_steps)
        return {
            "timed_steps": self.count,
            "step_ms": statistics.median(steps),
            "step_p95_ms": _quantile(steps, 0.95),
            "step_iqr_ms": _quantile(steps, 0.75) - _quantile(steps, 0.25),
            "mean_step_ms": self.step_ms / self.count,
            "mean_cycle_ms": (self.step_ms + self.wait_ms + self.loop_ms) / self.count,
            "host_ms": self.fastest_host_ms,
        } | self.shares()


def _quantile(ordered: Sequence[float], share: float) -> float:
    return ordered[round(share * (len(ordered) - 1))]
