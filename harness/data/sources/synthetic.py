"""Generated images that a network can learn: a coarse pattern for each class, under noise."""

import math

import torch
from torch.nn.functional import interpolate

from harness.data.samples import Dataset, Split
from harness.errors import require

_PATTERN_CONTRAST = 14
_NOISE = 96


def count_samples(shape: tuple[int, int, int], asked: int | None, batch_size: int, limit_bytes: float) -> int:
    usual = 4096 if math.prod(shape) <= 3 * 64 * 64 else 512
    samples = asked or max(usual, 4 * batch_size)
    require(
        1.25 * samples * math.prod(shape) <= limit_bytes and (asked or batch_size <= 2**14),
        f"The synthetic set is too small for a batch of {batch_size}, or too large for --data.resident_mib. "
        "Lower --batch_size, or set --data.samples and --data.resident_mib.",
    )
    return samples


def synthetic(shape: tuple[int, int, int], classes: int, samples: int) -> Dataset:
    """The same for every seed, as a real data set would be."""
    generator = torch.Generator().manual_seed(0)
    channels, height, width = shape
    patterns = _PATTERN_CONTRAST * torch.randn(classes, channels, min(height, 4), min(width, 4), generator=generator)

    def split(count: int) -> Split:
        labels = torch.randperm(max(count, classes), generator=generator)[:count] % classes
        pixels = torch.empty(count, height, width, channels, dtype=torch.uint8)
        for part, part_labels in zip(pixels.split(256), labels.split(256), strict=True):
            signal = interpolate(patterns[part_labels], size=(height, width)).permute(0, 2, 3, 1)
            noise = torch.empty_like(part).random_(128 - _NOISE, 128 + _NOISE, generator=generator)
            part.copy_(signal.add_(noise).clamp_(0, 255))
        return Split.whole(pixels, labels)

    held_out = max(2, samples // 8)
    splits = {"train": split(samples), "val": split(held_out), "test": split(held_out)}
    return Dataset([str(label) for label in range(classes)], splits, "synthetic")
