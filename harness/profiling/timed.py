"""The step as `fit` runs it: timed undisturbed, then traced, and divided into data, host and device time."""

import gc
import statistics
import time
from contextlib import nullcontext
from itertools import repeat
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.profiler import record_function

from harness.callbacks import StepTimer, step_timer
from harness.internals.trainer import call_before_fetch
from harness.profiling.steps import Script, Scripted, synchronized_clock
from harness.profiling.trace import DATA, STEP, Trace, busy_time, recording, step_span
from harness.profiling.waits import Waits

_LEAST_STEPS, _LEAST_SECONDS, _MOST_SECONDS = 32, 2, 30
_TRACED_STEPS, _TRACED_SECONDS = 16, 4
# Workers fill their queues during a slow first step, which would flatter the next few.
_QUEUED_BATCHES, _SETTLING_SECONDS = 32, 1
_STALL_RATIO = 4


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
        super().__init__()
        self.steps, self.stopwatch, self.waits = steps, Stopwatch(), Waits()
        self.observers = [self.stopwatch, self]

    def script(self, trainer: Trainer, module: LightningModule) -> Script:
        device, cycle = trainer.strategy.root_device, trainer.accumulate_grad_batches
        self.undo.callback(call_before_fetch(trainer, self._mark_fetch))
        yield from repeat(None, (10 if device.type == "cuda" else 3) * cycle)
        while self.stopwatch.warming_up:
            yield None
        gc.collect()  # a full collection is rare in a real run, and would dominate a short timing
        began = synchronized_clock(device)
        for _ in range(_QUEUED_BATCHES):
            if time.perf_counter() - began < _SETTLING_SECONDS:
                yield None
        self.stopwatch.lap()
        began, count = synchronized_clock(device), 0
        while not self._enough(count, 8 * cycle, time.perf_counter() - began):
            yield None
            count += 1
        self.clock_ms = 1000 * (synchronized_clock(device) - began) / count
        self.timings = self.stopwatch.lap()
        self.traced_steps = cycle * max(2, min(_TRACED_STEPS, int(1000 * _TRACED_SECONDS / self.clock_ms)) // cycle)
        with recording(device) as self.profiler:
            with self.waits.on_gpu() if device.type == "cuda" else nullcontext():
                yield from repeat(step_span, self.traced_steps)
            synchronized_clock(device)

    def _enough(self, count: int, multiple: int, seconds: float) -> bool:
        if self.steps:
            return count >= self.steps
        long_enough = seconds >= _MOST_SECONDS or (count >= _LEAST_STEPS and seconds >= _LEAST_SECONDS)
        return long_enough and count % multiple == 0

    def _mark_fetch(self) -> None:
        if self._around is step_span:
            self.switch_to(record_function(DATA))


def split_time(timings: list[step_timer.Timing], trace: Trace, traced_steps: int, on_gpu: bool) -> dict[str, Any]:
    """Each moment goes to what holds the step up. Host work that overlaps the GPU's costs nothing, and is left out."""
    step_ms, data_ms, loop_ms = (
        statistics.fmean(getattr(each, name) for each in timings) for name in ("step_ms", "wait_ms", "loop_ms")
    )
    busy_ms = busy_time(trace.work(on_gpu), on_gpu) / 1000 / traced_steps
    if not on_gpu:  # the profiler slows the operators and the Python between them, so only their ratio carries over
        busy_ms *= step_ms / (sum(span.length for span in trace.spans(STEP)) / 1000 / traced_steps)
    device_ms = min(busy_ms, step_ms + loop_ms)
    return {
        "timed_steps": len(timings),
        "wall_ms": step_ms + data_ms + loop_ms,
        "data_ms": data_ms,
        "host_ms": step_ms + loop_ms - device_ms,
        "device_ms": device_ms,
        "between_steps_ms": loop_ms,
        "stalls": _stalls(timings),
    }


def _stalls(timings: list[step_timer.Timing]) -> dict[str, float] | None:
    """A few batches that take most of the wait, rather than a loader that is slow throughout."""
    waits = [each.wait_ms for each in timings]
    least = max(_STALL_RATIO * statistics.median(waits), 0.25 * max(waits))
    long = [wait for wait in waits if wait > least]
    if not long or sum(long) < 0.5 * sum(waits):
        return None
    return {"one_in": len(waits) / len(long), "ms": statistics.fmean(long)}
