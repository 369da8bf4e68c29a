"""When to save a checkpoint, and stopping cleanly on a signal."""

import shlex
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from harness.errors import Interrupted
from harness.internals.loops import call_when_settled
from harness.internals.trainer import accumulating
from harness.run.folder import LAST_CHECKPOINT
from harness.run.signals import Stop, handle_signals, stop_at_once

# An epoch's end is saved only after training for this many times as long as the last save took.
_TRAINING_PER_SAVE = 50
_IMPATIENCE_S = 1.0


class Saver(Callback):
    """Saves `last.ckpt` at the end of epochs, at intervals, on a signal and when training ends."""

    def __init__(self, interval_s: float) -> None:
        self.interval_s = interval_s
        self.folder: Path | None = None  # None turns saving off
        self._signum = 0
        self._signalled_at = 0.0
        self._save_s = 0.0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def after_batch() -> None:
            if not accumulating(trainer) and not trainer.is_last_batch:
                self._settle(trainer, self.interval_s)

        def after_epoch() -> None:
            if trainer.is_last_batch:
                self._settle(trainer, min(self.interval_s, _TRAINING_PER_SAVE * self._save_s))

        call_when_settled(trainer, after_batch, after_epoch)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at, self._saved_batch = time.monotonic(), -2
        handle_signals(self._finish_step_first)

    def _evaluation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":  # Lightning's handler would ignore SIGTERM
            handle_signals(stop_at_once)

    on_validation_start = on_test_start = on_predict_start = _evaluation_start

    def _finish_step_first(self, signum: int, frame: Any) -> None:
        # Launchers pass on a signal that the process group also got, so only a later one means impatience.
        if self._signum and time.monotonic() - self._signalled_at > _IMPATIENCE_S:
            raise Stop(signum)
        self._signum, self._signalled_at = signum, time.monotonic()

    def _settle(self, trainer: Trainer, wait_s: float) -> None:
        signum, due = self._signum, self.folder is not None and time.monotonic() - self._saved_at >= wait_s
        if trainer.world_size > 1:
            votes = torch.tensor([signum, due], device=trainer.strategy.root_device)
            signum, due = trainer.strategy.all_gather(votes).amax(dim=0).tolist()
        # While steps are being skipped the run may be diverging, and the last good checkpoint must stay.
        if signum or (due and not trainer.precision_plugin.counters.read().skips_in_a_row):  # type: ignore[attr-defined]
            self._save(trainer)
        if signum:
            advice = f"To continue: python -m harness fit --resume {shlex.quote(str(self.folder))}"
            raise Interrupted(signum, advice if self.folder else "")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle(trainer, float("inf"))
        if self._saved_batch != trainer.fit_loop.total_batch_idx:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if self.folder is not None:
            start = time.monotonic()
            trainer.save_checkpoint(self.folder / LAST_CHECKPOINT, weights_only=False)
            self._saved_at, self._saved_batch = time.monotonic(), trainer.fit_loop.total_batch_idx
            self._save_s = self._saved_at - start
