"""`fit`: training, and then seeing to it that the weights which are reported are those which are kept."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor

from harness.checkpoint.storage import TRAINING_WEIGHTS, CheckpointFiles
from harness.cluster.signals import StopRequest
from harness.config.arguments import Settings
from harness.data.interface import data_info
from harness.errors import Diverged, require
from harness.features.last_step import LastStep, same_values
from harness.features.monitoring import MisspeltTags, Monitor
from harness.internals.loops import Position, stopped_early
from harness.notices import notice
from harness.ranks import gather
from harness.run.folder import BEST_CHECKPOINT, LAST_CHECKPOINT
from harness.run.resume import Origin
from harness.run.saving import Saver
from harness.tracking.logger import RunLogger
from harness.trainer import Trainer as OwnTrainer


class Fitting(Callback):
    """
    Attributes:
        position: Where the checkpoint that it continues was saved.
        work_left: If false, the loop is not entered.
    """

    def __init__(
        self, settings: Settings, origin: Origin, files: CheckpointFiles, logger: RunLogger, stop: StopRequest
    ) -> None:
        self.settings, self.origin, self.files, self.logger = settings, origin, files, logger
        require(
            not origin.checkpoint or {"loops", "optimizer_states"} <= origin.checkpoint.keys(),
            "This checkpoint holds weights only, so training cannot continue from it. Use --init_from.",
        )
        self.position, self.work_left = origin.checkpoint and Position.of(origin.checkpoint), True
        self.last_step, self.saver = LastStep(), Saver(settings.checkpoint_seconds, files, stop)
        self.monitor = None
        if settings.monitor or settings.patience:
            self.monitor = Monitor(
                settings.monitor, settings.monitor_goal, settings.patience, logger.latest, self._save_best
            )
        self.stopped_early = bool(origin.stored.get("stopped_early"))
        if self.monitor and origin.folder and origin.checkpoint and (origin.folder / BEST_CHECKPOINT).exists():
            self.monitor.continue_from(files.read(origin.folder / BEST_CHECKPOINT).get("harness", {}).get("best"))
        self.callbacks = list(filter(None, (self, self.last_step, MisspeltTags(), self.monitor, self.saver)))
        self._scratch: TemporaryDirectory | None = None
        self._finite_tags = {tag for tag, value in origin.stored.get("metrics", {}).items() if math.isfinite(value)}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = not self.work_left

    @property
    def best(self) -> dict[str, Any] | None:
        return self.monitor.best if self.monitor else None

    def _best_path(self) -> Path:
        if self.saver.locate:
            return self.saver.locate() / BEST_CHECKPOINT
        self._scratch = self._scratch or TemporaryDirectory()
        return Path(self._scratch.name, BEST_CHECKPOINT)

    def _save_best(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self._best_path(), weights_only=False)

    def train(self, trainer: OwnTrainer, module: LightningModule, data: LightningDataModule | None) -> None:
        trainer.fit(module, datamodule=data, ckpt_path=self.origin.path)
        # Its swaps and its loading would put other weights in place of those to be evaluated.
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, WeightAveraging)]
        if self.last_step.trained:
            self.stopped_early = stopped_early(trainer)
            weights, self.last_step.weights = self.last_step.weights, None
            replaced = weights.changed(module) if weights and trainer.ema is None else {}
            if any(gather(bool(replaced), trainer.world_size)):
                self._keep_replaced(trainer, replaced)
        elif self.origin.checkpoint:
            _load(module, self.origin.checkpoint)
        if self.saver.stop.signum:
            raise self.saver.interruption()
        self.saver.stop.deferred = False

    def _keep_replaced(self, trainer: Trainer, replaced: dict[str, Tensor]) -> None:
        """last.ckpt was saved before the hooks that end training, which is where a longer run would go on from."""
        self.last_step.validated_at = None
        if self.saver.locate and trainer.is_global_zero:
            checkpoint = self.files.read(path := self.saver.locate() / LAST_CHECKPOINT)
            saved = checkpoint["state_dict"]
            differing = {key: new for key, new in replaced.items() if key in saved and not same_values(new, saved[key])}
            if differing:
                checkpoint[TRAINING_WEIGHTS], checkpoint["state_dict"] = saved, copy.copy(saved)
                checkpoint["state_dict"].update(differing)
                self.files.write(checkpoint, str(path))

    def evaluate_kept_weights(self, trainer: Trainer, evaluate: Callable[[str], None], health_checks: bool) -> None:
        validates = trainer.enable_validation and data_info(trainer.datamodule).has_labelled("val") is not False  # type: ignore[attr-defined]
        # Lightning does not validate when max_steps ends an epoch early.
        if validates and self.last_step.validated_at != trainer.global_step:
            evaluate("validate")
        if self.monitor and (best := self.monitor.best):
            self.monitor.watching = False
            if not self.monitor.latest_is_best:
                checkpoint = self.files.read(self._best_path()) if trainer.is_global_zero else {}
                _load(trainer.lightning_module, trainer.strategy.broadcast(checkpoint))
                with self.logger.off_the_curves():
                    evaluate("validate")
            notice(f"The results are those of the best weights, from step {best['step']:,}.")
        if self.settings.test_after_fit:
            evaluate("test")
        for tag, value in self.logger.latest.items():
            if tag.startswith(("val", "test")) and "loss" in tag and not math.isfinite(value):
                finding = f"The final weights give a {tag} of {value}."
                # A batch without labels gives NaN too, but it did so from the start.
                if health_checks and tag in self._finite_tags:
                    raise Diverged(f"{finding} Run `harness diagnose`, or lower --lr.")
                notice(f"{finding} Check that data for missing labels, or run `harness diagnose`.")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:  # which sees only the first batches
            self._finite_tags |= {tag for tag, value in trainer.callback_metrics.items() if math.isfinite(value)}


def _load(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """As `test --resume` would."""
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
