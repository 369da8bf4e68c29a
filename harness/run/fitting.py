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

from harness.checkpoint.resuming import Continuation
from harness.checkpoint.storage import TRAINING_WEIGHTS, CheckpointFiles
from harness.cluster.signals import StopRequest
from harness.config.settings import Settings
from harness.data.interface import data_info
from harness.errors import Diverged
from harness.features.averaging import MovingAverage
from harness.features.last_step import LastStep, same_values
from harness.features.monitoring import MisspeltTags, Monitor
from harness.internals.loops import stopped_early
from harness.notices import notice
from harness.ranks import gather
from harness.run.folder import BEST_CHECKPOINT, LAST_CHECKPOINT
from harness.run.resume import Origin
from harness.run.saving import Saver
from harness.tracking.logger import RunLogger


class Fitting:
    def __init__(
        self, settings: Settings, origin: Origin, files: CheckpointFiles, logger: RunLogger, stop: StopRequest
    ) -> None:
        self.settings, self.origin, self.files, self.logger = settings, origin, files, logger
        self.last_step, self.continuation = LastStep(), Continuation(origin.checkpoint)
        self.saver = Saver(settings.checkpoint_seconds, files, stop)
        averaged = origin.checkpoint["state_dict"] if origin.checkpoint and _had_average(origin) else None
        self.average = MovingAverage(settings.ema, averaged) if settings.ema else None
        monitored = settings.monitor or settings.patience
        self.monitor = Monitor(settings, logger.latest, self._save_best) if monitored else None
        self.stopped_early = bool(origin.stored.get("stopped_early"))
        if self.monitor and origin.folder and origin.checkpoint and (origin.folder / BEST_CHECKPOINT).exists():
            self.monitor.continue_from(files.read(origin.folder / BEST_CHECKPOINT).get("harness", {}).get("best"))
        self._scratch: TemporaryDirectory | None = None

    @property
    def callbacks(self) -> list[Callback]:
        return list(
            filter(None, (self.last_step, self.continuation, self.average, MisspeltTags(), self.monitor, self.saver))
        )

    @property
    def best(self) -> dict[str, Any] | None:
        return self.monitor.best if self.monitor else None

    def complete(self, checkpoint: dict[str, Any], trainer: Trainer) -> None:
        checkpoint["harness"] |= {"best": self.best, "stopped_early": stopped_early(trainer)}
        if self.average:
            self.average.complete(checkpoint, trainer.lightning_module)

    def _best_path(self) -> Path:
        if self.saver.locate:
            return self.saver.locate() / BEST_CHECKPOINT
        self._scratch = self._scratch or TemporaryDirectory()
        return Path(self._scratch.name, BEST_CHECKPOINT)

    def _save_best(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self._best_path(), weights_only=False)

    def train(self, trainer: Trainer, module: LightningModule, data: LightningDataModule | None) -> None:
        trainer.fit(module, datamodule=data, ckpt_path=self.origin.path)
        # Its swaps and its loading would put other weights in place of those to be evaluated.
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, WeightAveraging)]  # type: ignore[attr-defined]
        if self.last_step.trained:
            self.stopped_early = stopped_early(trainer)
            replaced = self.last_step.replaced_weights(module)
            if self.average:
                self.average.hand_over()
            elif any(gather(bool(replaced), trainer.world_size)):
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

    def evaluate_kept_weights(self, trainer: Trainer, evaluate: Callable[[str], None]) -> None:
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
                raise Diverged(f"The final weights give a {tag} of {value}. Run `harness diagnose`, or lower --lr.")


def _had_average(origin: Origin) -> bool:
    return bool(origin.stored.get("config", {}).get("ema"))


def _load(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """As `test --resume` would."""
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
