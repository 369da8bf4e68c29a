"""Noticing that a cell did not have its GPU to itself."""

from lightning.pytorch import Callback, LightningModule, Trainer

from harness.callbacks import nvml
from harness.notices import notice


class SharedGpu(Callback):
    def _look(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.device.type == "cuda" and (nvml.Card(pl_module.device).processes() or 0) > 1:
            notice("Another process had this GPU open. If it was busy, the timings are wrong. Rerun with a new --out.")

    on_train_start = on_train_end = _look
