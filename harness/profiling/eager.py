"""Eager steps with hooks on every layer: first traced, then with every tensor followed."""

import time
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from harness.profiling import memory
from harness.profiling.clock import synchronized_clock
from harness.profiling.layers import entering, layer_figures, layers_of
from harness.profiling.phases import Script, Scripted, batches
from harness.profiling.recording import Recording
from harness.profiling.trace import LAYER, STEP
from harness.profiling.waits import Waits

_LEAST_BATCHES, _MOST_UPDATES, _SECONDS = 3, 9, 1


class EagerSteps(Scripted):
    def __init__(self) -> None:
        self.observers = [self]
        self.figures: dict[str, Any] = {}
        self._in_step = ExitStack()
        self._recording: Recording | None = None
        self._ledger: memory.Ledger | None = None

    def script(self, trainer: Trainer, module: LightningModule) -> Script:
        device, cycle = trainer.strategy.root_device, trainer.accumulate_grad_batches
        on_gpu, self._layers = device.type == "cuda", layers_of(module)
        yield from batches(2 * cycle)
        began = synchronized_clock(device)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        self._recording = recording = Recording(device)
        with (
            recording.running(),
            entering(self._layers, lambda name: recording.spans.open(LAYER + name), recording.spans.close),
        ):
            for done in range(_MOST_UPDATES):
                if done * cycle < _LEAST_BATCHES or time.perf_counter() - began < _SECONDS:
                    yield from batches(cycle)
            synchronized_clock(device)
        self._recording = None
        self.figures["layers"] = layer_figures(recording.read()[1], self._layers, cycle, on_gpu)
        self.allocated_mib = torch.cuda.max_memory_allocated(device) / 2**20 if on_gpu else None
        self._ledger = ledger = memory.Ledger(device)
        self._name_lasting(trainer, module)
        with entering(self._layers, ledger.layers.append, lambda: ledger.layers.pop() and None):
            yield from batches(2 * cycle)
        self.holders = ledger.at_peak()
        self._ledger = None
        if not on_gpu:
            with (waits := Waits()).on_cpu():
                yield from batches(2 * cycle)
            self.figures["waits"] = waits.figures(2 * cycle, None)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._recording:
            self._recording.spans.open(STEP)
            self._in_step.callback(self._recording.spans.close)
        if self._ledger:
            self._ledger.phase = memory.ACTIVATIONS
            self._ledger.name(batch, memory.BATCH)
            self._in_step.enter_context(self._ledger)

    def on_before_backward(self, *_: Any) -> None:
        if self._ledger:
            self._ledger.phase = memory.BACKWARD

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._ledger:
            self._name_lasting(trainer, pl_module)
            self._ledger.phase = memory.UPDATE

    def _name_lasting(self, trainer: Trainer, module: LightningModule) -> None:
        assert self._ledger is not None
        self._ledger.name_lasting(self._layers, module, trainer.optimizers)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._in_step.close()
        super().on_train_batch_end(trainer)

    def on_exception(self, *_: Any) -> None:
        self._in_step.close()
        self._close()
