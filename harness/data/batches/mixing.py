"""Mixup and CutMix, as torchvision does them: one draw for a batch, and each image paired with the one before it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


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
