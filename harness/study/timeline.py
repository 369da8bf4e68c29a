"""Step time, temperature and throttling over a burn-in, in constant memory."""

from typing import Any

from harness.callbacks import nvml

_MAX_POINTS = 120


class Timeline:
    """Adds a point every second at first. When it is full, it merges pairs and slows to half the rate."""

    def __init__(self, card: nvml.Card | None) -> None:
        self.card = card
        self.points: list[dict[str, Any]] = []
        self._interval_s = 1.0
        self._steps, self._total_ms = 0, 0.0

    def add_step(self, step_ms: float) -> None:
        self._steps += 1
        self._total_ms += step_ms

    def sample(self, seconds: float) -> bool:
        """Returns whether it added a point."""
        if not self._steps or seconds < (self.points[-1]["seconds"] if self.points else 0) + self._interval_s:
            return False
        card = self.card
        self.points.append(
            {
                "seconds": seconds,
                "steps": self._steps,
                "step_ms": self._total_ms / self._steps,
                "temperature_c": card and card.temperature_c(),
                "clock_mhz": card and card.clock_mhz(),
                "throttling": card and card.throttling(),
            }
        )
        self._steps, self._total_ms = 0, 0.0
        if len(self.points) == _MAX_POINTS:
            self.points = list(map(_merged, self.points[::2], self.points[1::2]))
            self._interval_s *= 2
        return True


def _merged(early: dict[str, Any], late: dict[str, Any]) -> dict[str, Any]:
    """Keeps the worse reading of each pair."""

    def known(key: str) -> list[Any]:
        return [point[key] for point in (early, late) if point[key] is not None]

    steps = early["steps"] + late["steps"]
    return {
        "seconds": late["seconds"],
        "steps": steps,
        "step_ms": (early["step_ms"] * early["steps"] + late["step_ms"] * late["steps"]) / steps,
        "temperature_c": max(known("temperature_c"), default=None),
        "clock_mhz": min(known("clock_mhz"), default=None),
        "throttling": sorted(set().union(*known("throttling"))) if known("throttling") else None,
    }
