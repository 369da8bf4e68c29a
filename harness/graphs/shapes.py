"""The shapes that a network is called with, and whether they come again."""

from collections import Counter
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

Shapes = tuple[tuple[int, ...], ...]
# With fewer different shapes than this, each is traced on its own.
SEVERAL = 4
_REPEATS_TO_TRUST = 3
_MOST_REMEMBERED = 4096
_OPAQUE = (nn.Module, type, FunctionType, ModuleType, str)


def tensors_in(value: Any, depth: int = 6) -> list[Tensor]:
    """Whatever holds them: lists, dictionaries, or objects such as a detector's ImageList."""
    if isinstance(value, Tensor):
        return [] if value.is_nested else [value]
    if not depth or isinstance(value, _OPAQUE):
        return []
    if not isinstance(value, tuple | list):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return [tensor for part in value for tensor in tensors_in(part, depth - 1)]


class Sightings:
    """Of calls whose tensors are alike in number and in their dimensions' number."""

    def __init__(self) -> None:
        self.counts: Counter[Shapes] = Counter()
        self.calls = self._equal_pairs = 0

    def add(self, shapes: Shapes) -> None:
        if len(self.counts) < _MOST_REMEMBERED:
            self.calls, self._equal_pairs = self.calls + 1, self._equal_pairs + self.counts[shapes]
            self.counts[shapes] += 1

    @property
    def vary(self) -> bool:
        return len(self.counts) >= SEVERAL

    @property
    def likely_number(self) -> float:
        """Of different shapes in the long run, from how often two calls have been alike."""
        return max(len(self.counts), self.calls * (self.calls - 1) / 2 / (self._equal_pairs + 1))

    def recur(self, among_at_most: float) -> bool:
        return self.vary and self._equal_pairs >= _REPEATS_TO_TRUST and self.likely_number <= among_at_most

    def varying_dimensions(self) -> list[list[int]]:
        """For each tensor."""
        by_tensor = zip(*self.counts, strict=True)
        return [[at for at, sizes in enumerate(zip(*each, strict=True)) if len(set(sizes)) > 1] for each in by_tensor]
