"""One cell of `bench`: the step that `fit` runs, or a part of it, timed inside `Trainer.fit`."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.flop_counter import FlopCounterMode

from harness.callbacks import GpuMemory, StepTimer, nvml, step_timer
from harness.data.interface import data_info
from harness.errors import require
from harness.internals.patching import set_shared
from harness.internals.pytorch import count_as_stepped
from harness.internals.trainer import intercept_step, repeat_step
from harness.modules.classifier import Classifier
from harness.precision.plugin import ModePrecision
from harness.profiling.steps import Endless, endless, synchronized_clock
from harness.run.run import Run
from harness.step.hardware import tf32_in_use
from harness.step.strategy import OwnsStep
from harness.study.plan import Cell, Plan

DEFAULT_SECONDS = 2.0
LEAST_STEPS = 5
# NVML refreshes its energy counter up to 100 ms apart.
_LEAST_ENERGY_WINDOW_S = 1.0
_TELL_EVERY_S = 10
_MAX_POINTS = 120


class Bench(StepTimer):
    def __init__(self, plan: Plan, cell: Cell, tell: Callable[[str], None]) -> None:
        super().__init__()
        self.kind, self.tell, self.memory = cell.kind, tell, GpuMemory()
        self.steps = plan.settings["steps"] or math.inf
        self.seconds = plan.settings["seconds"] or (math.inf if plan.settings["steps"] else DEFAULT_SECONDS)
        self.observers = [self, self.memory, Endless()]
        self.options = endless(plan.options(cell))
        self.figures: dict[str, float | None] = {}
        self._batches = self._samples = 0

    def measure(self, run: Run, folder: Path) -> dict[str, Any]:
        self.run, self.precision = run, cast(ModePrecision, run.trainer.precision_plugin)
        data_info(run.data).drop_short_batches()
        run.execute(write=False)
        figures = self.figures | {"skipped_steps": run.summary["skipped_steps"]}
        return {"figures": figures, "timeline": self.timeline.points}

    def _leave_out_the_rest(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.kind != "train":
            self.undo.enter_context(self.precision.rule.without_updates())
        if self.kind == "inference":
            self._infer = self._inference(pl_module)
            self.undo.callback(intercept_step(trainer, lambda step, batch: self._infer(batch)))
            for optimizer in trainer.optimizers:
                count_as_stepped(optimizer)

    def _inference(self, module: LightningModule) -> Callable[[Any], dict[str, Any]]:
        hook = next((name for name in ("predict_step", "validation_step") if is_overridden(name, module)), None)
        require(hook, "Timing inference needs a predict_step or a validation_step.")

        method, pieces = getattr(module, str(hook)), getattr(module.trainer, "micro_batches", None)
        replay = cast(OwnsStep, module.trainer.strategy).replay
        index = (0,)[: (method.__code__.co_argcount - 1 or 2) - 1]
        module.log = lambda *args, **kwargs: None  # type: ignore[method-assign]

        def step(batch: Any, *index: int) -> None:
            with replay.replaying(), self.precision.forward_context():
                module(batch[0]) if isinstance(module, Classifier) else method(batch, *index)

        @torch.no_grad()
        def infer(batch: Any) -> dict[str, Any]:
            pieces.run(hook, step, batch, *index) if pieces else step(batch, *index)
            return {}

        return infer

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._leave_out_the_rest(trainer, pl_module)
        on_gpu = self._device.type == "cuda"
        self.warmup_steps = (10 if on_gpu else 2) * trainer.accumulate_grad_batches
        self.card = nvml.Card(self._device) if on_gpu else None
        self.timeline = Timeline(self.card)
        self._began, self._told = synchronized_clock(self._device), 0.0
        if self.kind == "inference":
            pl_module.eval()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self._batch = batch
        self._batches += 1
        if self._unsettled and self._batches <= self.warmup_steps:
            self.warmup_steps = max(self.warmup_steps, self._batches + self._unsettled)
        timed = self._batches - self.warmup_steps
        if timed == 0:
            self.figures["warmup_s"] = synchronized_clock(self._device) - self._began
            self._energy = self.card and self.card.energy_joules()
            self._began, self._previous_end = time.perf_counter(), None
        elif timed > 0:
            seconds = time.perf_counter() - self._began
            if self.timeline.sample(seconds) and seconds > self._told + _TELL_EVERY_S:
                self._told = seconds
                self.tell(f"{timed:,} steps, {self.timeline.points[-1]['step_ms']:.2f} ms each")
            if timed == LEAST_STEPS:  # waits once, to learn how long a step takes
                self._drain()
                self._previous_end = None
            if timed >= self.steps or (timed >= LEAST_STEPS and self._seconds_launched(timed, seconds) >= self.seconds):
                trainer.should_stop = True

    def _seconds_launched(self, steps: int, elapsed: float) -> float:
        """The host launches graphs far ahead of the device, so its own clock would stop slow steps much too late."""
        return max(elapsed, steps * self._timings.step_ms / max(1, self.timed_steps) / 1000)

    def _record(self, timing: step_timer.Timing) -> None:
        super()._record(timing)
        self.timeline.add_step(timing.step_ms)
        self._samples += timing.samples

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seconds = synchronized_clock(self._device) - self._began
        energy = self.card and self.card.energy_joules()
        timing = self.summary()
        require(timing, "No step came after the warm-up. Pass more --steps.")
        self.figures |= timing | memory_figures(self.memory.read(), self.run.data) | {"seconds": seconds}
        if energy and self._energy and self._samples and seconds >= _LEAST_ENERGY_WINDOW_S:
            self.figures["joules_per_1000"] = 1000 * (energy - self._energy) / self._samples
        if not self.precision.emulated:
            with suppress(torch.OutOfMemoryError):  # the timings stand without it
                self._rate_arithmetic(trainer, timing)

    def _rate_arithmetic(self, trainer: Trainer, timing: dict[str, float]) -> None:
        """Counts one more step eagerly, after everything has been measured."""
        self.undo.enter_context(self.precision.rule.without_updates())
        with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
            self._infer(self._batch) if self.kind == "inference" else repeat_step(trainer, self._batch)
        self.figures["tflops"] = counter.get_total_flops() / timing["step_ms"] / 1e9 or None
        tf32 = any(tf32_in_use().values())
        self.figures["ceiling_tflops"] = matmul_tflops(self._device, self.precision.compute_dtype, tf32)


class Timeline:
    """Adds a point every second at first. When it is full, it merges pairs and slows to half the rate."""

    def __init__(self, card: nvml.Card | None) -> None:
        self.card = card
        self.points: list[dict[str, Any]] = []
        self._interval_s = 1.0
        self._steps, self._total_ms = 0, 0.0

    def add_step(self, step_ms: float) -> None:
        self._steps += 1
        self._total_ms += step_ms

    def sample(self, seconds: float) -> bool:
        """Returns whether it added a point."""
        if not self._steps or seconds < (self.points[-1]["seconds"] if self.points else 0) + self._interval_s:
            return False
        card = self.card
        self.points.append(
            {
                "seconds": seconds,
                "steps": self._steps,
                "step_ms": self._total_ms / self._steps,
                "temperature_c": card and card.temperature_c(),
                "clock_mhz": card and card.clock_mhz(),
                "throttling": card and card.throttling(),
            }
        )
        self._steps, self._total_ms = 0, 0.0
        if len(self.points) == _MAX_POINTS:
            self.points = list(map(_merged, self.points[::2], self.points[1::2]))
            self._interval_s *= 2
        return True


def _merged(early: dict[str, Any], late: dict[str, Any]) -> dict[str, Any]:
    """Keeps the worse reading of each pair."""

    def known(key: str) -> list[Any]:
        return [point[key] for point in (early, late) if point[key] is not None]

    steps = early["steps"] + late["steps"]
    return {
        "seconds": late["seconds"],
        "steps": steps,
        "step_ms": (early["step_ms"] * early["steps"] + late["step_ms"] * late["steps"]) / steps,
        "temperature_c": max(known("temperature_c"), default=None),
        "clock_mhz": min(known("clock_mhz"), default=None),
        "throttling": sorted(set().union(*known("throttling"))) if known("throttling") else None,
    }


def matmul_tflops(device: torch.device, dtype: torch.dtype, tf32: bool) -> float:
    """The best of a few large matrix products. They use random data, since zeros run faster than real values."""
    side = 8192 if device.type == "cuda" else 1024
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    times, write = [], partial(setattr, torch.backends.cuda.matmul, "allow_tf32")
    with set_shared("matmul", lambda: tf32_in_use()["matmul"], write, tf32):
        for _ in range(5):
            start = synchronized_clock(device)
            torch.mm(left, right)
            times.append(synchronized_clock(device) - start)
    return 2 * side**3 / min(times) / 1e12


def memory_figures(tags: dict[str, float], data: object) -> dict[str, float | None]:
    """From GpuMemory's tags. Images that stay on the device are counted apart from the model's own memory."""
    if "memory/allocated_peak_mib" not in tags:
        return {"host_rss_mib": tags.get("memory/host_rss_mib")}
    resident = data_info(data).resident_mib
    peaks = {f"{kind}_mib": tags[f"memory/{kind}_peak_mib"] - resident for kind in ("allocated", "reserved")}
    return {**peaks, "data_mib": resident}
