"""Training steps alone, for as long as a measurement wants them."""

import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from torch.optim.lr_scheduler import OneCycleLR

from harness.config.options import Options
from harness.scoped import Scoped

_NEVER = 10**9
# Modules build their schedules from these, so both are real lengths.
_LENGTH = {"max_steps": _NEVER, "max_epochs": 1000, "min_steps": None, "min_epochs": None, "max_time": None}
_TRAINING_ONLY = {"limit_val_batches": 0, "enable_progress_bar": False, "enable_checkpointing": False}
# Yields once for each batch: nothing, or a function from the batch to a context in which its step is to run.
Script = Generator[Callable[[Any], AbstractContextManager] | None, None, None]


def synchronized_clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def endless(options: Options) -> Options:
    """For a run that also has `Endless`."""
    fixed = [(f"trainer.{key}", value) for key, value in (_LENGTH | _TRAINING_ONLY).items()]
    return [
        *options,
        *fixed,
        *dict.fromkeys(("monitor", "monitor_goal", "patience")).items(),
        ("test_after_fit", False),
    ]


class Endless(Callback):
    """Sets aside what needs validation, writes checkpoints, or would fail past the end of the real run."""

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, Checkpoint | EarlyStopping)]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.fit_loop.max_epochs = -1
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau or isinstance(config.scheduler, OneCycleLR):
                config.frequency = _NEVER


class Scripted(Scoped):
    """Training stops when `script` ends. It runs between batches, and its `with` blocks are closed on any failure."""

    finished = False

    def script(self, trainer: Trainer, module: LightningModule) -> Script:
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._script = self.undo.enter_context(closing(self.script(trainer, pl_module)))
        self._entered = self.undo.enter_context(ExitStack())
        self._around = next(self._script)

    def switch_to(self, context: AbstractContextManager) -> None:
        self._entered.close()
        self._entered.enter_context(context)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._around:
            self.switch_to(self._around(batch))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._entered.close()
        try:
            self._around = next(self._script)
        except StopIteration:
            self.finished = trainer.should_stop = True
