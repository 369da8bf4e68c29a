"""Keeping the graphs to the memory that eager work can spare, since a step that runs out cannot be taken again."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from harness.graphs.needs import Needs
from harness.graphs.recorder import Recorder

# The allocator takes this much at a time for tensors of up to 1 MiB, and for larger ones.
_SMALL, _LARGE = 2 * 2**20, 20 * 2**20
_FRAGMENTATION = 1.1
# Work of unknown size gets the graphs' memory unless this many times as much is free anyway.
_AMPLE = 4
# Dropping the graphs again within this many steps doubles the wait before they are captured anew.
_SOON = 20
# Eager steps before the first capture. In the last, each usual call has a trace.
_LEARNING = 2


class Budget:
    """Graphs keep their memory between replays, where eager work would reuse it. So they go before such work comes.

    Attributes:
        holders: Each drops some graphs.
        for_update: What optimizers have yet to allocate, for their state or while they step.
        is_learning: Whether this step must be eager, to show what a step needs.
        is_short: Whether graphs have had to make way for eager calls.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.needs = recorder, Needs(recorder)
        self.holders, self.for_update = list[Callable[[], None]](), 0
        self.may_capture = self._ran_eagerly = True
        self.is_learning = self.is_short = False
        self._steps = self._wait = self._pools = self._freed_at = 0
        self._resume_at = self._learn_until = _LEARNING
        with torch.inference_mode(False), torch.enable_grad():
            self._leaf = torch.zeros((), device="cpu", requires_grad=True)
            self._oldest = -self._leaf

    def begin_step(self) -> None:
        self._steps += 1
        self.may_capture, self.is_learning = self._steps > self._resume_at, self._steps <= self._learn_until
        if self._steps == self._learn_until:
            self.needs.watch_blas()

    def end_step(self) -> None:
        self.is_learning = False
        if self._ran_eagerly and (self._steps <= _SOON or self.needs.warmed_up or not self.may_capture):
            self.needs.learn_from_step(self._pools, is_usual=self._steps > 1)
        else:
            self.needs.skip_step()

    @contextmanager
    def capturing(self, slot: object, whole_step: bool = False) -> Iterator[Callable[[], None]]:
        """Raises OutOfMemoryError if the rest of a step would not fit beside the captures made meanwhile.

        It gives a function to call where the graphs hold their activations.
        """
        recorder, needs = self.recorder, self.needs
        self.free_cache()
        with recorder.sharing_scratch(eager_too=needs.blas_outside and not whole_step):
            allocated, reserved = recorder.allocated(), recorder.reserved()
            yield lambda: needs.note_activations(slot, max(1, recorder.allocated() - allocated))
            self._pools += recorder.reserved() - reserved
        if not self._has_spare(max(0 if whole_step else needs.beside_graphs, self.for_update)):
            raise torch.OutOfMemoryError("The graphs would leave no room for the rest of a step.")

    def try_again(self) -> bool:
        """Once, since calls that had no trace yet may have been what left no room. False if it has tried."""
        if self._learn_until > _LEARNING or not self._steps:
            return False
        self.is_short, self._learn_until = True, self._steps + _LEARNING
        gc.collect()  # a checkpoint's frames refer to each other
        self.drop()
        return True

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
            self.recorder.free_scratch()  # it may lie in a large block, and would keep all of that
            self.recorder.free_cache()
        self._ran_eagerly = False

    def before_eager_call(self) -> None:
        """Of a network whose memory the graphs may hold."""
        self._ran_eagerly = True
        if self._pools and not self._has_spare(self.needs.whole_step or self._pools):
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
        self.needs.forget_activations()
        self._pools, self._resume_at, self.may_capture = 0, max(self._steps + for_steps, self._learn_until), False
        # A backward pass that failed leaves nodes in autograd's queue, with their activations, until an older one runs.
        torch.autograd.grad(self._oldest, self._leaf, retain_graph=True)
        self.recorder.forget_scratch()
        self.recorder.free_cache()
