"""Step time, measured on the device without ever waiting for it."""

import random
import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer

from harness.internals.trainer import call_before_fetch
from harness.notices import notice
from harness.scoped import Scoped

from .bottleneck import starvation
from .cadence import leading_shape, log, logging_due

KEPT = 4096
_READ_EVERY = 64
# After a fetch this long, the next reading or logging step may be minutes away.
_LONG_FETCH_S = 0.1
_SIZES_REMEMBERED = 16
# The batch that is traced, the one that is captured, and the first replay.
_SETTLING_BATCHES = 3
_WAIT_WORTH_A_NOTICE_MS = 10_000


class Timing(NamedTuple):
    """One batch. `step_ms`, `wait_ms` and `loop_ms` add up to the time from the end of the batch before it."""

    step_ms: float
    wait_ms: float
    host_ms: float
    samples: int
    loop_ms: float = 0.0


class Timings:
    def __init__(self) -> None:
        self.count = self.samples = 0
        self.step_ms = self.wait_ms = self.loop_ms = 0.0
        self.fastest_host_ms = float("inf")
        self.kept_steps: list[float] = []
        self._random = random.Random(0).random

    def add(self, timing: Timing) -> None:
        step_ms, wait_ms, host_ms, samples, loop_ms = timing
        self.count += 1
        self.samples += samples
        self.step_ms += step_ms
        self.wait_ms += wait_ms
        self.loop_ms += loop_ms
        self.fastest_host_ms = min(self.fastest_host_ms, host_ms)
        if self.count <= KEPT:
            self.kept_steps.append(step_ms)
        elif (slot := int(self._random() * self.count)) < KEPT:  # keeps a fair sample of all steps
            self.kept_steps[slot] = step_ms

    def shares(self) -> dict[str, float]:
        """Waits are given as means, since a median hides a loader that stalls now and then."""
        cycle_ms = max(self.step_ms + self.wait_ms + self.loop_ms, 1e-9)
        means = {"data_wait_ms": self.wait_ms / self.count, "loop_ms": self.loop_ms / self.count}
        speed = {"samples_per_s": 1000 * self.samples / cycle_ms} if self.samples else {}
        return means | {"data_wait_share": self.wait_ms / cycle_ms} | speed

    def summary(self) -> dict[str, float]:
        if not self.count:
            return {}
        steps = sorted(self.kept_steps)
        return {
            "timed_steps": self.count,
            "step_ms": statistics.median(steps),
            "step_p95_ms": _quantile(steps, 0.95),
            "step_iqr_ms": _quantile(steps, 0.75) - _quantile(steps, 0.25),
            "mean_step_ms": self.step_ms / self.count,
            "mean_cycle_ms": (self.step_ms + self.wait_ms + self.loop_ms) / self.count,
            "host_ms": self.fastest_host_ms,
        } | self.shares()


def _quantile(ordered: Sequence[float], share: float) -> float:
    return ordered[round(share * (len(ordered) - 1))]


class _HostEvent:
    """A CUDA event's interface, on the host's clock."""

    def record(self, stream: None) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1000 * (later.time - self.time)


