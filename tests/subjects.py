"""Users' modules, as the tests plug them in."""

import os
import random
import signal
import time
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from harness import ManualModule


class Tiny(nn.Sequential):
    def __init__(self, num_classes: int = 4, dropout: float = 0.1, norm: bool = True):
        convolution = nn.Conv2d(3, 8, 3, bias=not norm)
        pooling = (nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Dropout(dropout))
        norm = nn.BatchNorm2d(8) if norm else nn.Identity()
        super().__init__(convolution, norm, nn.ReLU(), *pooling, nn.Linear(72, num_classes))


def points(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 8, generator=generator)
    return TensorDataset(inputs, inputs[:, :2] - inputs[:, 2:4])


class Regression(L.LightningModule):
    def __init__(self, lr: float = 0.05, batch_size: int = 16, optimizer: str = "SGD", shuffle: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.first, self.norm, self.last = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 2)

    def forward(self, inputs):
        return self.last(self.norm(self.first(inputs)).relu())

    def training_step(self, batch, batch_idx):
        loss = mse_loss(self(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", mse_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        extra = {"momentum": 0.9} if self.hparams.optimizer == "SGD" else {}
        return getattr(torch.optim, self.hparams.optimizer)(self.parameters(), lr=self.hparams.lr, **extra)

    def train_dataloader(self):
        return DataLoader(points(192), self.hparams.batch_size, shuffle=self.hparams.shuffle)

    def val_dataloader(self):
        return DataLoader(points(37, seed=1), self.hparams.batch_size)


class Fixed(Regression):
    def __init__(self):
        L.LightningModule.__init__(self)
        self.first = nn.Linear(8, 2)


class Broken(Regression):
    def training_step(self, batch, batch_idx):
        return {}["typo"]


class Watched(Regression):
    """Notes the gradient norm that its hook sees."""

    def on_before_optimizer_step(self, optimizer):
        self.seen = torch.nn.utils.get_total_norm([param.grad.float() for param in self.parameters()]).item()


class ClipsByHand(Regression):
    def __init__(self, how: str = "lightning"):
        super().__init__()
        self.how, self.automatic_optimization = how, False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        if self.how == "lightning":
            self.clip_gradients(optimizer, 0.1, "norm")
        else:
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        optimizer.step()


class EitherPath(ManualModule):
    def __init__(self, manual: bool = True, plateau: bool = False):
        super().__init__(manual)
        self.plateau, self.network = plateau, Tiny()

    def training_loss(self, batch, batch_idx):
        loss = cross_entropy(self.network(batch[0]), batch[1] % 4)
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/flat", 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        if self.plateau:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/flat"}}
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class Amplifier(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * 1e6


class Attenuator(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs * 1e-6)


class Faint(nn.Linear):
    """Its own arithmetic sees gradients 1e-14 times the size of everyone else's."""

    def forward(self, inputs):
        scaled = super().forward(inputs)
        return scaled.detach() + (scaled - scaled.detach()) * 1e-14


class Planted(Regression):
    """An overflow in `loud`, and underflowing gradients in `faint`."""

    def __init__(self, overflow: bool = True):
        super().__init__()
        self.faint = Faint(8, 16)
        self.loud, self.quiet = Amplifier(16, 16), Attenuator(16, 16)
        if not overflow:
            self.loud, self.quiet = nn.Linear(16, 16), nn.Linear(16, 16)
        del self.first

    def forward(self, inputs):
        return self.last(self.norm(self.quiet(self.loud(self.faint(inputs)))).relu())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, eps=1e-30)


class _BadGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.inf


class Saboteur(nn.Module):
    fault = None

    def forward(self, inputs):
        return inputs * torch.inf if self.fault == "forward" else _BadGradient.apply(inputs) if self.fault else inputs


