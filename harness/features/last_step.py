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
        self.weights: WeightSnapshot | None = None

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
        observers = getattr(trainer.precision_plugin, "observers", None)
        self.weights = WeightSnapshot(pl_module) if not observers or observers.between_steps else None


class WeightSnapshot:
    """`most` values of each tensor, spread evenly, or all of them."""

    def __init__(self, module: LightningModule, most: int | None = None) -> None:
        self._most = most
        self._values = {key: self._sample(value).to("cpu", copy=True) for key, value in _tensors(module).items()}

    def _sample(self, value: Tensor) -> Tensor:
        return value.flatten()[:: 1 + value.numel() // self._most] if self._most else value

    def changed(self, module: LightningModule) -> dict[str, Tensor]:
        """Those entries of `state_dict`, as they are now."""
        now = {key: value for key, value in _tensors(module).items() if key in self._values}
        return {
            key: value.cpu() for key, value in now.items() if not same_values(self._sample(value), self._values[key])
        }


def same_values(first: Tensor, second: Tensor) -> bool:
    first = first.to(second)
    return first.shape == second.shape and bool(((first == second) | ((first != first) & (second != second))).all())


def _tensors(module: LightningModule) -> dict[str, Tensor]:
    return {
        key: value
        for key, value in module.state_dict().items()
        if type(value) is Tensor and value.layout == torch.strided and not value.is_quantized and not value.is_meta
    }
