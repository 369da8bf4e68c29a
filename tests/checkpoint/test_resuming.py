"""`trainer.fit(ckpt_path=...)` ends with the weights of stock Lightning's unbroken run, wherever a hook saved."""

import errno
import random
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, Sampler, WeightedRandomSampler

import harness
from tests.helpers import flat, quiet_trainer
from tests.run.processes import status_of
from tests.test_contract import Images, ThawsLater, Users


class Noisy(Dataset):
    def __init__(self, count=12):
        self.rows, self.noise = torch.linspace(-1, 1, count * 2).view(count, 2), np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * (torch.rand(()) + random.random() + self.noise.random())


class Shuffles(Sampler):
    """In place, so that each epoch's order follows from the last one's."""

    def __init__(self):
        self.groups, self.passes = {"all": list(range(12))}, 0

    def __len__(self):
        return 12

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes + np.random.randint(9)).shuffle(self.groups["all"])
        return iter(self.groups["all"])


class LooksAhead(DataLoader):
    def __iter__(self):
        ready = next(batches := super().__iter__())
        for batch in batches:
            yield ready
            ready = batch
        yield ready


class Slices(DataLoader):
    def __iter__(self):
        for rows in torch.tensor(list(self.batch_sampler.sampler)).split(self.batch_sampler.batch_size):
            yield self.dataset[rows]


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 3, shuffle=True),
    "generator": lambda: DataLoader(Noisy(), 3, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: DataLoader(Noisy(), 3, sampler=WeightedRandomSampler(range(1, 13), 12)),
    "own sampler": lambda: DataLoader(Noisy(), 3, sampler=Shuffles()),
    "own iterator": lambda: LooksAhead(Noisy().rows, 3, shuffle=True),
    "own batches": lambda: Slices(Noisy().rows, 3, shuffle=True),
    "cycled": lambda: [DataLoader(Noisy(), 3, shuffle=True), DataLoader(Noisy(6), 3, shuffle=True)],
    "workers": lambda: DataLoader(Noisy(), 3, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(Noisy().rows, 3, shuffle=True, num_workers=1, persistent_workers=True),
}


class Module(L.LightningModule):
    """Four batches an epoch. Its hooks draw numbers, change the rate, and keep what no checkpoint holds."""

    target = -1

    def __init__(self, loader="shuffled"):
        super().__init__()
        self.loader, self.net = loader, nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.3), nn.Linear(4, 1))

    def on_train_start(self):
        torch.rand(())

    def on_train_epoch_start(self):
        self.target = self.current_epoch
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def training_step(self, batch):
        return (self.net(torch.cat(batch) if isinstance(batch, list) else batch) - self.target).square().mean()

    def validation_step(self, batch):
        self.log("flat", 1.0)

    def train_dataloader(self):
        return LOADERS[self.loader]()

    def val_dataloader(self):
        return DataLoader(Noisy().rows, 12)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "flat"}}


def fit(kind, build=Module, start=None, save=None, callbacks=(), data=None, **options):
    L.seed_everything(0, workers=True, verbose=False)
    saver = [ModelCheckpoint("saved", "{step}", save_top_k=-1, enable_version_counter=False, **save)] if save else []
    options = {"max_epochs": 3, "enable_checkpointing": bool(save), "num_sanity_val_steps": 0} | options
    trainer, module = quiet_trainer(kind, callbacks=[*callbacks, *saver], **options), build()
    trainer.fit(module, data, ckpt_path=start and f"saved/step={start}.ckpt")
    return module


def same(first, second):
    return torch.equal(flat(first.state_dict()), flat(second.state_dict()))


@pytest.mark.parametrize("loader", LOADERS)
def test_a_loader_goes_on_with_the_samples_that_it_had_not_given(loader):
    def build():
        return Module(loader)

    unbroken = fit(L.Trainer, build)
    assert same(fit(harness.Trainer, build, save={"every_n_train_steps": 1}), unbroken)
    for step in (1, 4, 7):
        resumed = fit(harness.Trainer, build, step)
        assert same(resumed, unbroken) and not resumed.trainer.summary["notices"], step


@pytest.mark.parametrize(
    ("save", "options", "steps"),
    [
        ({"save_on_train_epoch_end": True}, {}, (4, 8)),
        ({"save_on_train_epoch_end": True}, {"reload_dataloaders_every_n_epochs": 2}, (4, 8)),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 2}, (6, 8)),
        ({"every_n_train_steps": 1}, {"val_check_interval": 2, "max_steps": 11}, (2, 8, 9)),
        ({"every_n_train_steps": 1}, {"callbacks": [GradientAccumulationScheduler({1: 2})]}, (5,)),
    ],
)
def test_what_was_pending_when_a_hook_saved_is_done_once(save, options, steps):
    unbroken = fit(L.Trainer, **options)
    fit(harness.Trainer, save=save, **options)
    for step in steps:
        resumed = fit(harness.Trainer, start=step, **options)
        assert same(resumed, unbroken), step
        assert (resumed.global_step, resumed.current_epoch) == (unbroken.global_step, unbroken.current_epoch)


