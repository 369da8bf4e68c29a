"""Standing in for a call of a network: deciding when it is worth tracing, and when to leave it to its parts."""

import math
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from harness.graphs import obstacles
from harness.graphs.captured import Memory
from harness.graphs.obstacles import NotReplayable, explain
from harness.graphs.passes.reading import check_replayable
from harness.graphs.segment import Segment
from harness.graphs.settings import Settings
from harness.graphs.shapes import Sightings, tensors_in
from harness.internals.autograd import is_watched
from harness.internals.dynamo import MISS, Traces, with_changing_sizes

_MAX_TRACES = 32
_MAX_KINDS = 256
# Traces that never ran again, after which the Python state counts as changing on every call.
_MAX_WASTED = 2
_LEAST_SHARE = 0.1
_FEW_SHAPES = 16
# Among several shapes, one that is this common gets a trace of its own.
_MAIN_SHARE = 0.3
# Calls after which shapes that have not recurred are left to the parts, and after which they are no longer looked at.
_PATIENCE, _LAST_LOOK = 8, 400


@dataclass
class Gate:
    """Shared by a module's calls. Only the outermost of them is traced, in one thread, and only while it is open."""

    calls: list["TracedCall"] = field(default_factory=list)
    thread: int | None = None
    training: bool = True
    # Calls that were replayed or may yet be.
    hopeful: int = 0
    # A part with nearly as many shapes as the network around it is left for that to trace.
    most_shapes: float = math.inf


