"""Saying that a long run waits for its data, while there is still time to act. The summary says so for any run."""

import math
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from harness.callbacks import bottleneck
from harness.data.feed import feed_of
from harness.notices import notice

_FIRST_LOOK_S = 30.0


class Starvation(Callback):
    """It speaks once. A look waits for the device, so each comes twice as late as the one before."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began, self._look_s = time.monotonic(), _FIRST_LOOK_S

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if (elapsed_s := time.monotonic() - self._began) > self._look_s:
            streamed = feed_of(trainer.datamodule).describe().get("streamed", True)
            if message := bottleneck.starvation(trainer.summary["timing"], streamed):
                notice(message)
            self._look_s = math.inf if message else 2 * elapsed_s
