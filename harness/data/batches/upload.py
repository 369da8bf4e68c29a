"""Copying to the training device without making it wait."""

from collections import deque
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from harness.data.samples import Block

_STEPS_AHEAD = 3


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """For small tensors, in the order of the current stream."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def uploaded(blocks: Iterator[Block], device: torch.device) -> Iterator[Block]:
    """On a GPU each pinned block is copied on a stream of its own, while earlier steps run."""
    if device.type != "cuda":
        yield from ((pixels.to(device), sizes) for pixels, sizes in blocks)
        return
    copying, steps = _copy_stream(device), deque[torch.cuda.Event]()
    for pinned, sizes in blocks:
        # The host launches steps faster than they run, and each one that waits holds a block.
        if len(steps) == _STEPS_AHEAD:
            steps.popleft().synchronize()
        with torch.cuda.stream(copying):
            pixels = pinned.to(device, non_blocking=True)
        training = torch.cuda.current_stream(device)
        training.wait_stream(copying)
        pixels.record_stream(training)  # otherwise the next copy could reuse its memory too soon
        yield pixels, sizes
        steps.append(training.record_event())


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, since each stream keeps its own freed memory."""
    return torch.cuda.Stream(device)
