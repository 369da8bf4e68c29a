"""Which of a folder's images train, and which validate."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from harness.data.cache.identity import positions, scrambled
from harness.files import check_format
from harness.notices import notice

MEMBERS_FORMAT = 1


@dataclass(frozen=True)
class History:
    """What a checkpoint says of its run's data.

    Attributes:
        described: `ImageData.describe()` then.
        options: Its --data.* options.
        same_place: Its --data is today's.
        validates: Today's command needs the validation set.
        members: Its `Dataset.identities`. A checkpoint of weights alone has none.
        saved_at: When its file was written, as a timestamp.
    """

    described: dict[str, Any]
    options: dict[str, Any]
    same_place: bool
    validates: bool
    members: dict[str, np.ndarray] = field(default_factory=dict)
    saved_at: float = 0.0

    @property
    def trained(self) -> np.ndarray:
        """The identities of all images that the run has ever trained on."""
        return np.concatenate([self.members.get(name, np.empty(0, np.uint64)) for name in ("train", "once")])


def pack_members(identities: dict[str, np.ndarray]) -> dict[str, Any]:
    tensors = {name: torch.from_numpy(values.view(np.int64)) for name, values in identities.items()}
    return {"format": MEMBERS_FORMAT, "members": tensors}


def unpack_members(state: dict[str, Any]) -> dict[str, np.ndarray]:
    check_format("The checkpoint's list of images", state.get("format", MEMBERS_FORMAT), MEMBERS_FORMAT)
    return {name: values.numpy().view(np.uint64) for name, values in state.get("members", {}).items()}


def draw(identities: np.ndarray, labels: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The training and validation rows of a new run. An image's split depends on its bytes and the seed alone.

    Two exceptions keep tiny folders usable: a class always keeps an image to train on, and one image always validates.
    """
    lots = scrambled(identities, (seed + 1) % 2**63) / 2.0**64
    by_lot = np.argsort(-lots, kind="stable")
    anchors = identities[by_lot[np.unique(labels[by_lot], return_index=True)[1]]]
    free = ~np.isin(identities, anchors)
    held = free & (lots < fraction)
    if fraction and not held.any():
        held = free & (lots == lots[free].min(initial=1))
        notice(
            f"The folder is too small for a share of {fraction:g}, so {held.sum() or 'no'} image(s) are held out. "
            "Add images or val/, or raise --data.val_fraction."
        )
    return np.flatnonzero(~held), np.flatnonzero(held)


def recall(identities: np.ndarray, members: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A run's training and validation rows in their old order, whatever they are called now.

    Only an image that the run held out validates. An unknown one may be a training image that was saved anew.
    """
    train = _matched(members["train"], identities)
    rest = np.setdiff1d(np.arange(len(identities)), train)
    val = rest[_matched(members["val"], identities[rest])]
    new = rest[~np.isin(identities[rest], members["val"])]
    return np.concatenate([train, new]), val


def _matched(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where those of `wanted` that are present are. Copies are paired off in turn."""
    places = positions(_numbered(wanted), _numbered(among))
    return places[places >= 0]


def _numbered(identities: np.ndarray) -> np.ndarray:
    order = np.argsort(identities, kind="stable")
    copy = np.empty(len(order), np.int64)
    copy[order] = np.arange(len(order)) - np.searchsorted(identities[order], identities[order])
    return scrambled(identities, copy)
