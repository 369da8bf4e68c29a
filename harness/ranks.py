"""Sharing a Python value among the processes of a run."""

from typing import Any

import torch


def gather(value: Any, world_size: int) -> list[Any]:
    """Every rank's value."""
    values = [value] * world_size
    if world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values
