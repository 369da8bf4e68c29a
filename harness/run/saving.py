"""When to save a checkpoint, and stopping cleanly on a signal."""

import time
from collections.abc import Callable
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer

from harness.checkpoint.storage import CheckpointFiles
from harness.cluster.signals import StopRequest
from harness.internals.loops import call_when_settled, loader_is_spent
from harness.internals.trainer import accumulating
from harness.ranks import Consensus
from harness.run.folder import LAST_CHECKPOINT, pasteable
from harness.scoped import Scoped

# An epoch's end is saved only after training for this many times as long as the last save took.
_TRAINING_PER_SAVE = 50
_RETRY_S = 5.0


class Saver(Scoped):
    """Saves `last.ckpt` at the end of epochs, at intervals, on a signal and when training ends."""

    def __init__(self, interval_s: float, files: CheckpointFiles, stop: StopRequest) -> None:
        super().__init__()
        self.interval_s, self.files, self.stop = interval_s, files, stop
        self.locate: Callable[[], Path] | None = None  # the run folder; None turns saving off
        self._save_s = self._tried_at = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def after_batch() -> None:
            if not accumulating(trainer) and not trainer.is_last_batch and self._consensus.due():
                self._settle(trainer, self.interval_s)

        def after_epoch() -> None:
            if loader_is_spent(trainer):
                self._settle(trainer, min(self.interval_s, _TRAINING_PER_SAVE * self._save_s))

        self._saved_at, self._saved_batch = time.monotonic(), -2
        self._consensus = Consensus(trainer.world_size, self.interval_s)
        self.undo.callback(call_when_settled(trainer, after_batch, after_epoch))
        self.stop.deferred = True

    def _settle(self, trainer: Trainer, wait_s: float) -> None:
        now = time.monotonic()
        signum, due = self._consensus.maximum(
            [self.stop.signum, self.locate is not None and now - self._saved_at >= wait_s]
        )
        self.stop.signum = signum or self.stop.signum
        # While steps are being skipped the run may be diverging, and the last good checkpoint must stay.
        if signum or (due and not trainer.precision_plugin.counters.read().skips_in_a_row):  # type: ignore[attr-defined]
            self._save(trainer)
        elif self.files.failures and now - self._tried_at > max(_RETRY_S, 10 * self._save_s):
            self.files.retry()
            self._tried_at = time.monotonic()
        # After the last step the hooks that end training still run, since a resumed run would never reach them.
        if signum and not trainer.fit_loop.done:
            raise self.interruption()

    def interruption(self) -> Exception:
        advice = f"To continue: python -m harness fit --resume {pasteable(self.locate())}" if self.locate else ""
        return self.stop.error(self.stop.signum, advice)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stop.signum = self._consensus.maximum([self.stop.signum])[0] or self.stop.signum
        if self._saved_batch != trainer.fit_loop.total_batch_idx:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if self.locate is not None:
            start = time.monotonic()
            trainer.save_checkpoint(self.locate() / LAST_CHECKPOINT, weights_only=False)
            self._saved_at = self._tried_at = time.monotonic()
            self._saved_batch, self._save_s = trainer.fit_loop.total_batch_idx, self._saved_at - start
