"""What every source of data boils down to."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Split:
    """Some rows of a set of images. The images are in `pixels`, or else are read from `paths` as needed."""

    labels: Tensor
    rows: Tensor
    size: tuple[int, int]
    pixels: Tensor | None = None  # uint8 (count, height, width, channels)
    paths: list[str] = field(default_factory=list)

    @classmethod
    def whole(cls, pixels: Tensor, labels: Tensor) -> "Split":
        return cls(labels, torch.arange(len(labels)), (pixels.shape[1], pixels.shape[2]), pixels)

    def __len__(self) -> int:
        return len(self.rows)

    def hold_out(self, fraction: float, seed: int) -> tuple["Split", "Split"]:
        """The rest, and a seeded share of each class. Every class keeps a sample in the rest."""
        labels = self.labels[self.rows].numpy()
        order = np.random.default_rng(seed).permutation(len(labels))
        order = order[np.argsort(labels[order], kind="stable")]
        counts = np.bincount(labels)
        wanted = np.minimum(np.maximum(1, np.rint(counts * fraction)), counts - 1)
        rank_in_class = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
        held = torch.zeros(len(labels), dtype=torch.bool)
        held[order[rank_in_class < wanted[labels[order]]]] = True
        return replace(self, rows=self.rows[~held]), replace(self, rows=self.rows[held])


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    splits: dict[str, Split]  # some of train, val and test
    skipped_files: int = 0
