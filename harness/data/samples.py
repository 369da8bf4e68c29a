"""What every source of data boils down to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

# uint8 (count, height, width, channels), and the height and width of the image that lies in each row.
Block = tuple[Tensor, np.ndarray]

Task = Literal["single_label", "multi_label", "regression"]
UNLABELLED = -1

_BLOCK_BYTES = 2**25


class Images(Protocol):
    """Decoded images by number, wherever they are kept."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image's row."""

    @property
    def kept_in(self) -> str:
        """memory, cache or files."""

    def read(self, batches: Sequence[np.ndarray], pin: bool = False) -> Iterator[Block]:
        """A new block, in pinned memory if asked, for each array of numbers."""


@dataclass(frozen=True, eq=False)
class MemoryImages:
    pixels: Tensor
    kept_in = "memory"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape[1:])

    def read(self, batches: Sequence[np.ndarray], pin: bool = False) -> Iterator[Block]:
        for rows in batches:
            block = self.pixels[torch.from_numpy(rows)]
            yield block.pin_memory() if pin else block, np.tile(self.shape[:2], (len(rows), 1))


@dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a set of images.

    Attributes:
        labels: Of the whole set, as are `paths`.
        size: Of the images that the model gets.
        numbers: What `images` calls each image of the set.
    """

    labels: Tensor
    rows: Tensor
    size: tuple[int, int]
    images: Images
    numbers: np.ndarray
    paths: list[str] = field(default_factory=list)

    @classmethod
    def whole(cls, pixels: Tensor, labels: Tensor) -> "Split":
        rows = torch.arange(len(labels))
        return cls(labels, rows, (pixels.shape[1], pixels.shape[2]), MemoryImages(pixels), rows.numpy())

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        return len(self.labels) * int(np.prod(self.images.shape))

    @property
    def pixels(self) -> Tensor:
        return self.load(torch.device("cpu"))[0]

    def load(self, device: torch.device) -> Block:
        """The whole set on a device. It passes through the host's memory a little at a time."""
        count, shape = len(self.labels), self.images.shape
        if isinstance(self.images, MemoryImages):
            return self.images.pixels.to(device), np.broadcast_to(shape[:2], (count, 2))
        pixels, sizes = torch.empty(count, *shape, dtype=torch.uint8, device=device), []
        step = min(1024, max(1, _BLOCK_BYTES // int(np.prod(shape))))
        blocks = self.images.read(np.split(self.numbers, range(step, count, step)), pin=device.type == "cuda")
        for (block, block_sizes), part in zip(blocks, pixels.split(step), strict=True):
            part.copy_(block)
            sizes.append(block_sizes)
        return pixels, np.concatenate(sizes)

    def hold_out(self, fraction: float, seed: int) -> tuple["Split", "Split"]:
        """The rest, and a seeded share of each class. For sets that never change."""
        held = torch.from_numpy(share_by_position(self.labels[self.rows].numpy(), fraction, seed))
        return replace(self, rows=self.rows[~held]), replace(self, rows=self.rows[held])


def share_by_position(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Marks a seeded share of each class, but never all of it."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    counts = np.bincount(labels)
    wanted = np.minimum(np.maximum(1, np.rint(counts * fraction)), counts - 1)
    rank_in_class = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    held = np.zeros(len(labels), dtype=bool)
    held[order[rank_in_class < wanted[labels[order]]]] = True
    return held


@dataclass(frozen=True)
class Dataset:
    """
    Attributes:
        splits: Some of train, val and test; or predict alone.
        identities: Of a folder's `train` and `val` images, in order, and of those `once` trained on that have gone.
    """

    classes: list[str]
    splits: dict[str, Split]
    fingerprint: str
    val_held_out: bool = False
    skipped_files: int = 0
    identities: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def predicted(self) -> Split:
        return next(self.splits[name] for name in ("predict", "test", "val", "train") if name in self.splits)

    def overview(self) -> str:
        names = ", ".join(self.classes[:10]) + ", ..." * (len(self.classes) > 10)
        counts = [
            f"{len(split):,} {name.replace('predict', 'to predict')}"
            + " (held out)" * (name == "val" and self.val_held_out)
            for name, split in self.splits.items()
        ]
        height, width = self.predicted.size
        return f"{len(self.classes):,} classes ({names}); {', '.join(counts)}; {height}×{width}"
