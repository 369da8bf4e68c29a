"""What is in the device's memory at the peak of a step, by following every tensor's life."""

import itertools
import math
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.internals.pytorch import TorchDispatchMode
from harness.optim.one_pass import parameters_of

ACTIVATIONS, BACKWARD, UPDATE = "Activations", "Backward's temporaries", "The update's temporaries"
GRADIENTS, WEIGHTS, STATE, BATCH = "Gradients", "Weights and buffers", "Optimizer state", "The batch"
OTHER = "Other tensors that the step reads"
_MIB, _POINTS = 2**20, 200


@dataclass
class _Allocation:
    size: int
    kind: str
    layer: str | None
    born: float
    died: float = math.inf


class MemoryTracker(TorchDispatchMode):
    """Its user keeps `phase` and `layer` up to date."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.phase = device, ACTIVATIONS
        self.layer: str | None = None
        self._clock = itertools.count()
        self._lives: list[_Allocation] = []
        self._alive: weakref.WeakKeyDictionary[Any, _Allocation] = weakref.WeakKeyDictionary()

    def for_step(self, batch: Any) -> "MemoryTracker":
        self.phase = ACTIVATIONS
        self.name(batch, BATCH)
        return self

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._enter([args, kwargs], OTHER, None, -1)
        result = function(*args, **(kwargs or {}))
        self._enter(result, ACTIVATIONS if self.layer else self.phase, self.layer, next(self._clock))
        return result

    def _enter(self, tensors: Any, kind: str, layer: str | None, born: float) -> list[_Allocation]:
        """Returns the tensors' lives, which begin now for those that are new."""
        if isinstance(tensors, list | tuple | dict):
            parts = tensors.values() if isinstance(tensors, dict) else tensors
            return [life for part in parts for life in self._enter(part, kind, layer, born)]
        if (
            type(tensors) not in (Tensor, nn.Parameter)
            or tensors.device != self.device
            or tensors.layout != torch.strided
        ):
            return []
        storage = tensors.untyped_storage()
        if storage not in self._alive:
            self._alive[storage] = life = _Allocation(0, kind, layer, born)
            self._lives.append(life)
            weakref.finalize(storage, lambda clock=self._clock: setattr(life, "died", next(clock))).atexit = False  # type: ignore[misc]
        self._alive[storage].size = storage.nbytes()
        return [self._alive[storage]]

    def name(self, tensors: Any, kind: str, layer: str | None = None) -> None:
        for life in self._enter(tensors, kind, layer, next(self._clock) if kind == BATCH else -1):
            life.kind, life.layer = kind, layer

    def name_lasting(self, layers: dict[str, nn.Module], module: nn.Module, optimizers: list[Any]) -> None:
        """Call after backward: what it made and left alive are gradients."""
        for life in list(self._alive.values()):
            life.kind = GRADIENTS if life.kind == BACKWARD else life.kind
        owners: dict[Tensor, str] = {each: name for name, layer in layers.items() for each in layer.parameters(False)}
        self.name(list(module.buffers()), WEIGHTS)
        for parameter in itertools.chain(module.parameters(), *map(parameters_of, optimizers)):
            self.name([optimizer.state.get(parameter) for optimizer in optimizers], STATE, owners.get(parameter))
            self.name(parameter, WEIGHTS, owners.get(parameter))
            self.name(parameter.grad if parameter.is_leaf else None, GRADIENTS, owners.get(parameter))

    def over_time(self) -> dict[str, list[float]]:
        """The MiB of each kind through the second half of the watch, at the fullest moment of each stretch of it."""
        ticks = next(self._clock)
        changes: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(ticks + 1))
        for life in self._lives:
            changes[life.kind][max(0, int(life.born))] += life.size
            changes[life.kind][int(min(ticks, life.died))] -= life.size
        held = {kind: each.cumsum() for kind, each in changes.items()}
        total, stretches = np.sum(list(held.values()), axis=0), np.array_split(np.arange(ticks // 2, ticks), _POINTS)
        moments = [each[total[each].argmax()] for each in stretches if len(each)]
        return {kind: (each[moments] / _MIB).tolist() for kind, each in held.items()}

    def at_peak(self) -> list[dict[str, Any]]:
        """By kind, with the layers that hold most of each."""
        changes = sorted(change for life in self._lives for change in ((life.born, life.size), (life.died, -life.size)))
        totals = list(itertools.accumulate(size for _, size in changes))
        moment = changes[totals.index(max(totals))][0] if totals else 0
        held: dict[str, Counter] = defaultdict(Counter)
        for life in self._lives:
            if life.born <= moment < life.died and life.size:
                held[life.kind][life.layer] += life.size
        return [
            {
                "name": kind,
                "mib": sizes.total() / _MIB,
                "layers": [{"name": name, "mib": size / _MIB} for name, size in sizes.most_common() if name][:3],
            }
            for kind, sizes in sorted(held.items(), key=lambda item: -item[1].total())
        ]
