"""The end of training: its last step is logged, and we know whether its weights are the validated ones."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor


class LastStep(Callback):
    """Its `on_train_end` comes before those of the user's code, which may replace the weights, as SWA does."""

    def __init__(self) -> None:
        self.validated_at: int | None = None
        self.trained = False
        self._weights: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        self._last_step = trainer.max_steps - len(trainer.optimizers) if trainer.max_steps > 0 else float("inf")
        self._last_epoch = (trainer.max_epochs or 0) - 1

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.trained = True
        last_of_epochs = trainer.is_last_batch and trainer.current_epoch == self._last_epoch
        if last_of_epochs or trainer.global_step >= self._last_step:
            trainer.log_every_n_steps = 1  # type: ignore[attr-defined]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.validated_at = trainer.global_step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.log_every_n_steps = self._interval  # type: ignore[attr-defined]
        if trainer.precision_plugin.observers.between_steps:  # type: ignore[attr-defined]
            self._weights = {key: value.to("cpu", copy=True) for key, value in _tensors(pl_module).items()}

    def replaced_weights(self, module: LightningModule) -> dict[str, Tensor]:
        """The entries of `state_dict` that have changed since the last step."""
        before, self._weights = self._weights, {}
        now = _tensors(module) if before else {}
        return {key: now[key].cpu() for key in before if key in now and not same_values(now[key], before[key])}


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first.to(second), second)


def _tensors(module: LightningModule) -> dict[str, Tensor]:
    return {
        key: value
        for key, value in module.state_dict().items()
        if type(value) is Tensor and value.layout == torch.strided and not value.is_quantized
    }
