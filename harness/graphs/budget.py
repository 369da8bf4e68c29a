"""Keeping the graphs to the memory that eager work can spare, since a step that runs out cannot be taken again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from harness.graphs.recorder import Recorder

# The allocator's largest segment for small tensors.
_SEGMENT = 24 * 2**20
# Work of unknown size gets the graphs' memory unless this many times as much is free anyway.
_AMPLE = 4
# Dropping the graphs again within this many steps doubles the wait before they are captured anew.
_SOON = 20


class Budget:
    """Graphs keep their memory between replays, where eager work would reuse it. So they go before such work comes.

    Attributes:
        holders: Each drops some graphs.
        for_update: What an optimizer needs while it steps.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.holders, self.for_update = recorder, list[Callable[[], None]](), 0
        self.may_capture = True
        self._eager_step = self._eager_peak = self._pools = self._cached_from = 0  # bytes
        self._steps = self._wait = self._resume_at = 0
        self._activations: dict[object, int] = {}
        self._ran_eagerly = True

    @contextmanager
    def capturing(self, slot: object, whole_step: bool = False) -> Iterator[Callable[[], None]]:
        """Raises OutOfMemoryError if the rest of a step would not fit beside the captures made meanwhile.

        It gives a function to call where the graphs hold activations that the rest of the step does not need again.
        """
        recorder = self.recorder
        self.free_cache()
        allocated, reserved = recorder.allocated(), recorder.reserved()

        def note_activations() -> None:
            self._activations[slot] = max(self._activations.get(slot, 0), recorder.allocated() - allocated)

        yield note_activations
        self._pools += recorder.reserved() - reserved
        kept = sum(self._activations.values())
        # Someone may have reset the peak since the last eager step.
        rest = (self._eager_peak if self._eager_peak >= kept else self._eager_step) - kept
        if self._spare() < max(0 if whole_step else rest, self.for_update, min(_SEGMENT, self._eager_step)):
            raise torch.OutOfMemoryError("The graphs would leave no room for the rest of a step.")

    def free_cache(self, again: bool = False) -> None:
        """The blocks of eager steps would only sit beside the graphs' pools."""
        if self._ran_eagerly or again:
            recorder, self._ran_eagerly = self.recorder, False
            reserved, peak = recorder.reserved(), recorder.peak() - recorder.allocated()
            recorder.free_cache()
            self._eager_step = max(self._eager_step, reserved - recorder.reserved())
            self._eager_peak = self._eager_peak or min(peak, self._eager_step)
            self._cached_from = recorder.reserved() - self._pools

    def _spare(self) -> int:
        """With what eager work has cached since the cache was last freed."""
        return self.recorder.spare() + max(0, self.recorder.reserved() - self._pools - self._cached_from)

    def before_eager_call(self) -> None:
        """Of a network whose memory the graphs may hold."""
        self._ran_eagerly = True
        if self._pools:
            self._drop_unless(1.25 * self._eager_step)

    def before_other_work(self) -> None:
        """Such as validation, or the hooks that end an epoch."""
        self._ran_eagerly = True
        if self._pools:
            self._drop_unless(_AMPLE * self._pools, again=False)

    def _drop_unless(self, wanted: float, again: bool = True) -> None:
        if self._spare() < wanted:
            self._wait = 2 * self._wait + 1 if again and self._steps < self._resume_at + _SOON else 0
            self._resume_at, self.may_capture = self._steps + self._wait, False
            self.drop()

    def drop(self) -> None:
        for release in self.holders:
            release()
        self._activations.clear()
        self._pools = 0
        self.recorder.free_cache()

    def begin_step(self) -> None:
        self._steps += 1
        self.may_capture = self._steps > self._resume_at