class GoesBad(Regression):
    """Fails from step `at` on, or for `steps` steps; with `rank`, in that process alone."""

    def __init__(self, fault: str = "forward", at: int = 14, steps: int = 10**6, rank: int | None = None):
        super().__init__()
        self.fault, self.span, self.rank, self.middle = fault, range(at, at + steps), rank, Saboteur()

    def forward(self, inputs):
        return self.last(self.middle(self.first(inputs)))

    def on_train_batch_start(self, batch, batch_idx):
        active = self.global_step in self.span and self.rank in (None, self.global_rank)
        self.middle.fault = self.fault if active and self.fault in ("forward", "backward") else None
        if active and self.fault == "input":
            batch[0][0, 0] = torch.nan
        if active and self.fault == "weights":
            self.last.bias.data[0] = torch.nan

    def on_validation_start(self):
        self.middle.fault = None

    def configure_optimizers(self):
        return torch.optim.SGD([*self.first.parameters(), *self.last.parameters()], lr=0.05, momentum=0.9)

    def setup(self, stage):
        self.norm.requires_grad_(False)

    def validation_step(self, batch, batch_idx):
        self.log("val/mean", batch[0][:, 0].float().mean())

    def on_train_end(self):
        torch.save((self.state_dict(), self.trainer.summary["skipped_steps"]), f"rank{self.global_rank}.pt")


class Signals(L.Callback):
    def __init__(self, step: int, name: str = "SIGTERM"):
        self.step, self.name = step, name

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == self.step and not Path("signalled").exists():
            Path("signalled").touch()
            os.kill(os.getpid(), getattr(signal, self.name))


class Studied(Regression):
    """Misbehaves in one way under bf16-mixed, and logs an accuracy that depends on the seed alone."""

    def __init__(self, fault: str = "none", delay: float = 0):
        super().__init__()
        self.fault, self.delay, self.accuracy = fault, delay, 0.8 + 0.1 * random.random()

    def active(self, fault):
        return self.fault == fault and self.trainer.precision == "bf16-mixed"

    def training_step(self, batch, batch_idx):
        if self.active("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.active("raise"):
            raise RuntimeError("planted")
        if self.active("memory"):
            torch.empty(2**50, dtype=torch.uint8, device=self.device)
        if self.active("interrupt") and not Path("signalled").exists():
            Path("signalled").touch()
            os.kill(int(Path("study.pid").read_text()), signal.SIGTERM)
            time.sleep(60)
        return super().training_step(batch, batch_idx) * (torch.nan if self.active("diverge") else 1)

    def validation_step(self, batch, batch_idx):
        self.log("val/acc", self.accuracy - 0.2 * self.active("accuracy"))

    def train_dataloader(self):
        def collate(samples):
            time.sleep(self.delay)
            return torch.utils.data.default_collate(samples)

        return DataLoader(points(192), 16, collate_fn=collate)


class Points(L.LightningDataModule):
    """Nested batches, from a loader that can be restored."""

    def __init__(self, batch_size: int = 16):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return Restorable(list(DataLoader(points(192), self.batch_size)))


class Restorable:
    def __init__(self, batches):
        self.batches, self.next = batches, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.next %= len(self)
        while self.next < len(self):
            self.next += 1
            yield self.batches[self.next - 1]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Graphable(L.LightningModule):
    """Logs in every common way."""

    def __init__(self, optimizer: str = "SGD", one_cycle: bool = False, dropout: float = 0.1):
        super().__init__()
        self.optimizer, self.one_cycle = optimizer, one_cycle
        self.network, self.accuracy = Tiny(10, dropout), MulticlassAccuracy(10)

    def training_step(self, batch, batch_idx):
        logits = self.network(batch[0])
        loss = cross_entropy(logits, batch[1]) / (1 + self.current_epoch)
        self.log("train/batch_acc", self.accuracy(logits, batch[1]))
        self.log("train/acc", self.accuracy, on_step=False, on_epoch=True)
        self.log("train/loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = getattr(torch.optim, self.optimizer)(self.parameters(), lr=0.01)
        if self.one_cycle:  # it changes the momentum on every step too
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=100)
        else:
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Greedy(Regression):
    def training_step(self, batch, batch_idx):
        return torch.empty(2**50, dtype=torch.uint8, device=self.device)
