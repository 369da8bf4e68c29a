"""Random choices for an epoch, and turning uint8 images into a normalised batch on their device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.data.samples import Split
from harness.errors import require
from harness.optim.tables import attempt, has_kernels

_BLOCK = 1024


@dataclass(frozen=True)
class Augmentation:
    flip: bool = False
    shift: int = 0
    cutout: int = 0
    random_crop: float = 0.0
    color_jitter: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    transform: Callable[..., Any] | None = None
    balance: bool = False

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def needs_pipeline(self) -> bool:
        """Whether there is more to do than one `BatchMaker` can."""
        return bool(self.random_crop or self.color_jitter or self.mixes) or self.transform is not None

    def plan(self, split: Split, seed: tuple[int, int] | None) -> Tensor:
        """A row per sample: image, label, shift down, shift across, flip, and the cutout's top and left.

        Where a sample has several labels or numbers, its row of them stands for the label.
        It depends on nothing but the seed (the run's, and the epoch), so it is the same on every device, in every
        precision and after a resume. Without a seed the samples come in order, unchanged.
        """
        count = len(split)
        plan = np.zeros((count, 7), dtype=np.int64)
        plan[:, 0] = split.rows.numpy()
        if seed is not None:
            random = np.random.default_rng(seed)
            plan[:, 0] = random.permutation(_balanced(split, random) if self.balance else plan[:, 0])
            if self.shift:
                plan[:, 2:4] = random.integers(-self.shift, self.shift + 1, (count, 2))
            if self.flip:
                plan[:, 4] = random.integers(0, 2, count)
            if self.cutout:
                plan[:, 5:7] = random.integers(0, split.size, (count, 2)) - self.cutout // 2
        plan[:, 1] = split.labels.numpy()[plan[:, 0]] if split.labels.ndim == 1 else plan[:, 0]
        return torch.from_numpy(plan)


def _balanced(split: Split, random: np.random.Generator) -> np.ndarray:
    """As many rows as the split has, with every class equally often. Of several labels, the rarest is the class."""
    rows = random.permutation(split.rows.numpy())
    classes = split.labels.numpy()[rows]
    if classes.ndim == 2:
        classes = np.where(classes.any(axis=1), 1 + np.where(classes, classes.sum(axis=0), np.inf).argmin(axis=1), 0)
    order = np.argsort(classes, kind="stable")
    ends = np.cumsum(1 / np.bincount(classes)[classes[order]])
    # Evenly spaced draws, so that no sample repeats before all of its class have had their turn.
    drawn = np.searchsorted(ends, (np.arange(len(rows)) + random.random()) * ends[-1] / len(rows))
    return rows[order[drawn.clip(max=len(rows) - 1)]]


class BatchMaker:
    """Gathers, shifts (mirroring at the edges), flips, normalises and cuts out, in one kernel where Triton can run."""

    def __init__(
        self, augmentation: Augmentation, affine: Tensor, dtype: torch.dtype, channels_last: bool, device: torch.device
    ) -> None:
        self.augmentation, self.dtype, self.channels_last = augmentation, dtype, channels_last
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.affine = affine.to(device)  # a factor for each channel, then an offset for each
        self.has_kernel = device.type == "cuda" and has_kernels(device)
        # Write each batch over the last one of its size, where a graph reads it. Nobody may keep a batch.
        self.in_place = False
        self.targets: Tensor | None = None  # each image's row of labels or numbers, on the device
        self._outputs: dict[int, tuple[Tensor, Tensor]] = {}
        self._gathered: dict[int, Tensor] = {}

    def __call__(self, pixels: Tensor, plan: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
        made = attempt(pixels.device, self.with_kernel, pixels, plan, first, count) if self.has_kernel else None
        images, labels = made or self.with_torch(pixels, plan, first, count)
        if self.targets is None:
            return images, labels
        if self.in_place and count in self._gathered:
            return images, torch.index_select(self.targets, 0, labels, out=self._gathered[count])
        self._gathered[count] = self.targets.index_select(0, labels)
        return images, self._gathered[count]

    def with_kernel(self, pixels: Tensor, plan: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
        _, height, width, channels = pixels.shape
        if not self.in_place or count not in self._outputs:
            shape = (count, channels, height, width)
            images = torch.empty(shape, dtype=self.dtype, device=pixels.device, memory_format=self.layout)
            self._outputs[count] = (images, plan.new_empty(count))
        images, labels = self._outputs[count] if self.in_place else self._outputs.pop(count)
        grid = (count, -(-height * width * channels // _BLOCK))
        constants = (height, width, channels, self.augmentation.cutout, self.channels_last, _BLOCK)
        kernels().prepare_batch[grid](pixels, plan, first, self.affine, images, labels, *constants)
        return images, labels

    def with_torch(self, pixels: Tensor, plan: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
        rows, labels, down, across, flip = plan[first : first + count, :5].T[:, :, None, None]
        _, height, width, _ = pixels.shape
        y, x = torch.arange(height, device=plan.device)[:, None], torch.arange(width, device=plan.device)
        if self.augmentation.flip or self.augmentation.shift:
            source_x = torch.where(flip != 0, width - 1 - x, x) + across
            images = pixels[rows, _mirrored(y + down, height), _mirrored(source_x, width)]
        else:
            images = pixels.index_select(0, rows.flatten())
        images = torch.addcmul(self.affine[1], images.float(), self.affine[0])
        cut_out(images, plan[first : first + count], self.augmentation.cutout)
        return images.permute(0, 3, 1, 2).to(self.dtype).contiguous(memory_format=self.layout), labels.flatten().clone()


def cut_out(images: Tensor, plan: Tensor, side: int) -> None:
    """Blanks each sample's square in normalised images of shape (count, height, width, channels)."""
    if side:
        top, left = plan[:, 5:].T[:, :, None, None]
        y, x = (torch.arange(length, device=plan.device) for length in images.shape[1:3])
        y = y[:, None]
        images.masked_fill_(((y >= top) & (y < top + side) & (x >= left) & (x < left + side))[..., None], 0)


@cache
def kernels() -> Any:
    return import_module("harness.data.batches.kernel")


def _mirrored(position: Tensor, side: int) -> Tensor:
    position = position.abs()
    return torch.where(position >= side, 2 * side - 2 - position, position)


@dataclass(frozen=True)
class Normalisation:
    """One number, or one per channel, for pixels in 0..1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def checked(cls, mean: float | Sequence[float], std: float | Sequence[float], channels: int) -> "Normalisation":
        means, stds = (tuple(given) if isinstance(given, Sequence) else (given,) for given in (mean, std))
        require({len(means), len(stds)} <= {1, channels}, f"data.mean and data.std take 1 or {channels} numbers.")
        require(all(each > 0 for each in stds), "data.std must be above 0.")
        advice = "data.mean and data.std are for pixels in 0..1. Divide yours by 255."
        require(all(abs(each) <= 1 for each in means), advice)
        return cls(means, stds)

    def affine(self, channels: int) -> Tensor:
        """A factor for each channel, then an offset for each."""
        means, stds = (torch.tensor(given, dtype=torch.float64).expand(channels) for given in (self.mean, self.std))
        return torch.stack([1 / (255 * stds), -means / stds]).float()
