"""A module with one planted cause of slowness."""

import time

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn.functional import mse_loss


class Batches:
    def __init__(self, rows, stall_s):
        self.batch, self.stall_s = (torch.randn(rows, 128), torch.randn(rows, 128)), stall_s
        self.batch = tuple(each.pin_memory() if torch.cuda.is_available() else each for each in self.batch)

    def __len__(self):
        return 80

    def __iter__(self):
        for index in range(80):
            if self.stall_s and index % 8 == 3:
                time.sleep(self.stall_s)
            yield self.batch


class Planted(L.LightningModule):
    def __init__(self, fault: str = "none", rows: int = 64, width: int = 1024):
        super().__init__()
        self.fault, self.rows, self.total = fault, rows, 0.0
        width = width if fault == "layer" else 128
        sizes = {"first": (128, 128), "up": (128, width), "middle": (width, width), "down": (width, 128)}
        self.network = nn.Sequential()
        for name, size in sizes.items():
            self.network.add_module(name, nn.Linear(*size))

    def training_step(self, batch, batch_idx):
        loss = mse_loss(self.network(batch[0]), batch[1])
        if self.fault == "item":
            self.total += loss.item()
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)

    def train_dataloader(self):
        return Batches(self.rows, 0.2 if self.fault == "stall" else 0)


class Scheduled(Planted):
    """All that it configures needs validation, or a run of the length that it was told."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 1.0)

    def configure_callbacks(self):
        return [EarlyStopping("val_loss"), ModelCheckpoint("checkpoints")]

    def configure_optimizers(self):
        optimizer, schedules = super().configure_optimizers(), torch.optim.lr_scheduler
        lengths = (4, 2 * self.trainer.max_epochs)
        return [optimizer], [
            *({"scheduler": schedules.OneCycleLR(optimizer, 1e-3, steps), "interval": "step"} for steps in lengths),
            {"scheduler": schedules.ReduceLROnPlateau(optimizer), "monitor": "val_loss"},
        ]
