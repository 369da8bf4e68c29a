"""What eager steps show of the memory that a step needs, as a whole and outside its traced calls."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from harness.graphs.recorder import Recorder

_MOST_GROWTH = 4


class Needs:
    """
    Attributes:
        whole_step: An eager step's peak, over what lasts.
        blas_outside: Whether code outside the traced calls multiplies matrices, and so needs cuBLAS's workspace.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.whole_step, self.blas_outside = recorder, 0, True
        self.warmed_up = self._watches_blas = False
        self._outside = math.inf  # all that a step allocates outside the traced calls
        self._counted_from: int | None = None
        self._activations: dict[object, tuple[int, int]] = {}  # each slot's first and largest

    def watch_blas(self) -> None:
        """For the step that begins. Its workspace is freed around each traced call, to see who makes it anew."""
        self.recorder.free_scratch()
        self._watches_blas, self.blas_outside = True, False

    def _note_blas(self) -> None:
        self.blas_outside |= self._watches_blas and self.recorder.free_scratch()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Around eager work that a graph will take over."""
        self._note_blas()
        before, self.warmed_up = self.recorder.ever_allocated(), True
        try:
            yield
        finally:
            if self._counted_from is not None:
                self._counted_from += self.recorder.ever_allocated() - before
            if self._watches_blas:
                self.recorder.free_scratch()

    def learn_from_step(self, in_pools: int, is_usual: bool) -> None:
        """The first step is not usual, since it runs beside no gradients and no optimizer's state."""
        recorder, total = self.recorder, self.recorder.ever_allocated()
        if is_usual:
            peak = min(recorder.peak(), recorder.reserved() - in_pools)
            self.whole_step = max(self.whole_step, peak - recorder.allocated())
        if self.warmed_up and self._counted_from is not None:
            self._outside = total - self._counted_from
        self._note_blas()
        self._counted_from, self.warmed_up, self._watches_blas = total, False, False

    def skip_step(self) -> None:
        self._counted_from, self._watches_blas = None, False

    def note_activations(self, slot: object, size: int) -> None:
        """The graphs hold these, so the rest of the step does not need them again."""
        first, largest = self._activations.get(slot, (size, size))
        self._activations[slot] = first, max(largest, size)

    def forget_activations(self) -> None:
        self._activations.clear()

    @property
    def beside_graphs(self) -> float:
        first, largest = map(sum, zip(*self._activations.values(), strict=True))
        growth = min(largest / first, _MOST_GROWTH)  # a loss grows with the batch too
        return growth * max(0, min(self._outside, self.whole_step - first))
