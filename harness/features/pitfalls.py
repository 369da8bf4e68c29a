"""Naming what stock Lightning passes over in silence, though it loses a checkpoint or a validation."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from harness.features.last_step import WeightSnapshot
from harness.notices import notice
from harness.step.strategy import takes_modes

_VALUES_COMPARED = 256


class Pitfalls(Callback):
    def __init__(self) -> None:
        self._loaded_steps = 0
        self._said: set[str] = set()
        self._weights: WeightSnapshot | None = None

    def count_raw_steps(self, trainer: Trainer) -> int:
        """Of optimizers that the module steps directly, which `global_step` leaves out."""
        counters = getattr(trainer.precision_plugin, "counters", None)
        return self._loaded_steps + (counters.raw_steps if counters else 0)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if steps := self.count_raw_steps(trainer):
            checkpoint["raw_steps"] = steps

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._loaded_steps += checkpoint.get("raw_steps", 0) - self.count_raw_steps(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.count_raw_steps(trainer) and not trainer.global_step:
            self._say(
                "The module steps a raw optimizer, so global_step stays 0: ModelCheckpoint saves nothing, and "
                "max_steps is never reached. Step the one that self.optimizers() returns."
            )
        batches, promised = trainer.fit_loop.batch_idx + 1, trainer.num_training_batches
        stopped = trainer.is_last_batch or trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if not stopped and batches < promised < float("inf"):
            self._say(
                f"The training loader ended after {batches:,} of the {promised:,} batches that its length promised, "
                "so Lightning skips the validation and the scheduler steps at the end of such an epoch. Correct its "
                "__len__, or remove it."
            )

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            notice(message)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saves_its_average = any(isinstance(each, WeightAveraging) for each in trainer.callbacks)  # type: ignore[attr-defined]
        # A sharded state_dict would have to be gathered.
        if trainer.checkpoint_callbacks and not saves_its_average and takes_modes(trainer.strategy):
            self._weights = WeightSnapshot(pl_module, _VALUES_COMPARED)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        weights, self._weights = self._weights, None
        if weights and weights.changed(pl_module):
            notice(
                "The weights were replaced when training ended, as StochasticWeightAveraging does, so those that "
                "ModelCheckpoint saved are not the final ones. Keep these with trainer.save_checkpoint(path)."
            )
