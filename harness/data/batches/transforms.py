"""Changes to a batch of float images: colour jitter, mixing, and a user's own transform."""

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

from harness.errors import require

BRIGHTNESS, CONTRAST, SATURATION = range(3)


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
