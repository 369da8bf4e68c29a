"""Batches of one split, made on the training device."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from harness.data.augment import BatchMaker
from harness.data.decoding import decode
from harness.data.samples import Split

_PLANNER = ThreadPoolExecutor(1)


@dataclass
class ImageLoader:
    """Yields (images, labels). Across ranks, no sample is repeated.

    Attributes:
        pixels: The split's images on the device, or None to stream them through `workers`.
        position: For training, gives the epoch and the number of its batches already done.
    """

    split: Split
    pixels: Tensor | None
    maker: BatchMaker
    batch_size: int
    workers: int
    rank: int = 0
    world_size: int = 1
    seed: int = 0
    position: Callable[[], tuple[int, int]] | None = None
    drop_last: bool = False
    _ahead: dict[int | None, Future[Tensor]] = field(default_factory=dict, init=False)

    @cached_property
    def _count(self) -> int:
        """This rank's samples in an epoch."""
        if self.position is None:
            return len(range(self.rank, len(self.split), self.world_size))
        count = len(self.split) // self.world_size
        left_over = count % self.batch_size
        # BatchNorm cannot train on a batch of one.
        return count - left_over if self.drop_last or left_over == 1 else count

    def __len__(self) -> int:
        return -(-self._count // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        # A generator, so the position is read at the first batch, when a resumed Trainer has been put in place.
        epoch, done = self.position() if self.position else (None, 0)
        whole = self._ahead.pop(epoch).result() if epoch in self._ahead else self._plan(epoch)
        plan = whole[done * self.batch_size :]
        if self.pixels is None:
            yield from self._streamed(plan)
            return
        plan = self._to_device(plan)
        if epoch is not None and plan.is_cuda:  # shuffling takes as long as dozens of graphed steps
            self._ahead = {epoch + 1: _PLANNER.submit(self._plan, epoch + 1)}
        for first in range(0, len(plan), self.batch_size):
            yield self.maker(self.pixels, plan, first, min(self.batch_size, len(plan) - first))

    def _plan(self, epoch: int | None) -> Tensor:
        plan = self.maker.augmentation.plan(self.split, None if epoch is None else (self.seed, epoch))
        return plan[self.rank :: self.world_size][: self._count].contiguous()

    def _streamed(self, plan: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        batches = plan[:, 0].clone().split(self.batch_size)
        plan[:, 0] = torch.arange(len(plan)) % self.batch_size
        plan, first = self._to_device(plan), 0
        for pixels, failures in decode(self.split.paths, self.split.size, batches, self.workers, pin=plan.is_cuda):
            if failures:
                raise next(iter(failures.values()))
            yield self.maker(self._to_device(pixels), plan, first, len(pixels))
            first += len(pixels)

    def _to_device(self, tensor: Tensor) -> Tensor:
        device = self.maker.affine.device
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
