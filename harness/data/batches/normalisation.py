"""From uint8 pixels to the values that a network takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.errors import require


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
