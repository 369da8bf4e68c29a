"""Random state, and a user's DataLoader that goes on in the middle of an epoch by running its first batches again."""

import itertools
import json
import random
import sys
import zlib
from array import array
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils import data

from harness.cluster.redealing import RedealtSampler
from harness.internals.patching import override
from harness.notices import notice

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# Iterating over these changes nothing but their generator.
_STATELESS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    RedealtSampler,
)
_REPEATING = (*_STATELESS, data.DistributedSampler)
_DEPTH = 5
NOT_RESTORED = (
    "The training loader cannot be restored. It starts over for the rest of this epoch, so some samples repeat and as "
    "many are skipped. Give it a map-style dataset and a seeded sampler, or state_dict and load_state_dict."
)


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


class _NotedBatches:
    """A batch sampler that notes its indices, since a sampler of the user's may draw from what no checkpoint holds.

    Attributes:
        earlier: The indices of the batches that a resumed pass has already given.
    """

    def __init__(self, source: Any) -> None:
        self.source, self.earlier = source, list[int]()
        self._indices, self._ends = array("q"), [0]

    def __len__(self) -> int:
        return len(self.source)

    def __getattr__(self, name: str) -> Any:
        """For a loader's own `__iter__`, which may look into its batch sampler."""
        return getattr(object.__getattribute__(self, "source"), name)

    def __iter__(self) -> Iterator[Any]:
        self._indices, self._ends = array("q"), [0]
        return self._batches(iter(self.source))

    def _batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        earlier, self.earlier = self.earlier, []
        for batch in batches:
            start = len(self._indices)
            with suppress(TypeError):  # keys of another kind go unchecked
                self._indices.extend(batch if isinstance(batch, list) else ())
            if start < len(earlier) and self._indices[start:].tolist() != earlier[start : len(self._indices)]:
                del self._indices[start:]
                yield from self._batches(self._without(earlier[start:], itertools.chain([batch], batches)))
                return
            self._ends.append(len(self._indices))
            yield batch

    def _without(self, given: list[int], batches: Iterator[Any]) -> Iterator[Any]:
        """The order has changed. What was given comes first again, to be passed over, and then the other samples."""
        if type(self.source) is not data.BatchSampler:  # only it knows which samples may share a batch
            notice(NOT_RESTORED)
            return batches
        others, left = [], Counter(given)
        for index in map(int, itertools.chain.from_iterable(batches)):
            left[index] -= 1
            others += [index] * (left[index] < 0)
        return iter(data.BatchSampler(given + others, self.source.batch_size, self.source.drop_last))

    def given(self, batches: int) -> Tensor:
        end = self._ends[min(batches, len(self._ends) - 1)]
        return torch.from_numpy(np.array(self._indices[:end], np.int64))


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
        usual = type(loader.batch_sampler) is data.BatchSampler and type(loader.batch_sampler.sampler) in _REPEATING
        self._plain = type(loader).__iter__ is data.DataLoader.__iter__
        self._repeats = usual and self._plain
        self._noted = None if self._repeats or loader.batch_sampler is None else _NotedBatches(loader.batch_sampler)

    def _noting(self) -> AbstractContextManager:
        return nullcontext() if self._noted is None else override(self.loader, "batch_sampler", self._noted)

    def _begin(self) -> Iterator[Any]:
        with self._noting():
            return iter(self.loader)

    def _first_batch(self) -> Any:
        """A loader's own `__iter__` may start only now. An order whose indices go unnoted is known by this batch."""
        with self._noting():
            batch = next(self._batches)
        if not self._repeats and (self._noted is None or not len(self._noted.given(1))):
            checksum = _checksum(batch)
            if self._pass.setdefault("checksum", checksum) != checksum:
                notice(NOT_RESTORED)
        return batch

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if saved := self._to_replay:
            return self._replay(saved)
        self._pass = {"number": self._pass["number"] + 1, "given": 0}
        self._pass |= {"own": self.own_state(), "at_start": random_state()}
        self._batches = self._begin()
        return self

    def __next__(self) -> Any:
        if not self._pass["given"]:  # without workers, a sampler draws its order only now
            self._pass["at_first_batch"] = random_state()
        batch = next(self._batches) if self._pass["given"] else self._first_batch()
        self._pass["given"] += 1
        return batch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None}

    def _replay(self, saved: dict[str, Any]) -> Iterator[Any]:
        self._pass, self._to_replay = dict(saved), None
        if saved["number"] > 1 and self.loader.persistent_workers:
            self._begin()  # starting them draws a number, which later passes do not
        if (indices := self._pass.pop("indices", None)) is not None and self._noted is not None:
            self._noted.earlier = indices.tolist()
        self.set_own_state(saved["own"])
        set_random_state(saved["at_start"])
        self._batches = self._begin()
        set_random_state(saved.get("at_first_batch", saved["at_start"]))
        if saved["given"]:
            self._first_batch()
            deque(itertools.islice(self._batches, saved["given"] - 1), maxlen=0)
        return self

    def state(self, unused: int) -> dict[str, Any]:
        """`unused` batches were fetched and not trained on."""
        given = max(0, self._pass["given"] - unused)
        drawn = given if self._plain else sys.maxsize  # its own `__iter__` may make one batch of several
        noted = {} if self._noted is None else {"indices": self._noted.given(drawn)}
        return {"length": len(self), "own": self.own_state(), "pass": self._pass | {"given": given} | noted}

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


def _checksum(batch: Any) -> int:
    parts: list[bytes] = []

    def note(part: Any) -> None:
        with suppress(TypeError, ValueError, RuntimeError):  # what NumPy cannot take as numbers
            parts.append(np.asarray(part.detach().cpu() if isinstance(part, Tensor) else part, float).tobytes())

    apply_to_collection(batch, (Tensor, np.ndarray, int, float), note, allow_frozen=True)
    return zlib.crc32(b"".join(parts))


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
