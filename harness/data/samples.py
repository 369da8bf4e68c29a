"""What every source of data boils down to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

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
        labels: Of the whole set, as are `paths` and `names`: a class or UNLABELLED each, or a row of floats or NaNs.
        names: What a table calls the images.
        size: Of the images that the model gets.
        numbers: What `images` calls each image of the set.
        units: For each of `rows`, a number that the images of one picture or group share.
    """

    labels: Tensor
    rows: Tensor
    size: tuple[int, int]
    images: Images
    numbers: np.ndarray
    paths: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    units: np.ndarray | None = None

    @classmethod
    def whole(cls, pixels: Tensor, labels: Tensor) -> "Split":
        rows = torch.arange(len(labels))
        return cls(labels, rows, (pixels.shape[1], pixels.shape[2]), MemoryImages(pixels), rows.numpy())

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, row: int) -> str | int:
        return next((names[row] for names in (self.names, self.paths) if names), row)

    def is_labelled(self, row: int) -> bool:
        label = self.labels[row]
        return bool(not label.isnan().any() if label.ndim else label != UNLABELLED)

    def label_cells(self, row: int, classes: list[str], task: str) -> list[Any]:
        """The label as a table would hold it: one cell, or one for each number."""
        if not self.is_labelled(row):
            return [""] * (len(classes) if task == "regression" else 1)
        label = self.labels[row].numpy()
        if task == "regression":
            return [float(str(number)) for number in label]  # with the digits that were given
        return [listed_labels(label, classes) if task == "multi_label" else classes[label]]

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

    def batches(self, rows: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """These rows as uint8 [N, channels, height, width], which an exported model takes, and their labels."""
        parts = rows.split(size)
        for (pixels, _), part in zip(
            self.images.read([self.numbers[each.numpy()] for each in parts]), parts, strict=True
        ):
            yield pixels.permute(0, 3, 1, 2).contiguous(), self.labels[part]

    def parted(self, held: np.ndarray) -> tuple["Split", "Split"]:
        """The rest, and the marked rows."""
        marks = torch.from_numpy(held)
        return replace(self, rows=self.rows[~marks]), replace(self, rows=self.rows[marks])


def listed_labels(marks: Any, classes: list[str]) -> str:
    between = ";" if any(" " in name for name in classes) else " "
    return between.join(name for name, mark in zip(classes, marks, strict=False) if mark)


def share_by_position(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Marks a seeded share of each class, but never all of it. For sets that never change."""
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
        classes: The names of the classes, the labels or the numbers.
        splits: Some of train, val and test; or predict alone.
        record: What a checkpoint keeps of the files. A set in memory has none.
        left_out: Each image that does not train, what it shares with an evaluated one, and that one's split and name.
        columns: The options by which a table was read.
        copies: How many images share their picture with another.
    """

    classes: list[str]
    splits: dict[str, Split]
    fingerprint: str
    val_held_out: bool = False
    skipped_files: int = 0
    record: dict[str, Any] = field(default_factory=dict)
    task: Task = "single_label"
    left_out: list[tuple[str, str, str, str]] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    copies: int = 0

    def overview(self) -> str:
        kind = {"single_label": "classes", "multi_label": "labels", "regression": "number(s) to predict"}[self.task]
        names = ", ".join(self.classes[:10]) + ", ..." * (len(self.classes) > 10)
        counts = [
            f"{len(split):,} {name.replace('predict', 'to predict')}"
            + " (held out)" * (name == "val" and self.val_held_out)
            for name, split in self.splits.items()
        ]
        height, width = next(iter(self.splits.values())).size
        return f"{len(self.classes):,} {kind} ({names}); {', '.join(counts)}; {height}×{width}"
