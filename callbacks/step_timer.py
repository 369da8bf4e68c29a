"""Step time, measured on the device without ever waiting for it."""

import random
import statistics
import time
from collections import Counter, deque
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from .cadence import leading_shape, log, logging_due

_KEPT = 4096
_READ_EVERY = 64
_SIZES_REMEMBERED = 16


class Timing(NamedTuple):
    step_ms: float
    wait_ms: float
    host_ms: float
    samples: int


class _HostEvent:
    """A CUDA event's interface, on the host's clock."""

    def record(self, stream: None) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1000 * (later.time - self.time)


class StepTimer(Callback):
    """Times each training batch, and logs medians on the Trainer's logging steps and at the end.

    Validation, checkpointing and the first batches of each size are left out. Memory use is bounded.

    Tags:
        time/step_ms: from the start to the end of a batch, on the device.
        time/data_wait_ms: from the end of one batch to the start of the next: loading, and the Trainer's own loop.
        time/samples_per_s: over both, on this device.

    Args:
        warmup_steps: How many batches of each size to leave out.
    """

    def __init__(self, warmup_steps: int = 5) -> None:
        self.warmup_steps = warmup_steps
        self._reset(torch.device("cpu"))

    def _reset(self, device: torch.device) -> None:
        self.timed_steps = 0
        self._device = device
        self._stream: Any = None
        self._seen: Counter[int] = Counter()
        self._pending: deque[tuple[Any, Any, Any, float, int]] = deque(maxlen=_KEPT)
        self._spare: list[Any] = []
        self._window: deque[Timing] = deque(maxlen=_KEPT)
        self._sample: list[Timing] = []
        self._random = random.Random(0)
        self._totals = [0.0, 0.0, 0]
        self._fastest_host_ms = float("inf")
        self._previous_end: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset(trainer.strategy.root_device)

    def _mark(self) -> Any:
        if self._spare:
            event = self._spare.pop()
        else:
            event = torch.cuda.Event(enable_timing=True) if self._device.type == "cuda" else _HostEvent()
        if self._device.type == "mps":  # it has no event that can be read late
            torch.mps.synchronize()
        event.record(self._stream)
        return event

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        self._previous_end = self._mark()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._previous_end = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._previous_end = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._start = self._mark()
        self._host_start = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        host_ms = 1000 * (time.perf_counter() - self._host_start)
        end = self._mark()
        samples = (leading_shape(batch) or (0,))[0]
        size = samples if samples in self._seen or len(self._seen) < _SIZES_REMEMBERED else -1
        self._seen[size] += 1
        if self._seen[size] > self.warmup_steps:
            self._pending.append((self._previous_end, self._start, end, host_ms, samples))
        self._previous_end = end
        if logging_due(trainer):
            self._log(trainer)
        elif len(self._pending) % _READ_EVERY == 0:
            self._collect()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drain()
        self._log(trainer, finished=True)

    def _drain(self) -> None:
        if self._pending and self._device.type == "cuda":
            self._pending[-1][2].synchronize()
        self._collect()

    def _collect(self) -> None:
        """Reads the batches that the device has finished."""
        while self._pending and self._pending[0][2].query():
            previous_end, start, end, host_ms, samples = self._pending.popleft()
            wait_ms = self._typical_wait() if previous_end is None else previous_end.elapsed_time(start)
            self._record(Timing(start.elapsed_time(end), wait_ms, host_ms, samples))
            self._spare += [start] if previous_end is None else [start, previous_end]

    def _typical_wait(self) -> float:
        """Stands in for a wait that validation or a checkpoint hid."""
        return self._totals[1] / max(1, self.timed_steps)

    def _record(self, timing: Timing) -> None:
        self.timed_steps += 1
        self._window.append(timing)
        self._totals[0] += timing.step_ms
        self._totals[1] += timing.wait_ms
        self._totals[2] += timing.samples
        self._fastest_host_ms = min(self._fastest_host_ms, timing.host_ms)
        if len(self._sample) < _KEPT:
            self._sample.append(timing)
        elif (slot := self._random.randrange(self.timed_steps)) < _KEPT:  # keeps a fair sample of all steps
            self._sample[slot] = timing

    def _log(self, trainer: Trainer, finished: bool = False) -> None:
        self._collect()
        if not self._window:
            return
        steps, waits, _, samples = zip(*self._window, strict=True)
        self._window.clear()
        metrics = {"time/step_ms": statistics.median(steps), "time/data_wait_ms": statistics.median(waits)}
        if any(samples):
            metrics["time/samples_per_s"] = 1000 * sum(samples) / (sum(steps) + sum(waits))
        log(trainer, metrics, finished)

    def summary(self) -> dict[str, float]:
        """Figures over the whole run; empty if no batch came after the warm-up. It waits for the device.

        `host_ms` is the least time that the host took to launch a step.
        """
        self._drain()
        if not self._sample:
            return {}
        steps = sorted(timing.step_ms for timing in self._sample)
        step_total, wait_total, samples = self._totals
        figures = {
            "timed_steps": self.timed_steps,
            "step_ms": statistics.median(steps),
            "step_p95_ms": steps[round(0.95 * (len(steps) - 1))],
            "step_iqr_ms": steps[round(0.75 * (len(steps) - 1))] - steps[round(0.25 * (len(steps) - 1))],
            "data_wait_ms": statistics.median(timing.wait_ms for timing in self._sample),
            "mean_cycle_ms": (step_total + wait_total) / self.timed_steps,
            "host_ms": self._fastest_host_ms,
        }
        return figures | ({"samples_per_s": 1000 * samples / (step_total + wait_total)} if samples else {})
