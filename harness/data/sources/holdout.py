"""Drawing a stratified hold-out or folds, and recalling a run's own.

A unit is a set of images that must stay together: the copies of a picture, or a table's group.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from harness.data.cache.identity import positions, scrambled
from harness.files import check_format

MEMBERS_FORMAT = 1


@dataclass(frozen=True)
class History:
    """What a checkpoint says of its run's data.

    Attributes:
        described: `ImageData.describe()` then.
        options: Its --data.* options.
        same_place: Its --data is today's.
        validates: Today's command needs the validation set.
        members: The identities of its `train`, `val` and `left_out` images. Weights alone have none.
        saved_at: When its file was written, as a timestamp.
    """

    described: dict[str, Any]
    options: dict[str, Any]
    same_place: bool
    validates: bool
    members: dict[str, np.ndarray] = field(default_factory=dict)
    saved_at: float = 0.0


def pack_members(identities: dict[str, np.ndarray]) -> dict[str, Any]:
    tensors = {name: torch.from_numpy(values.view(np.int64)) for name, values in identities.items()}
    return {"format": MEMBERS_FORMAT, "members": tensors}


def unpack_members(state: dict[str, Any]) -> dict[str, np.ndarray]:
    check_format("The checkpoint's list of images", state.get("format", MEMBERS_FORMAT), MEMBERS_FORMAT)
    return {name: values.numpy().view(np.uint64) for name, values in state.get("members", {}).items()}


class Strata:
    """How many images of each class each unit has. Numbers are binned by the first one's rank.

    Args:
        lots: A random number for each image. Units are drawn in the order of their lowest.
    """

    def __init__(self, units: np.ndarray, lots: np.ndarray, labels: np.ndarray, task: str) -> None:
        units = np.unique(units, return_inverse=True)[1]
        lowest = np.full(units.max() + 1, lots.max())
        np.minimum.at(lowest, units, lots)
        self.units = np.argsort(np.argsort(lowest, kind="stable"))[units]
        self.sizes, images, strata = np.bincount(self.units), np.arange(len(labels)), labels
        if task == "multi_label":
            images, strata = np.nonzero(np.column_stack([labels, ~labels.any(axis=1)]))
        elif task == "regression":
            edges = np.quantile(labels[:, 0], np.linspace(0, 1, np.clip(len(labels) // 30, 1, 10) + 1)[1:-1])
            strata = np.searchsorted(edges, labels[:, 0])
        self.counts = csr_array((np.ones(len(images), np.int64), (strata, self.units[images])))
        self.counts.sort_indices()

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each class's units and their counts. The rarest class comes first, while it still has a choice."""
        counts = self.counts
        for stratum in np.argsort(np.diff(counts.indptr), kind="stable"):
            if (part := slice(*counts.indptr[stratum : stratum + 2])).start < part.stop:
                yield counts.indices[part], counts.data[part]

    def hold_out(self, fraction: float) -> np.ndarray:
        """Marks this share of each class's images. A class that has two units is on both sides."""
        held, placed = np.zeros((2, len(self.sizes)), bool)
        for units, counts in self:
            wanted = max(1, round(fraction * counts.sum())) - counts[held[units]].sum()
            spare, free = (~held[units]).sum() - 1, ~placed[units]
            for unit, count in zip(units[free], counts[free], strict=True):
                if wanted <= 0 or spare <= 0:
                    break
                if count < 2 * wanted:  # it brings the share nearer
                    held[unit], wanted, spare = True, wanted - count, spare - 1
            placed[units] = True
            if not held[units].any() and spare > 0 and free.any():
                held[units[free][counts[free].argmin()]] = True
        self._part_classes(held)
        return held[self.units]

    def _part_classes(self, held: np.ndarray) -> None:
        """Rarer classes may have taken all of a class's units to one side. One crosses over, if no class misses it."""
        has = (self.counts > 0).astype(np.int64)
        for units, _ in self:
            if len(units) > 1 and len(set(held[units].tolist())) == 1:
                last_there = has @ (held == held[units[0]]) == 1
                movable = units[(last_there @ has)[units] == 0]
                held[movable[:1]] ^= True

    def folds(self, count: int) -> np.ndarray:
        """Each image's fold. Units go, largest first, to the fold that has least of their class, and then least."""
        folds, loads = np.full(len(self.sizes), -1), [0] * count
        for units, counts in self:
            free = folds[units] < 0
            have = np.bincount(folds[units[~free]], counts[~free], count).tolist()
            heap = sorted(zip(have, loads, range(count), strict=True))
            order = np.argsort(-counts[free], kind="stable")
            for unit, more in zip(units[free][order].tolist(), counts[free][order].tolist(), strict=True):
                had, _, fold = heap[0]
                folds[unit], loads[fold] = fold, loads[fold] + int(self.sizes[unit])
                heapq.heapreplace(heap, (had + more, loads[fold], fold))
        return folds[self.units]


def recall(identities: np.ndarray, members: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A run's training and validation rows in their old order, whatever they are called now, and the other rows.

    Only an image that the run held out validates. An unknown one may be a training image that was saved anew.
    """
    train = _matched(members["train"], identities)
    rest = np.setdiff1d(np.arange(len(identities)), train)
    val = rest[_matched(members["val"], identities[rest])]
    new = rest[~np.isin(identities[rest], members["val"])]
    return train, val, new


def _matched(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where those of `wanted` that are present are. Copies are paired off in turn."""
    places = positions(_numbered(wanted), _numbered(among))
    return places[places >= 0]


def _numbered(identities: np.ndarray) -> np.ndarray:
    order = np.argsort(identities, kind="stable")
    copy = np.empty(len(order), np.int64)
    copy[order] = np.arange(len(order)) - np.searchsorted(identities[order], identities[order])
    return scrambled(identities, copy)
