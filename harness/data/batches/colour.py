"""Colour jitter as in timm: brightness, contrast and saturation, in a random order for each image."""

import numpy as np
import torch
from torch import Tensor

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