@dataclass
class _Kind:
    """Calls in one stage that one trace should serve: those with the same shapes, or all whose shapes vary."""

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
        self._size = len(list(owner.modules()))
        # Each graph takes the host's memory, about 35 KB a layer.
        self._memory = Memory(most_graphs=min(1000, max(32, 50_000 // self._size)))
        self._kinds: dict[tuple, _Kind] = {}
        self._sightings: dict[tuple, Sightings] = defaultdict(Sightings)
        self._calls: Counter[bool] = Counter()
        self._watched = 0
        self._refused = self._ran = False

    def __reduce__(self) -> tuple:
        return getattr, (self.owner, self.attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gate = self.gate
        if torch.compiler.is_compiling() or self._refused or gate.thread != threading.get_ident():
            return self.function(*args, **kwargs)
        if is_watched():
            self._watched += 1
            return self.function(*args, **kwargs)
        thread, gate.thread, most_shapes = gate.thread, None, gate.most_shapes
        try:
            self._calls[gate.training] += 1
            result = self._traces.run(*args, **kwargs) if self._traces else MISS
            if result is MISS:
                result, to_parts = self._missed(args, kwargs)
                if result is MISS and self._memory.slots and self.settings.budget:
                    self.settings.budget.before_eager_call()
                if result is MISS and to_parts:
                    gate.thread = thread
                    return self.function(*args, **kwargs)
            gate.hopeful += 1
            return self.function(*args, **kwargs) if result is MISS else result
        finally:
            gate.thread, gate.most_shapes = thread, most_shapes

    def _missed(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """The result of a new trace or MISS, and whether the parts should get their turn."""
        tensors, training, settings = tensors_in((args, kwargs)), self.gate.training, self.settings
        shapes = tuple(tuple(each.shape) for each in tensors)
        sightings = self._sightings[ranks := (training, *map(len, shapes))]
        sightings.add(shapes)
        kind = self._kind((training, shapes))
        if sightings.vary and settings.budget:
            varied = self._kind((training, ranks))
            # A capture costs about two eager calls, and the trace has to be earned back too.
            affordable = min(self._memory.most_graphs, max(_FEW_SHAPES, settings.batches_left() / 5))
            recur = sightings.recur(min(affordable, self.gate.most_shapes))
            if recur and self._worth_tracing(varied, _LEAST_SHARE, at_once=True):
                with with_changing_sizes(tensors, sightings.varying_dimensions()):
                    return self._trace(varied, args, kwargs), varied.hopeless
            least_share = _LEAST_SHARE if varied.hopeless else _MAIN_SHARE
            if not varied.hopeless:
                self.gate.most_shapes = min(self.gate.most_shapes, sightings.likely_number / 4)
        else:
            least_share = _LEAST_SHARE
        if self._worth_tracing(kind, least_share):
            return self._trace(kind, args, kwargs), kind.hopeless
        scattered = self._is_scattered(training)
        if scattered and training and not self.segments and self._calls[training] > _LAST_LOOK:
            self._hold_back(kind, self.unexplained() or NotReplayable(obstacles.SCATTERED))
        return MISS, kind.hopeless or scattered

    def _is_scattered(self, training: bool) -> bool:
        """Whether no trace serves this stage, after calls with many shapes."""
        seen = [each for key, each in self._sightings.items() if key[0] == training]
        distinct = sum(len(each.counts) for each in seen)
        return distinct >= _PATIENCE and training not in self.segments.values()

    def _kind(self, key: tuple) -> _Kind:
        if key not in self._kinds and len(self._kinds) >= _MAX_KINDS:
            self._kinds = {key: kind for key, kind in self._kinds.items() if kind.misses > 2 or kind.segments}
        kind = self._kinds.setdefault(key, _Kind(self._calls[self.gate.training]))
        kind.misses += 1
        return kind

    def _worth_tracing(self, kind: _Kind, least_share: float, at_once: bool = False) -> bool:
        """A trace costs about as much as a hundred eager calls, so only the usual kind of call gets one at once."""
        training, budget = self.gate.training, self.settings.budget
        if kind.hopeless or kind.misses < 2 or (budget and budget.recorder.is_capturing()):
            return False
        alone = sum(key[0] == training for key in self._kinds) == 1
        if training and budget and budget.is_short:  # each eager call costs all the graphs
            cautious, least_share = 0, 0
        elif self.settings.eager or (training and (alone or (at_once and not kind.segments))):
            cautious = 0
        else:
            cautious = self._size // 8 if alone else min(12 if training else 100, self._size // 2)
        wasted, calls = sum(each.runs < 2 for each in kind.segments), self._calls[training] - kind.first_call + 1
        if kind.misses < (2 + cautious) * (4 if wasted == 1 else 1) or kind.misses < least_share * calls:
            return False
        if wasted >= _MAX_WASTED or len(self.segments) >= _MAX_TRACES:
            source = self._traces.changing_line() if self._traces else None
            self._hold_back(kind, NotReplayable(obstacles.CHANGES, source))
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
            check_replayable(module, inputs, settings.device)
        segment = Segment(module, inputs, settings, self._memory, self._give_up)
        self._building.segments.append(segment)
        self.segments[segment] = self.gate.training
        inside = set(self.owner.modules()) - {self.owner}
        for part in self.gate.calls if self.gate.training else ():
            if part.owner in inside:  # this trace takes over from theirs
                part.release()
        weak: Any = weakref.proxy(self)
        weak_segment = weakref.proxy(segment)

        def run(*values: Tensor | int) -> Any:
            weak._ran = True
            return weak_segment(*values)

        return run

    def _hold_back(self, kind: _Kind, obstacle: NotReplayable) -> None:
        kind.hopeless, self.obstacle = True, self.obstacle or obstacle
        # Other shapes would fail alike, each at the cost of a trace.
        self._refused = self.gate.training and not any(segment.runs > 1 for segment in self.segments)
        self.settings.on_trouble(self.name, self._located(obstacle))

    def _give_up(self, error: BaseException) -> None:
        if not isinstance(error, torch.OutOfMemoryError):
            error = self._located(explain(error))
            self.obstacle, self._refused = self.obstacle or error, True
        self.release()
        self.settings.on_trouble(self.name, error)

    def unexplained(self) -> NotReplayable | None:
        """Why training has called it often without a replay, if nothing else says so."""
        if self.obstacle or self._calls[True] + self._watched < 2 * _PATIENCE:
            return None
        untraced = obstacles.WATCHED if self._watched > self._calls[True] else obstacles.SCATTERED
        reason = self._memory.exceeded if self.segments else untraced
        return self._located(NotReplayable(reason)) if reason else None

    def _located(self, obstacle: NotReplayable) -> NotReplayable:
        """Where no line is to blame, it is that of the method itself."""
        method = getattr(type(self.owner), self.attribute, None) or self.owner.forward
        return NotReplayable(obstacle.reason, obstacle.source or obstacles.line_of(method))

    def release(self) -> None:
        """Frees the graphs' memory."""
        self._memory.release()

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
