"""The end of training: its last step is logged, and we know whether it was validated."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer


class LastStep(Callback):
    def __init__(self) -> None:
        self.validated_at: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        self._last_step = trainer.max_steps - len(trainer.optimizers) if trainer.max_steps > 0 else float("inf")
        self._last_epoch = (trainer.max_epochs or 0) - 1

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        last_of_epochs = trainer.is_last_batch and trainer.current_epoch == self._last_epoch
        if last_of_epochs or trainer.global_step >= self._last_step:
            trainer.log_every_n_steps = 1  # type: ignore[attr-defined]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.validated_at = trainer.global_step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.log_every_n_steps = self._interval  # type: ignore[attr-defined]
