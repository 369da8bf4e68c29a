"""Changes to a batch, on its device: torchvision's random resized crops, colour jitter, mixing, and a user's own."""

import inspect
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from harness.data.batches.augment import kernels
from harness.data.batches.device import to_device
from harness.errors import require

_RATIOS = (3 / 4, 4 / 3)
_TRIES = 10
_BLOCK = 512
BRIGHTNESS, CONTRAST, SATURATION = range(3)


def draw_boxes(sizes: np.ndarray, least_share: float, random: np.random.Generator) -> np.ndarray:
    """The top, left, height and width of a crop for each image's height and width."""
    count = len(sizes)
    areas = sizes.prod(axis=1, keepdims=True) * random.uniform(least_share, 1, (count, _TRIES))
    ratios = np.exp(random.uniform(math.log(_RATIOS[0]), math.log(_RATIOS[1]), (count, _TRIES)))
    tries = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2))).astype(np.int64)
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    # Where no try fits: the largest central crop whose proportions are allowed.
    largest = np.minimum(sizes, np.rint(sizes[:, ::-1] * _RATIOS[1]).astype(np.int64))
    sides = np.where(found, tries[np.arange(count), fits.argmax(axis=1)], largest)
    corners = np.where(found, random.integers(0, sizes - sides + 1), (sizes - sides) // 2)
    return np.concatenate([corners, sides], axis=1)


def crop_table(rows: np.ndarray, sizes: np.ndarray, boxes: np.ndarray) -> Tensor:
    """A line per sample: its row of pixels, the width of the image that lies there, and its box."""
    return torch.from_numpy(np.column_stack([rows, sizes[:, 1], boxes]).astype(np.int64))


def crop_with_kernel(pixels: Tensor, table: Tensor, size: tuple[int, int]) -> Tensor:
    """uint8 (count, height, width, channels). `table` is on the host."""
    channels = pixels.shape[3]
    crops = pixels.new_empty(len(table), *size, channels)
    grid = (len(table), -(-math.prod(size) * channels // _BLOCK))
    table = to_device(table, pixels.device)
    kernels().resize_crops[grid](pixels, table, crops, pixels[0].numel(), *size, channels, _BLOCK)
    return crops


def crop_with_torch(pixels: Tensor, table: Tensor, size: tuple[int, int]) -> Tensor:
    channels, pixels = pixels.shape[3], pixels.contiguous()
    first, pitch, crops = int(pixels.storage_offset()), pixels[0].numel(), []
    for row, stride, top, left, height, width in table.tolist():
        # One view, since indexing would take as long as scaling a small image.
        start, line = first + row * pitch + (top * stride + left) * channels, stride * channels
        box = pixels.as_strided((1, channels, height, width), (height * line, 1, line, channels), start)
        # Only a CPU can scale uint8, and it is several times quicker at that.
        scaled = interpolate(box if box.is_cpu else box.float(), size, mode="bilinear", antialias=True)
        crops.append(scaled if box.is_cpu else scaled.round_().to(pixels.dtype))
    return torch.cat(crops).permute(0, 2, 3, 1).contiguous()


def draw_jitter(count: int, strength: float, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """For each image, its three changes in order, and their factors."""
    changes = random.permuted(np.tile(np.arange(3), (count, 1)), axis=1)
    return changes, random.uniform(max(0.0, 1 - strength), 1 + strength, (count, 3))


def blend_weights(changes: np.ndarray, factors: np.ndarray) -> Tensor:
    """Each change blends an image with black, its mean grey or its grey. The result is (turn, ingredient, image)."""
    weights = [factors, (1 - factors) * (changes == SATURATION), (1 - factors) * (changes == CONTRAST)]
    return torch.from_numpy(np.stack(weights).transpose(2, 0, 1).astype(np.float32, order="C"))


def jitter(images: Tensor, weights: Tensor) -> Tensor:
    """Changes RGB images in 0..1 in place."""
    for own, of_grey, of_mean in weights[..., None, None, None]:
        red, green, blue = images.split(1, dim=1)
        grey = (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
        added = torch.addcmul(of_mean * grey.mean(dim=(1, 2, 3), keepdim=True), grey, of_grey)
        torch.addcmul(added, images, own, out=images).clamp_(0, 1)
    return images


@dataclass(frozen=True)
class Mix:
    """`share` of each image stays its own. CutMix has a `box`: its top, left, bottom and right."""

    share: float
    box: tuple[int, int, int, int] | None = None

    @classmethod
    def draw(cls, mixup: float, cutmix: float, size: tuple[int, int], random: np.random.Generator) -> "Mix":
        """The strengths are the Beta distribution's. Given both, each gets half of the batches."""
        if not cutmix or (mixup and random.random() < 0.5):
            return cls(float(random.beta(mixup, mixup)))
        reach = (np.array(size) * math.sqrt(1 - random.beta(cutmix, cutmix)) / 2).astype(int)
        centre = random.integers(0, size)
        top, left = np.maximum(centre - reach, 0).tolist()
        bottom, right = np.minimum(centre + reach, size).tolist()
        return cls(1 - (bottom - top) * (right - left) / math.prod(size), (top, left, bottom, right))

    def __call__(self, images: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """The images are changed in place. The labels become each class's probability."""
        if self.box:
            top, left, bottom, right = self.box
            patch = images[:, :, top:bottom, left:right]
            patch.copy_(patch.roll(1, dims=0))
        else:
            images.lerp_(images.roll(1, dims=0), 1 - self.share)
        if labels.ndim == 1:
            labels = (labels[:, None] == torch.arange(classes, device=labels.device)).float()
        return images, labels.lerp(labels.roll(1, dims=0), 1 - self.share)


class Transform:
    """Takes `transform(images)` or `transform(images, labels)`, which returns the images or both."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.takes_labels = function, False
        with suppress(ValueError):  # built-in functions have no signature
            parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
            needed = [each for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
            self.takes_labels = len(needed) == 2

    def __call__(self, images: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        if isinstance(self.function, torch.nn.Module):
            self.function.to(images.device)
        with _seeded(seed, images.device), torch.no_grad():
            result = self.function(images, labels) if self.takes_labels else self.function(images)
        changed, targets = result if isinstance(result, tuple | list) and len(result) == 2 else (result, labels)
        fits = isinstance(changed, Tensor) and changed.shape == images.shape and changed.is_floating_point()
        given = f"{changed.dtype} {list(changed.shape)}" if isinstance(changed, Tensor) else type(changed).__name__
        require(
            fits and changed.device == images.device and isinstance(targets, Tensor) and len(targets) == len(labels),
            f"data.transform must return float images {list(images.shape)} on {images.device} as it got them, alone or "
            f"with their labels, not {given}. For another size, set --data.image_size.",
        )
        return changed.as_subclass(Tensor), targets


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The model's own random numbers go on afterwards as if nothing had been drawn."""
    python, numpy = random.getstate(), np.random.get_state()
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    with torch.random.fork_rng([device] if accelerator else [], device_type=device.type):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if accelerator:
            accelerator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
