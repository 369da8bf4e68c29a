"""The data sets that have a name: torchvision's CIFAR-10, and generated images that a network can learn."""

import math
import socket
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from PIL import Image
from torch.nn.functional import interpolate

from harness.data.cache.frame import Frame
from harness.data.samples import Dataset, Split
from harness.errors import InputError, require

_TIMEOUT_S = 30
_PATTERN_CONTRAST = 14
_NOISE = 96


def cifar10(folder: Path, frame: Frame, limit_bytes: float) -> Dataset:
    from torchvision.datasets import CIFAR10  # slow to import

    size = frame.size
    require(
        60_000 * size[0] * size[1] * 3 <= limit_bytes,
        f"cifar10 at {size[0]}×{size[1]} exceeds --data.resident_mib. Raise that, or lower --data.image_size.",
    )
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_S)
    try:
        try:
            parts = [CIFAR10(folder, train) for train in (True, False)]
        except RuntimeError:  # not there yet
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".cifar10.lock"):
                parts = [CIFAR10(folder, train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"CIFAR-10 is not in {folder} and could not be downloaded ({error}). Put {CIFAR10.filename} there, "
            f"from {CIFAR10.url}, or name another folder with --data.download_dir."
        ) from None
    finally:
        socket.setdefaulttimeout(previous)
    splits = {}
    for name, part in zip(("train", "test"), parts, strict=True):
        pixels = part.data if size == (32, 32) else [frame.fit(Image.fromarray(image)) for image in part.data]
        splits[name] = Split.whole(torch.from_numpy(np.ascontiguousarray(pixels)), torch.tensor(part.targets))
    return Dataset(parts[0].classes, splits, "cifar10")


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
    """A coarse pattern for each class, under noise. It is the same for every seed, as a real data set would be."""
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
