"""Standing in for a call of a network: deciding when it is worth tracing, and when to leave it to its parts."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from harness.graphs.captured import Slot
from harness.graphs.delivery import Homes
from harness.graphs.obstacles import NotReplayable, explain
from harness.graphs.reading import check_replayable, leaves
from harness.graphs.segment import Segment
from harness.graphs.settings import Settings
from harness.internals.autograd import is_watched
from harness.internals.dynamo import MISS, Traces

_MAX_TRACES = 32
_MAX_KINDS = 256
# Traces that never ran again, after which the Python state counts as changing on every call.
_MAX_WASTED = 2
_LEAST_SHARE = 0.1


@dataclass
class Gate:
    """Shared by a module's calls. Only the outermost of them is traced, in one thread, and only while it is open."""

    thread: int | None = None
    training: bool = True
    # Calls that were replayed or may yet be.
    hopeful: int = 0


@dataclass
class _Kind:
    """Calls with the same shapes, in the same stage."""

    first_call: int
    misses: int = 0
    hopeless: bool = False
    segments: list[Segment] = field(default_factory=list)


class TracedCall:
    """Runs a trace whose guards pass, or else the function itself. Copies and pickles of the owner do without it.

    Args:
        name: For reports.
        owner: The module whose `attribute` it is put in.
    """

    def __init__(
        self, name: str, owner: nn.Module, attribute: str, function: Callable, settings: Settings, gate: Gate
    ) -> None:
        self.name, self.owner, self.attribute, self.function = name, owner, attribute, function
        self.settings, self.gate = settings, gate
        self.obstacle: NotReplayable | None = None
        self.segments: dict[Segment, bool] = {}  # each with whether it is for training
        self._traces: Traces | None = None
        self._slots: list[Slot] = []
        self._homes = Homes()
        self._kinds: dict[tuple, _Kind] = {}
        self._calls: Counter[bool] = Counter()
        self._refused = self._ran = False

    def __reduce__(self) -> tuple:
        return getattr, (self.owner, self.attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gate = self.gate
        if torch.compiler.is_compiling() or self._refused or gate.thread != threading.get_ident() or is_watched():
            return self.function(*args, **kwargs)
        thread, gate.thread = gate.thread, None
        try:
            self._calls[gate.training] += 1
            result = self._traces.run(*args, **kwargs) if self._traces else MISS
            if result is MISS:
                kind = self._kind(args, kwargs)
                result = self._trace(kind, args, kwargs) if self._worth_tracing(kind) else MISS
                if result is MISS and self._slots and self.settings.budget:
                    self.settings.budget.before_eager_call()
                if result is MISS and kind.hopeless:
                    gate.thread = thread  # its parts get their turn
                    return self.function(*args, **kwargs)
            gate.hopeful += 1
            return self.function(*args, **kwargs) if result is MISS else result
        finally:
            gate.thread = thread

    def _kind(self, args: tuple, kwargs: dict[str, Any]) -> _Kind:
        shapes = tuple(leaf.shape for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor) and not leaf.is_nested)
        key = (self.gate.training, shapes)
        if key not in self._kinds and len(self._kinds) >= _MAX_KINDS:
            self._kinds = {key: kind for key, kind in self._kinds.items() if kind.misses > 1 or kind.segments}
        kind = self._kinds.setdefault(key, _Kind(self._calls[self.gate.training]))
        kind.misses += 1
        return kind

    def _worth_tracing(self, kind: _Kind) -> bool:
        """A trace costs about as much as a hundred eager calls, so only the usual kind of call gets one at once."""
        training, budget = self.gate.training, self.settings.budget
        wasted = sum(segment.runs < 2 for segment in kind.segments)
        if kind.hopeless or (budget and budget.recorder.is_capturing()):
            return False
        size, alone = len(list(self.owner.modules())), sum(key[0] == training for key in self._kinds) == 1
        cautious = 0 if self.settings.eager or (alone and training) else size // 8 if alone else min(100, size // 2)
        calls = self._calls[training] - kind.first_call + 1
        if kind.misses < (2 + cautious) * (4 if wasted == 1 else 1) or kind.misses < _LEAST_SHARE * calls:
            return False
        if wasted >= _MAX_WASTED or len(self.segments) >= _MAX_TRACES:
            source = self._traces.changing_line() if self._traces else None
            self._hold_back(kind, NotReplayable("Python values that it reads keep changing", source))
        return not kind.hopeless

    def _trace(self, kind: _Kind, args: tuple, kwargs: dict[str, Any]) -> Any:
        weak = weakref.proxy(self)  # Dynamo never lets go of a backend or of what it returns
        self._traces = self._traces or Traces(self.function, lambda module, inputs: weak._build(module, inputs))
        self._building, self._ran = kind, False
        kind.misses, kind.first_call = 0, self._calls[self.gate.training] + 1
        try:
            return self._traces.trace(args, kwargs, self.settings.compile())
        except Exception as error:
            if self._ran:  # then it is the network's own, and part of the call has happened
                raise
            self._hold_back(kind, explain(getattr(error, "inner_exception", error)))
            return MISS

    def _build(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        settings = self.settings
        if settings.budget:
            check_replayable(module.graph, inputs, settings.device)
        segment = Segment(module, inputs, settings, self._slots, self._homes, self._give_up, self.release)
        self._building.segments.append(segment)
        self.segments[segment] = self.gate.training
        weak: Any = weakref.proxy(self)
        weak_segment = weakref.proxy(segment)

        def run(*tensors: Tensor) -> Any:
            weak._ran = True
            return weak_segment(*tensors)

        return run

    def _hold_back(self, kind: _Kind, obstacle: NotReplayable) -> None:
        kind.hopeless, self.obstacle = True, self.obstacle or obstacle
        # Other shapes would fail alike, each at the cost of a trace.
        self._refused = self.gate.training and not any(segment.runs > 1 for segment in self.segments)
        self.settings.on_trouble(self.name, obstacle)

    def _give_up(self, error: BaseException) -> None:
        if not isinstance(error, torch.OutOfMemoryError):
            error = explain(error)
            self.obstacle, self._refused = self.obstacle or error, True
        self.release()
        self.settings.on_trouble(self.name, error)

    def release(self) -> None:
        """Frees the graphs' memory."""
        self._slots.clear()
        self._homes.abandon()
        for segment in self.segments:
            segment.drop_graphs()

    def step_aside(self) -> None:
        """From now on the network runs as it would without the harness."""
        self._refused = True

    def close(self) -> None:
        self.release()
        for segment in self.segments:
            segment.disown()
        if self._traces:
            self._traces.forget()
        self._refused = True
