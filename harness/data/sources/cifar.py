"""torchvision's CIFAR-10."""

import socket
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from PIL import Image

from harness.data.cache.frame import Frame
from harness.data.samples import Dataset, Split
from harness.errors import InputError, require

_TIMEOUT_S = 30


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
