"""A measurement written as a generator, which the Trainer advances by one batch at each `yield`."""

from collections.abc import Generator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

Script = Generator[None, None, None]


def batches(count: int) -> Script:
    for _ in range(count):
        yield


class Scripted(Callback):
    """Training stops when `script` ends. It runs between batches, and its `with` blocks are closed on any failure."""

    finished = False

    def script(self, trainer: Trainer, module: LightningModule) -> Script:
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._script = self.script(trainer, pl_module)
        next(self._script)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        try:
            next(self._script)
        except StopIteration:
            self.finished = trainer.should_stop = True

    def _close(self, *_: Any) -> None:
        if hasattr(self, "_script"):
            self._script.close()

    on_train_end = on_exception = _close  # type: ignore[assignment]
