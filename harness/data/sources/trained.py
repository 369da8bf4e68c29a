"""What a checkpoint says that its weights have trained on, in its own run or in those that it began from."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.data.copies.sketches import SKETCH
from harness.data.sources.holdout import pack_members, unpack_members

_NONE = np.empty(0, np.uint64)


class Source(NamedTuple):
    """A run's --data, and the options by which it was read if it is a table."""

    path: str
    columns: dict[str, Any]


@dataclass(frozen=True)
class Trained:
    """
    Attributes:
        identities: Of the training images, and of those that were found to share their picture or group.
        sources: Where they were.
        cleared: The identities of the run's validation and test images, which it compared with them and found apart.
    """

    identities: np.ndarray = field(default_factory=_NONE.copy)
    sketches: np.ndarray = field(default_factory=lambda: np.empty(0, SKETCH))
    sources: tuple[Source, ...] = ()
    cleared: np.ndarray = field(default_factory=_NONE.copy)

    @classmethod
    def unpack(cls, state: dict[str, Any], source: Source) -> "Trained":
        """From `ImageData.state_dict()`, and its run's source."""
        members = unpack_members(state)
        train, once, cleared = (members.get(name, _NONE) for name in ("train", "once", "cleared"))
        sketches = state.get("sketches", torch.empty(0, dtype=torch.uint8)).numpy().view(SKETCH)
        sources = {**state.get("earlier_sources", {}), source.path: source.columns}
        return cls(np.concatenate([train, once]), sketches, tuple(map(Source._make, sources.items())), cleared)

    def after(self, train: np.ndarray, sketches: np.ndarray, cleared: np.ndarray) -> "Trained":
        """When they have trained on these identities too. The `sketches` are of today's images."""
        identities = np.union1d(self.identities, train)
        new = np.isin(sketches["identity"], np.setdiff1d(identities, self.sketches["identity"]))
        return Trained(identities, np.concatenate([self.sketches, sketches[new]]), self.sources, cleared)

    def pack(self, members: dict[str, np.ndarray]) -> dict[str, Any]:
        """For `ImageData.state_dict()`, with the identities of the run's `train`, `val` and `left_out` images."""
        members = members | {"once": np.setdiff1d(self.identities, members["train"]), "cleared": self.cleared}
        return pack_members(members) | {
            "sketches": torch.from_numpy(self.sketches.view(np.uint8)),
            "earlier_sources": dict(self.sources),
        }
