"""Batches of one split, made on the training device."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.data.batches.augment import BatchMaker
from harness.data.batches.device import to_device, uploaded
from harness.data.batches.pipeline import Pipeline
from harness.data.samples import Split

SAMPLE_SIZE = 18
_PLANNER = ThreadPoolExecutor(1)


@dataclass
class ImageLoader:
    """Yields (images, labels), or images alone unless `labelled`. Ranks take the samples in turn.

    Attributes:
        pixels: The split's images on the device, or None to fetch each batch's from the host.
        sizes: The height and width of each of `pixels`, for cropping.
        padded: Evaluation repeats its first samples until every rank has as many.
        chosen: The positions in the split that this rank evaluates, in place of its turns.
        fixed_count: This rank's samples in an epoch, in a run that began on another number of devices.
        sample: An empty list here gets the first few images and labels, to be looked at.
        position: For training, gives the epoch and the number of its batches already done.
    """

    split: Split
    pixels: Tensor | None
    maker: BatchMaker
    batch_size: int
    rank: int = 0
    world_size: int = 1
    seed: int = 0
    position: Callable[[], tuple[int, int]] | None = None
    drop_last: bool = False
    labelled: bool = True
    padded: bool = False
    chosen: Sequence[int] | None = None
    fixed_count: int | None = None
    pipeline: Pipeline | None = None
    sample: list[Tensor] | None = None
    sizes: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    _ahead: dict[int | None, Future[Tensor]] = field(default_factory=dict, init=False)

    @cached_property
    def count(self) -> int:
        """This rank's samples in an epoch."""
        if self.chosen is not None or self.fixed_count:
            return self.fixed_count or len(self.chosen or ())
        if self.position is None:
            return len(range(0 if self.padded else self.rank, len(self.split), self.world_size))
        count = len(self.split) // self.world_size
        left_over = count % self.batch_size
        # BatchNorm cannot train on a batch of one.
        return count - left_over if self.drop_last or left_over == 1 else count

    def __len__(self) -> int:
        return -(-self.count // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        batches = self._batches()
        if self.sample == []:
            for batch in islice(batches, 1):
                self.sample += [part[:SAMPLE_SIZE].to("cpu", copy=True) for part in batch]
                yield batch
        yield from batches if self.labelled else (images for images, _ in batches)

    def _batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        # A generator, so the position is read at the first batch, when a resumed Trainer has been put in place.
        epoch, done = self.position() if self.position else (None, 0)
        whole = self._ahead.pop(epoch).result() if epoch in self._ahead else self._plan(epoch)
        plan, device = whole[done * self.batch_size :], self.maker.affine.device
        if not len(plan):
            return
        if epoch is not None and device.type == "cuda":  # shuffling takes as long as dozens of graphed steps
            self._ahead = {epoch + 1: _PLANNER.submit(self._plan, epoch + 1)}
        if self.pixels is None or self.pipeline:
            yield from self._staged(plan, epoch or 0, done)
            return
        plan = to_device(plan, device)
        for first in range(0, len(plan), self.batch_size):
            yield self.maker(self.pixels, plan, first, min(self.batch_size, len(plan) - first))

    def _plan(self, epoch: int | None) -> Tensor:
        plan = self.maker.augmentation.plan(self.split, None if epoch is None else (self.seed, epoch))
        if self.chosen is not None:
            return plan[list(self.chosen)]
        plan = torch.cat([plan, plan[: 2 * self.world_size]]) if self.padded or self.fixed_count else plan
        return plan[self.rank :: self.world_size][: self.count].contiguous()

    def _staged(self, plan: Tensor, epoch: int, done: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches whose images are first fetched from the host, or that go through the pipeline."""
        device, pipeline, crops = self.maker.affine.device, self.pipeline, self.maker.augmentation.random_crop
        batches = [rows.numpy() for rows in plan[:, 0].clone().split(self.batch_size)]
        if self.pixels is None:
            numbers = [self.split.numbers[rows] for rows in batches]
            blocks = uploaded(self.split.images.read(numbers, pin=device.type == "cuda"), device)
            batches = [np.arange(len(rows)) for rows in batches]
        else:
            pixels, sizes = self.pixels, self.sizes
            blocks = ((pixels, sizes[rows] if crops else sizes) for rows in batches)
        if self.pixels is None or crops:
            plan[:, 0] = torch.arange(len(plan)) % self.batch_size
        plan = to_device(plan, device)
        for index, ((block, block_sizes), rows) in enumerate(zip(blocks, batches, strict=True)):
            if pipeline is None:
                yield self.maker(block, plan, index * self.batch_size, len(rows))
                continue
            # A generator for each batch, so that a resumed epoch need not draw what it skips.
            random = np.random.default_rng([self.seed, epoch, done + index + 1, self.rank])
            block = pipeline.crop(block, rows, block_sizes, random) if crops else block
            yield pipeline(block, plan, index * self.batch_size, len(rows), random)