def test_a_fine_tuning_schedule_resumes_within_the_epoch_that_thaws():
    unbroken = fit(harness.Trainer, Users, None, {"every_n_train_steps": 4}, [ThawsLater()], Images())
    assert same(fit(harness.Trainer, Users, 8, None, [ThawsLater()], Images()), unbroken)


def test_a_stream_starts_over_with_a_notice(monkeypatch):
    stream = type("Stream", (IterableDataset,), {"__iter__": lambda self: iter(Noisy().rows)})
    monkeypatch.setitem(LOADERS, "shuffled", lambda: DataLoader(stream(), 3))
    fit(harness.Trainer, save={"every_n_train_steps": 2})
    assert "cannot be restored" in fit(harness.Trainer, start=2).trainer.summary["notices"][0]


def test_the_average_is_lightnings_and_is_what_checkpoints_hold():
    expected = fit(L.Trainer, callbacks=[EMAWeightAveraging(decay=0.8)])
    ours = fit(harness.Trainer, save={"every_n_train_steps": 6}, ema=0.8)
    torch.testing.assert_close(ours.state_dict(), expected.state_dict())
    torch.testing.assert_close(torch.load("saved/step=12.ckpt")["state_dict"], ours.state_dict(), rtol=0, atol=0)
    assert same(fit(harness.Trainer, start=6, ema=0.8), ours) and same(fit(harness.Trainer, start=12, ema=0.8), ours)
    assert same(fit(harness.Trainer, start=6), fit(L.Trainer)) and ours.trainer.summary["ema"] == 0.8
    fit(harness.Trainer, ema=0.8, max_steps=5).trainer.save_checkpoint("saved/step=5.ckpt")
    assert same(fit(harness.Trainer, start=5, ema=0.8), ours)
    fit(harness.Trainer, save={"every_n_train_steps": 12, "save_weights_only": True}, ema=0.8)
    torch.testing.assert_close(torch.load("saved/step=12.ckpt")["state_dict"], ours.state_dict(), rtol=0, atol=0)


def test_a_save_that_fails_raises_and_leaves_the_last_one(monkeypatch):
    trainer = fit(harness.Trainer, max_steps=1).trainer
    trainer.save_checkpoint(path := Path("kept/last.ckpt"))
    before = path.read_bytes()

    def fail(value, file):
        file.write(b"half")
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(PermissionError):
        trainer.save_checkpoint(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    assert harness.Trainer(plugins=(own := TorchCheckpointIO())).strategy.checkpoint_io is own


def on_two_ranks():
    options = {"devices": 2, "strategy": "ddp_fork"}
    unbroken = fit(harness.Trainer, save={"every_n_train_steps": 1}, **options)
    assert same(fit(harness.Trainer, start=3, **options), unbroken)


def test_each_rank_goes_on_with_its_own_samples_and_numbers():
    assert status_of(on_two_ranks) == 0


class Unseeded(Sampler):
    def __len__(self):
        return 24

    def __iter__(self):
        return iter(np.random.default_rng().permutation(24))


class UnseededBatches(BatchSampler): ...


@pytest.mark.parametrize(
    ("kind", "batching", "workers", "whole"),
    [
        (DataLoader, BatchSampler, 0, True),
        (DataLoader, BatchSampler, 1, True),
        (DataLoader, UnseededBatches, 0, False),
        (LooksAhead, BatchSampler, 0, True),
        (Slices, BatchSampler, 0, False),
    ],
)
def test_an_order_that_cannot_be_drawn_again_still_makes_a_whole_epoch_or_is_named(kind, batching, workers, whole):
    class Notes(Module):
        def training_step(self, batch):
            seen[self.global_step] = batch[:, 0].int().tolist()
            return super().training_step(batch / 24)

        def train_dataloader(self):
            rows, batches = torch.arange(24.0)[:, None].expand(24, 2), batching(Unseeded(), 4, drop_last=False)
            return kind(rows, batch_sampler=batches, num_workers=workers, persistent_workers=bool(workers))

    seen = {}
    for start in (None, 8, 10):  # the last from what the resumed run saved
        module = fit(harness.Trainer, Notes, start, {"every_n_train_steps": 2}, max_epochs=2)
        said = [each for each in module.trainer.summary["notices"] if "cannot be restored" in each]
        if whole:
            assert sorted(index for step in range(6, 12) for index in seen[step]) == list(range(24))
        assert bool(said) == (not whole and start is not None)
