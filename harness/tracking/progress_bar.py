"""One progress bar for the whole run. It shows logged values only, so it never waits for the device."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from harness.progress import progress_bar
from harness.tracking.logger import RunLogger


class Progress(ProgressBar):
    def __init__(self, logger: RunLogger) -> None:
        super().__init__()
        self.logger = logger
        self.is_enabled = True
        self._bar: tqdm | None = None

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epochs = trainer.max_epochs or -1
        total = trainer.num_training_batches * epochs if epochs > 0 else math.inf
        if trainer.max_steps > 0:
            total = min(total, trainer.max_steps * trainer.accumulate_grad_batches // max(1, len(trainer.optimizers)))
        if self.is_enabled:
            self._bar = progress_bar("Training", total, trainer.fit_loop.total_batch_idx + 1)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._bar is not None and self._bar.update():  # true when it redrew
            shown = [(tag, value) for tag, value in self.logger.latest.items() if tag.endswith(("loss", "acc"))]
            self._bar.set_description_str(f"Epoch {trainer.current_epoch + 1}", refresh=False)
            self._bar.set_postfix_str(" ".join(f"{tag}={value:.3f}" for tag, value in shown[:3]), refresh=False)

    def _evaluation_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.state.fn != "fit" and self._bar is None and self.is_enabled:
            counts = {"validate": trainer.num_val_batches, "test": trainer.num_test_batches}
            total = counts.get(str(trainer.state.fn and trainer.state.fn.value), trainer.num_predict_batches)
            self._bar = progress_bar("Evaluating", sum(total) if isinstance(total, list) else total, unit="batch")

    def _evaluation_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.state.fn != "fit" and self._bar is not None:
            self._bar.update()

    def _close(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str("", refresh=False)
            self._bar.close()
            self._bar = None

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _evaluation_batch_start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _evaluation_batch_end  # type: ignore[assignment]
    teardown = on_exception = _close
