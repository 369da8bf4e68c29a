"""Sharing Python values among the processes of a run."""

from collections.abc import Sequence
from typing import Any

import torch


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
