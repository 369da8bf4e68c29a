"""Sharing Python values and decisions among the processes of a run."""

import time
from collections.abc import Sequence
from typing import Any

import torch

_PERIOD_S = 0.3
_MOST_STEPS = 200


def gather(value: Any, world_size: int) -> list[Any]:
    """Every rank's value."""
    values = [value] * world_size
    if world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


class HostChannel:
    """Talks between the hosts alone, so that no rank waits for its GPU. Every rank must make one, at the same point."""

    def __init__(self) -> None:
        self._group: Any = torch.distributed.new_group(backend="gloo")

    def maximum(self, values: Sequence[int]) -> list[int]:
        """Of each value, over the ranks."""
        shared = torch.tensor(values, dtype=torch.int64, device="cpu")
        torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX, self._group)
        return shared.tolist()


class Consensus:
    """Each round also settles after how many steps the next one is. Every rank makes one, at the same point."""

    def __init__(self, world_size: int, longest_s: float) -> None:
        self._channel = HostChannel() if world_size > 1 else None
        self._period_s, self._voted_at = min(_PERIOD_S, longest_s), time.monotonic()
        self._steps, self._agreed = 0, 1

    def due(self) -> bool:
        """Call once after each step."""
        self._steps += 1
        return self._steps >= self._agreed

    def maximum(self, values: Sequence[int]) -> Sequence[int]:
        if self._channel is None:
            return values
        now = time.monotonic()
        fitting = self._steps * self._period_s / max(now - self._voted_at, 1e-6)
        # The host may run ahead of the GPU for a while, so the gap at most doubles.
        proposed = max(1, int(min(fitting, 2 * self._agreed, _MOST_STEPS))) if self._steps else self._agreed
        *agreed, negated = self._channel.maximum([*values, -proposed])
        self._steps, self._agreed, self._voted_at = 0, -negated, now
        return agreed
