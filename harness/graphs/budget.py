"""Keeping the graphs to the memory that eager work can spare, since a step that runs out cannot be taken again."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from harness.graphs.recorder import Recorder

# The allocator takes this much at a time for tensors of up to 1 MiB, and for larger ones.
_SMALL, _LARGE = 2 * 2**20, 20 * 2**20
_FRAGMENTATION, _MOST_GROWTH = 1.1, 4
# Work of unknown size gets the graphs' memory unless this many times as much is free anyway.
_AMPLE = 4
# Dropping the graphs again within this many steps doubles the wait before they are captured anew.
_SOON = 20
# The second step is the first to run beside gradients and the optimizers' state.
_LEARNING = 2


class Budget:
    """Graphs keep their memory between replays, where eager work would reuse it. So they go before such work comes.

    Attributes:
        holders: Each drops some graphs.
        for_update: What optimizers have yet to allocate, for their state or while they step.
        is_learning: Whether this step must be eager, to show what a step needs.
        is_short: Whether graphs have had to make way for an eager call.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.holders, self.for_update = recorder, list[Callable[[], None]](), 0
        self.may_capture, self.is_short, self._ran_eagerly, self._warmed_up = True, False, True, False
        self._steps = self._wait = self._pools = self._freed_at = 0
        self._resume_at, self.is_learning = _LEARNING, False
        self._eager_step = 0  # its peak, over what lasts
        self._outside = math.inf  # all that a step allocates outside the traced calls
        self._counted_from = recorder.ever_allocated()
        self._activations: dict[object, list[int]] = {}  # each slot's first and largest
        with torch.inference_mode(False), torch.enable_grad():
            self._leaf = torch.zeros((), device="cpu", requires_grad=True)
            self._oldest = -self._leaf

    def begin_step(self) -> None:
        self._steps += 1
        self.may_capture, self.is_learning = self._steps > self._resume_at, self._steps <= _LEARNING

    def end_step(self) -> None:
        """Learns from it if it was eager."""
        self.is_learning = False
        if not self._ran_eagerly or (self._steps > _SOON and not self._warmed_up and self.may_capture):
            self._counted_from = -1
            return
        recorder, total = self.recorder, self.recorder.ever_allocated()
        if self._steps > 1:
            peak = min(recorder.peak(), recorder.reserved() - self._pools)
            self._eager_step = max(self._eager_step, peak - recorder.allocated())
            if self._warmed_up and self._counted_from >= 0:
                self._outside = total - self._counted_from
        self._counted_from, self._warmed_up = total, False

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Around eager work that a graph will take over."""
        before, self._warmed_up = self.recorder.ever_allocated(), True
        try:
            yield
        finally:
            self._counted_from += (self.recorder.ever_allocated() - before) * (self._counted_from >= 0)

    @contextmanager
    def capturing(self, slot: object, whole_step: bool = False) -> Iterator[Callable[[], None]]:
        """Raises OutOfMemoryError if the rest of a step would not fit beside the captures made meanwhile.

        It gives a function to call where the graphs hold activations that the rest of the step does not need again.
        """
        recorder = self.recorder
        self.free_cache()

        def note_activations() -> None:
            size = max(1, recorder.allocated() - allocated)
            first, largest = self._activations.get(slot, (size, size))
            self._activations[slot] = [first, max(largest, size)]

        with recorder.sharing_scratch():
            allocated, reserved = recorder.allocated(), recorder.reserved()
            yield note_activations
            self._pools += recorder.reserved() - reserved
        if not self._has_spare(max(0 if whole_step else self._rest_of_step(), self.for_update)):
            raise torch.OutOfMemoryError("The graphs would leave no room for the rest of a step.")

    def _rest_of_step(self) -> float:
        first, largest = map(sum, zip(*self._activations.values(), strict=True))
        growth = min(largest / first, _MOST_GROWTH)  # a loss grows with the batch too
        return growth * max(0, min(self._outside, self._eager_step - first))

    def _has_spare(self, size: float) -> bool:
        wanted = _FRAGMENTATION * size + (_LARGE if size > _SMALL else _SMALL if size > _SMALL / 2 else 0)
        if self.recorder.spare() < wanted:
            self.recorder.free_cache()
            return self.recorder.spare() >= wanted
        return True

    def free_cache(self) -> None:
        """The blocks of eager steps would only sit beside the graphs' pools."""
        if self._ran_eagerly and (not self._pools or self._steps > self._freed_at + _SOON or self._steps < _SOON):
            self._freed_at = self._steps  # where eager steps keep coming, they would only allocate anew
            self.recorder.free_cache()
        self._ran_eagerly = False

    def before_eager_call(self) -> None:
        """Of a network whose memory the graphs may hold."""
        self._ran_eagerly = True
        if self._pools and not self._has_spare(self._eager_step or self._pools):
            self._wait = 2 * self._wait + 1 if self.is_short and self._steps < self._resume_at + _SOON else 0
            self.is_short = True
            self.drop(self._wait)

    def before_other_work(self) -> None:
        """Such as validation, or the hooks that end an epoch."""
        self._ran_eagerly = True
        if self._pools and not self._has_spare(_AMPLE * self._pools):
            self.drop()

    def drop(self, for_steps: int = 0) -> None:
        for release in self.holders:
            release()
        self._activations.clear()
        self._pools, self._resume_at, self.may_capture = 0, self._steps + for_steps, False
        # A backward pass that failed leaves nodes in autograd's queue, with their activations, until an older one runs.
        torch.autograd.grad(self._oldest, self._leaf, retain_graph=True)
        self.recorder.forget_scratch()
        self.recorder.free_cache()
