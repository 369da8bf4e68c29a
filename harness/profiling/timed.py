"""The step as `fit` runs it: timed undisturbed, and then traced."""

import gc
import time
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from harness.callbacks import StepTimer, step_timer
from harness.internals.fetching import call_before_fetch
from harness.profiling.clock import synchronized_clock
from harness.profiling.phases import Script, Scripted, batches
from harness.profiling.recording import Recording
from harness.profiling.trace import DATA, STEP
from harness.profiling.waits import Waits

_LEAST_STEPS, _LEAST_SECONDS, _MOST_SECONDS = 32, 2, 30
_TRACED_STEPS, _TRACED_SECONDS = 16, 4
# Workers fill their queues during a slow first step, which would flatter the next few.
_QUEUED_BATCHES, _SETTLING_SECONDS = 32, 1


class Stopwatch(StepTimer):
    """Keeps the timings of one stretch of batches. An epoch's end counts too."""

    def __init__(self) -> None:
        super().__init__(warmup_steps=3)
        self.kept: list[step_timer.Timing] = []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        previous_end = self._previous_end
        super().on_train_epoch_start(trainer, pl_module)
        self._previous_end = previous_end or self._previous_end

    def _record(self, timing: step_timer.Timing) -> None:
        super()._record(timing)
        self.kept.append(timing)

    @property
    def warming_up(self) -> bool:
        return bool(self._unsettled)

    def lap(self) -> list[step_timer.Timing]:
        """The timings since the last lap. It waits for the device."""
        self._drain()
        kept, self.kept = self.kept, []
        return kept


class TimedSteps(Scripted):
    def __init__(self, steps: int | None) -> None:
        self.steps, self.stopwatch, self.waits = steps, Stopwatch(), Waits()
        self.observers = [self.stopwatch, self]
        self.traced_steps = 0
        self._tracing = False

    def script(self, trainer: Trainer, module: LightningModule) -> Script:
        device, cycle = trainer.strategy.root_device, trainer.accumulate_grad_batches
        with ExitStack() as stack:
            stack.callback(call_before_fetch(trainer, lambda: self._enter(DATA)))
            yield from batches((10 if device.type == "cuda" else 3) * cycle)
            while self.stopwatch.warming_up:
                yield
            gc.collect()  # a full collection is rare in a real run, and would dominate a short timing
            began = synchronized_clock(device)
            for _ in range(_QUEUED_BATCHES):
                if time.perf_counter() - began < _SETTLING_SECONDS:
                    yield
            self.stopwatch.lap()
            began, count = synchronized_clock(device), 0
            while not self._enough(count, 8 * cycle, time.perf_counter() - began):
                yield
                count += 1
            self.clock_ms = 1000 * (synchronized_clock(device) - began) / count
            self.timings = self.stopwatch.lap()
            self.recording = Recording(device)
            self.traced_steps = cycle * max(2, min(_TRACED_STEPS, int(1000 * _TRACED_SECONDS / self.clock_ms)) // cycle)
            stack.enter_context(self.recording.running())
            with self.waits.on_gpu() if device.type == "cuda" else ExitStack():
                self._tracing = True
                yield from batches(self.traced_steps)
                self._tracing = False
            synchronized_clock(device)

    def _enough(self, count: int, multiple: int, seconds: float) -> bool:
        if self.steps:
            return count >= self.steps
        long_enough = seconds >= _MOST_SECONDS or (count >= _LEAST_STEPS and seconds >= _LEAST_SECONDS)
        return long_enough and count % multiple == 0

    def _enter(self, span: str | None) -> None:
        if self._tracing:
            self.recording.spans.close()
            if span:
                self.recording.spans.open(span)

    def on_train_batch_start(self, *_: Any) -> None:
        self._enter(STEP)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._enter(None)
        super().on_train_batch_end(trainer)