class StepTimer(Scoped):
    """Times each training batch, and logs on the Trainer's logging steps and at the end. Each `fit` starts afresh.

    Validation, checkpointing and the first batches of each size are left out. Memory use is bounded.
    It says so, once, if the run is starved for data.

    Tags:
        time/step_ms: the median time from the start to the end of a batch, on the device.
        time/data_wait_ms: the mean time for which the device waited while a batch was fetched and moved to it.
        time/loop_ms: the mean of the remaining time between batches: the Trainer, callbacks and logging.
        time/data_wait_share: the wait for data, as a share of all three.
        time/samples_per_s: over all three, on this device.

    Args:
        warmup_steps: How many batches of each size to leave out.
    """

    _stream: Any
    _start: Any
    _previous_end: Any
    _pending: deque[tuple[Any, Any, Any, float, float, int]]
    _spare: list[Any]

    def __init__(self, warmup_steps: int = 5) -> None:
        super().__init__()
        self.warmup_steps = warmup_steps
        self._reset(torch.device("cpu"))

    def _reset(self, device: torch.device) -> None:
        self._device, self._device_type = device, device.type
        self._timings, self._window = Timings(), Timings()  # of the fit, and since the last logging step
        self._seen: dict[int, int] = {}
        self._unsettled, self._noticed = 0, False
        self._fetch_began: float | None = None
        vars(self).update(_without_events())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | _without_events()

    @property
    def timed_steps(self) -> int:
        return self._timings.count

    def warm_up_again(self) -> None:
        """Leaves out this batch and the next two, as when a network is compiled anew."""
        self._unsettled = _SETTLING_BATCHES

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset(trainer.strategy.root_device)
        self.undo.close()
        self.undo.callback(call_before_fetch(trainer, self._before_fetch))

    def _before_fetch(self) -> None:
        if self._fetch_began is None:
            self._fetch_began = time.perf_counter()

    def _mark(self) -> Any:
        if self._spare:
            event = self._spare.pop()
        else:
            event = torch.cuda.Event(enable_timing=True) if self._device_type == "cuda" else _HostEvent()
        if self._device_type == "mps":  # it has no event that can be read late
            torch.mps.synchronize()
        event.record(self._stream)
        return event

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stream = torch.cuda.current_stream(self._device) if self._device_type == "cuda" else None
        self._previous_end = self._mark()
        self._fetch_began = time.perf_counter()  # starting the loader's workers is a wait for data too

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._previous_end = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._previous_end = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._start = self._mark()
        self._host_start = time.perf_counter()
        self._fetch_s = 0.0 if self._fetch_began is None else self._host_start - self._fetch_began

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        host_s = time.perf_counter() - self._host_start
        end = self._mark()
        samples, seen = (leading_shape(batch) or (0,))[0], self._seen
        size = samples if samples in seen or len(seen) < _SIZES_REMEMBERED else -1
        seen[size] = count = seen.get(size, 0) + 1
        if self._unsettled:
            self._unsettled -= 1
        elif count > self.warmup_steps:
            self._pending.append((self._previous_end, self._start, end, self._fetch_s, host_s, samples))
        self._previous_end, self._fetch_began = end, None
        if logging_due(trainer):
            self._log(trainer)
        elif len(self._pending) % _READ_EVERY == 0 or self._fetch_s > _LONG_FETCH_S:
            self._collect()
            self._say_if_starved(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drain()
        self._log(trainer, finished=True)

    def _drain(self) -> None:
        if self._pending and self._device_type == "cuda":
            self._pending[-1][2].synchronize()
        self._collect()

    def _collect(self) -> None:
        """Reads the batches that the device has finished."""
        while self._pending and self._pending[0][2].query():
            previous_end, start, end, fetch_s, host_s, samples = self._pending.popleft()
            wait_ms = 1000 * fetch_s
            if previous_end is None:  # validation or a checkpoint hid the gap, and left the device idle
                loop_ms = self._timings.loop_ms / max(1, self._timings.count)
            else:
                gap_ms = previous_end.elapsed_time(start)
                if gap_ms < wait_ms:  # the device was still busy for the rest of the fetch
                    wait_ms = gap_ms
                loop_ms = gap_ms - wait_ms
                self._spare.append(previous_end)
            self._record(Timing(start.elapsed_time(end), wait_ms, 1000 * host_s, samples, loop_ms))
            self._spare.append(start)

    def _record(self, timing: Timing) -> None:
        self._window.add(timing)
        self._timings.add(timing)

    def _log(self, trainer: Trainer, finished: bool = False) -> None:
        self._collect()
        if not self._window.count:
            return
        window, self._window = self._window, Timings()
        figures = window.shares() | {"step_ms": statistics.median(window.kept_steps)}
        log(trainer, {f"time/{name}": value for name, value in figures.items()}, finished)
        self._say_if_starved(trainer)

    def _say_if_starved(self, trainer: Any) -> None:
        if self._noticed or self._timings.wait_ms <= _WAIT_WORTH_A_NOTICE_MS or not trainer.is_global_zero:
            return
        if advice := starvation(self._timings.shares(), trainer.datamodule):
            self._noticed = True
            notice(advice)

    def summary(self) -> dict[str, float]:
        """Figures over the last `fit`; empty if no batch came after the warm-up. It waits for the device.

        `mean_step_ms`, `data_wait_ms` and `loop_ms` add up to `mean_cycle_ms`.
        `host_ms` is the least time that the host took to launch a step.
        """
        self._drain()
        return self._timings.summary()


def _without_events() -> dict[str, Any]:
    """The state that holds CUDA objects, which cannot be pickled, emptied."""
    return {"_stream": None, "_start": None, "_previous_end": None, "_pending": deque(maxlen=KEPT), "_spare": []}
