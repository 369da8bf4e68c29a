"""Users' modules, loaders and callbacks for the tests of runs."""

import os
import signal
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.subjects import Regression, points

OWN = __name__


class Tested(Regression):
    """Tests on its validation set."""

    __test__ = False

    def test_step(self, batch, batch_idx):
        self.log("test/loss", nn.functional.mse_loss(self(batch[0]), batch[1]))

    def test_dataloader(self):
        return self.val_dataloader()


class Averaged(Tested):
    def configure_callbacks(self):
        return L.pytorch.callbacks.StochasticWeightAveraging(swa_lrs=0.01, swa_epoch_start=2, annealing_epochs=1)


class Shrinks(Tested):
    def on_train_end(self):
        self.last.weight.data /= 2


class Scripted(Tested):
    """Its score at each epoch's end is fixed, and it carries the step in its weights."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))

    def on_train_batch_end(self, *_):
        self.steps += 1

    def validation_step(self, batch, batch_idx):
        scores = {12: 0.1, 24: 0.5, 36: 0.4, 48: 0.5, 60: 0.2, 72: 0.7, 80: 0.9}
        self.log("val_acc", scores.get(int(self.steps), 0.0))

    def test_step(self, batch, batch_idx):
        self.log("test/step", self.steps.float())

    def predict_step(self, batch):
        return self.steps

    def predict_dataloader(self):
        return DataLoader(points(1))


class Follower(Regression):
    """Has a mask of infinities, and rebinds a buffer and a frozen weight on every step."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.register_buffer("centre", torch.zeros(8))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def training_step(self, batch, batch_idx):
        self.centre = 0.5 * self.centre + batch[0].mean(0)
        self.teacher.data = 0.5 * self.teacher.data + self.last.bias.detach()
        return super().training_step(batch, batch_idx)


class Wrapper(Regression):
    def __init__(self):
        super().__init__()
        del self.first, self.norm, self.last

    def setup(self, stage):
        self.model = nn.ModuleDict({"first": nn.Linear(8, 16), "last": nn.Linear(16, 2), "extra": nn.Linear(3, 3)})

    def forward(self, inputs):
        return self.model["last"](self.model["first"](inputs))


class Gathers(Regression):
    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append(batch[0])

    def on_validation_epoch_end(self):
        self.log("val/count", float(self.all_gather(torch.cat(self.outputs)).shape[:2].numel()))


class Chatty(Regression):
    def training_step(self, batch, batch_idx):
        self.logger.log_metrics({"stepless": batch_idx // 2})
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val_psnr", 30.0)
        self.log("sharpness", 2.0)


class WithWorkers(Regression):
    def train_dataloader(self):
        return DataLoader(points(192), 4, num_workers=2)


class _Overstated(IterableDataset):
    def __len__(self):
        return 192

    def __iter__(self):
        return iter(points(80))


class EndsShort(Regression):
    def train_dataloader(self):
        return DataLoader(_Overstated(), 16)


class Reshuffled(L.LightningDataModule):
    def __init__(self, ends_late: bool):
        super().__init__()
        self.ends_late = ends_late

    def train_dataloader(self):
        return _Reshuffling(list(DataLoader(points(192), 16)), self.ends_late)


class _Reshuffling:
    """With `ends_late` it does as torchdata's: restored after its last batch, it first ends that epoch."""

    def __init__(self, batches, ends_late):
        self.batches, self.ends_late, self.given, self.restored = batches, ends_late, 0, False

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        restored, self.restored = self.restored, False
        epoch, done = divmod(self.given, len(self))
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(epoch))
        for index in order[done:] if done or not (restored and self.ends_late) else ():
            self.given += 1
            yield self.batches[index]

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given, self.restored = state["given"], True


class At(L.Callback):
    """Does something before the batches of these steps."""

    def __init__(self, **actions):
        self.actions = {int(step.removeprefix("step")): action for step, action in actions.items()}

    def on_train_batch_start(self, trainer, *_):
        self.actions.get(trainer.global_step, lambda: None)()


class Warns(L.Callback):
    """Sends the last rank a signal, as the cluster would, in a job's first attempt."""

    def __init__(self, step: int, name: str = "SIGUSR1"):
        self.step, self.name = step, name

    def on_train_batch_start(self, trainer, *_):
        last = trainer.global_rank == trainer.world_size - 1
        if last and trainer.global_step == self.step and not Path("warned").exists():
            Path("warned").touch()
            os.kill(os.getpid(), getattr(signal, self.name))
