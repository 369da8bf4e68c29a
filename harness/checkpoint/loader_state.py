"""Random state, and a user's DataLoader that goes on in the middle of an epoch by running its first batches again."""

import itertools
import json
import random
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from harness.cluster.redealing import RedealtSampler

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# Iterating over these changes nothing but their generator.
_STATELESS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    RedealtSampler,
)
_DEPTH = 5


def random_state() -> dict[str, Any]:
    """Of the host's global generators, in types that `weights_only=True` loads."""
    numpy_state = tuple(part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state())
    return {"python": random.getstate(), "numpy": numpy_state, "torch": torch.get_rng_state()}


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())


def restores_itself(loader: object) -> bool:
    """Or has a part that its owner restores, and that would then skip the same batches again."""
    parts = (loader, *(getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset")))
    return any(hasattr(part, "load_state_dict") for part in parts)


def can_replay(loader: object) -> bool:
    """An iterable dataset may be a stream, which never gives the same samples twice."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    return not restores_itself(loader)


class ReplayableLoader:
    """Gives a loader's batches as they are, and notes all that decided the current pass over it.

    The batches that are passed over on resuming are really loaded, since that is what moves on the random numbers of
    the workers and of the dataset.
    """

    def __init__(self, loader: data.DataLoader) -> None:
        self.loader, self._as_built = loader, dict[str, str]()
        self._as_built = self.own_state()
        self._pass: dict[str, Any] = {"number": 0, "given": 0}
        self._to_replay: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if saved := self._to_replay:
            return self._replay(saved)
        self._pass = {"number": self._pass["number"] + 1, "given": 0}
        self._pass |= {"own": self.own_state(), "at_start": random_state()}
        self._batches = iter(self.loader)
        return self

    def __next__(self) -> Any:
        if not self._pass["given"]:  # without workers, a sampler draws its order only now
            self._pass["at_first_batch"] = random_state()
        batch = next(self._batches)
        self._pass["given"] += 1
        return batch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None}

    def _replay(self, saved: dict[str, Any]) -> Iterator[Any]:
        self._pass, self._to_replay = dict(saved), None
        if saved["number"] > 1 and self.loader.persistent_workers:
            iter(self.loader)  # starting them draws a number, which later passes do not
        self.set_own_state(saved["own"])
        set_random_state(saved["at_start"])
        self._batches = iter(self.loader)
        set_random_state(saved.get("at_first_batch", saved["at_start"]))
        deque(itertools.islice(self._batches, saved["given"]), maxlen=0)
        return self

    def state(self, unused: int) -> dict[str, Any]:
        """`unused` batches were fetched and not trained on."""
        given = max(0, self._pass["given"] - unused)
        return {"length": len(self), "own": self.own_state(), "pass": self._pass | {"given": given}}

    def replay_next(self, state: dict[str, Any]) -> None:
        self._to_replay = state["pass"]

    def own_state(self) -> dict[str, str]:
        """The generators, counters and shuffled lists that have changed since the loader was built, as JSON."""
        found = {path: _to_json(holder[key]) for path, holder, key in _slots(self.loader)}
        return {path: text for path, text in found.items() if text and text != self._as_built.get(path)}

    def set_own_state(self, state: dict[str, str]) -> None:
        state = self._as_built | state
        for path, holder, key in list(_slots(self.loader)):
            if path in state and state[path] != _to_json(holder[key]):
                _set(holder, key, json.loads(state[path]))


def _slots(owner: Any, path: str = "", in_sampler: bool = False) -> Iterator[tuple[str, dict, Any]]:
    """Where a loader, its samplers and its dataset keep what iterating may change."""
    holder = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    counts = in_sampler and type(owner) not in _STATELESS
    for key, value in holder.items() if path.count("/") < _DEPTH else ():
        is_sampler = isinstance(value, data.Sampler) or (key in ("sampler", "batch_sampler") and not _is_indices(value))
        if isinstance(value, _GENERATORS) or (counts and _is_indices(value)):
            yield f"{path}/{key}", holder, key
        elif is_sampler or isinstance(value, data.Dataset) or (counts and isinstance(value, dict)):
            yield from _slots(value, f"{path}/{key}", not isinstance(value, data.Dataset))


def _is_indices(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim <= 1 and "int" in str(value.dtype)
    return isinstance(value, int | np.integer) or (isinstance(value, list) and all(map(_is_indices, value[:1])))


def _to_json(value: Any) -> str | None:
    with suppress(AttributeError, NotImplementedError):  # a list of other things, or the system's generator
        if isinstance(value, _GENERATORS):
            read = getattr(value, "get_state", None) or getattr(value, "getstate", None)
            value = read() if read else value.bit_generator.state  # type: ignore[union-attr]
        return json.dumps(value, default=lambda each: each.tolist())
    return None


def _set(holder: dict, key: Any, state: Any) -> None:
    value = holder[key]
    if isinstance(value, torch.Generator):
        value.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif isinstance(value, random.Random):
        value.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(value, np.random.RandomState):
        value.set_state(state if isinstance(state, dict) else tuple(state))
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, Tensor):
        holder[key] = value.new_tensor(state)
    else:
        holder[key] = np.array(state, value.dtype) if isinstance(value, np.ndarray) else state
