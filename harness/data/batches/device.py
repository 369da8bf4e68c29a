"""Keeping a set on the training device, or copying batches there without making it wait."""

from collections import deque
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from harness.data.samples import Block, Dataset, MemoryImages, Split

MIB = 2**20
_SHARE_OF_FREE = 0.25
# On a CPU, the cache is nearly as quick, and its pages are shared and can be reclaimed.
_ELSEWHERE_MIB = 256
_IN_MEMORY_MIB = 2048


class Residence:
    def __init__(self, limit_mib: float | None) -> None:
        self.limit_mib = limit_mib
        self._holds: bool | None = None
        self._blocks: dict[object, Block] = {}

    @property
    def in_memory_limit(self) -> float:
        """The most bytes of a set that has no files to be read from."""
        return MIB * (_IN_MEMORY_MIB if self.limit_mib is None else self.limit_mib)

    @property
    def used_bytes(self) -> int:
        return sum(pixels.nbytes for pixels, _ in self._blocks.values())

    def holds(self, dataset: Dataset, device: torch.device | None) -> bool:
        """It is settled the first time that the device is known."""
        if self._holds is not None:
            return self._holds
        splits = dataset.splits.values()
        in_memory = all(isinstance(split.images, MemoryImages) for split in splits)
        read_once = "predict" in dataset.splits
        holds = in_memory or (not read_once and sum(split.nbytes for split in splits) <= self._limit(device))
        self._holds = holds if device else None
        return holds

    def fetch(self, split: Split, device: torch.device) -> Block:
        key = split.labels  # splits of one set share it
        if key not in self._blocks:
            self._blocks[key] = split.load(device)
        return self._blocks[key]

    def _limit(self, device: torch.device | None) -> float:
        if self.limit_mib is not None:
            return self.limit_mib * MIB
        if device and device.type == "cuda":
            return _SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0]
        return _ELSEWHERE_MIB * MIB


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
