"""Giving every sample of an update the same weight, where Lightning gives every batch the same."""

import math
from collections.abc import Sized
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import BatchSampler

from harness.data.batches.loader import ImageLoader


def weight_in_update(trainer: Trainer, batch_idx: int) -> float:
    """The factor for a batch's mean loss. It differs from 1 only in an epoch's last update, which may be short."""
    accumulated, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
    first = batch_idx - batch_idx % accumulated
    if accumulated == 1 or first + accumulated < batches:
        return 1
    size, samples = _size_and_samples(trainer.train_dataloader)
    sizes = [min(size, samples - number * size) for number in range(first, int(batches))]
    return accumulated * sizes[batch_idx - first] / sum(sizes)


def _size_and_samples(loader: Any) -> tuple[int, float]:
    """The batches of a loader that does not tell count as equal."""
    if isinstance(loader, ImageLoader):
        return loader.batch_size, loader.count
    batches: Any = getattr(loader, "batch_sampler", None)
    if type(batches) is BatchSampler and isinstance(batches.sampler, Sized):
        return batches.batch_size, len(batches.sampler)
    return 1, math.inf
