"""harness.Trainer wherever Lightning's is used."""

import inspect
import os
import pickle
import sys
import threading
import warnings
from collections import UserList
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import harness
from harness.callbacks import StepTimer
from harness.internals import patching
from harness.notices import notice
from tests.helpers import fitted, flat, quiet_trainer, relative_error
from tests.run.processes import status_of
from tests.subjects import GoesBad, Regression, points

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def test_the_signature_has_all_of_lightnings_arguments_and_defaults(monkeypatch):
    ours = inspect.signature(harness.Trainer).parameters
    for name, theirs in inspect.signature(L.Trainer).parameters.items():
        assert ours[name].default == theirs.default and ours[name].annotation is not inspect.Parameter.empty
    monkeypatch.setenv("PL_TRAINER_MAX_EPOCHS", "7")
    assert harness.Trainer(**QUIET).max_epochs == 7


def test_lists_may_be_of_another_kind_as_hydras_are():
    timer = L.pytorch.callbacks.Timer()
    lists = {"callbacks": UserList([timer]), "plugins": UserList(), "keep_fp32": UserList(["norm"])}
    assert timer in fitted(harness.Trainer, Regression, precision="bf16-true", max_steps=1, **lists).trainer.callbacks


class Habits:
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.lr, self.net = lr, nn.Sequential(nn.Linear(8, 4), nn.Dropout(0.1), nn.Linear(4, 2))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := nn.functional.mse_loss(self.net(batch[0]), batch[1]))
        return loss

    def train_dataloader(self):
        return DataLoader(points(32), 4, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def in_own_process(test):
    """A run of the command line makes `pytorch_lightning` a name for the other package, in its process."""
    assert status_of(test) == 0


def module_of(package):
    globals()["Module"] = type("Module", (Habits, package.LightningModule), {"__module__": __name__})
    return globals()["Module"]


class Subclass(harness.Trainer):
    def fit(self, *args, **kwargs):
        self.was_called = True
        super().fit(*args, **kwargs)


def scripts_of_either_package():
    for package in map(import_module, ("pytorch_lightning", "lightning.pytorch")):
        kind, cli, tuner = module_of(package), import_module(".cli", package.__name__), package.tuner.Tuner
        expected = flat(fitted(package.Trainer, kind, max_epochs=2).parameters())
        objects = {
            "callbacks": [package.callbacks.Timer(), StepTimer()],
            "logger": package.loggers.CSVLogger("."),
            "strategy": package.strategies.SingleDeviceStrategy(),
        }
        for trainer, options in ((harness.Trainer, {}), (harness.Trainer, objects), (Subclass, {})):
            module = fitted(trainer, kind, max_epochs=2, **options)
            assert torch.equal(flat(module.parameters()), expected) and module.trainer.summary["timing"]
            assert isinstance(module.trainer, trainer) and isinstance(module.trainer, package.Trainer)
        assert module.trainer.was_called
        master = fitted(
            harness.Trainer, kind, precision="bf16-master", ema=0.5, max_epochs=2, enable_checkpointing=True
        )
        assert torch.equal(
            flat(torch.load(master.trainer.checkpoint_callback.best_model_path)["state_dict"]),
            flat(master.parameters()),
        )
        with pytest.raises(harness.Diverged):
            fitted(harness.Trainer, lambda: kind(1e30), max_epochs=2)  # noqa: B023

        rates = []
        for trainer in (package.Trainer, harness.Trainer):
            L.seed_everything(0, verbose=False)
            tuner(quiet_trainer(trainer)).lr_find(
                module := kind(), num_training=14, early_stop_threshold=None, max_lr=0.1
            )
            rates.append(module.lr)
        assert rates[0] == rates[1] != 0.1

        sys.argv[1:] = []
        words = ["fit", "--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=loss", "--trainer.ema=0.5"]
        words += [
            f"--trainer.callbacks+={package.__name__}.callbacks.ModelSummary",
            "--trainer.strategy={class_path: SingleDeviceStrategy}",
        ]
        words += ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
        trainer = cli.LightningCLI(kind, trainer_class=harness.Trainer, args=words).trainer
        assert (trainer.early_stopping_callback.monitor, trainer.summary["steps"], trainer.ema) == ("loss", 8, 0.5)

        unused = harness.Trainer(callbacks=package.callbacks.Timer(), max_steps=2, **QUIET)
        (copy := pickle.loads(pickle.dumps(unused))).fit(kind())
        assert copy.summary["steps"] == 2


def test_scripts_of_either_package():
    in_own_process(scripts_of_either_package)


def forked_workers():
    options = {"devices": 2, "strategy": "ddp_fork", "max_epochs": 2}
    pickled = pickle.dumps(quiet_trainer(harness.Trainer, precision="bf16-master", ema=0.99, **options))
    patching._mixed.cache_clear()  # as under ddp_spawn, whose workers have none of the mixed classes yet
    trainer = pickle.loads(pickled)
    trainer.fit(module := Regression())
    trainer.validate(module, verbose=False)
    summary = trainer.summary
    assert (summary["steps"], summary["command"], summary["environment"]["devices"]) == (12, "validate", 2)
    assert {"train/loss", "val/loss"} <= summary["metrics"].keys() and "first step's" in summary["notices"][0]
    trainer = quiet_trainer(harness.Trainer, **options)
    with pytest.raises(harness.Diverged):
        trainer.fit(GoesBad("weights", at=3))
    assert trainer.summary["status"] == "diverged" and trainer.summary["steps"] >= 3


def test_the_summary_and_divergence_come_back_from_workers():
    in_own_process(forked_workers)


def everything_shared():
    modules = [
        each
        for name, each in sys.modules.copy().items()
        if name.startswith(("lightning.", "torch.autograd", "torch.nn.modules", "torch.amp", "torch.optim.optimizer"))
    ]
    owners = [
        *modules,
        torch.Tensor,
        *(each for module in modules for each in vars(module).values() if isinstance(each, type)),
    ]
    code = {
        (id(owner), name): each
        for owner in owners
        for name, each in vars(owner).items()
        if callable(each) or isinstance(each, property)
    }
    return code, (list(warnings.filters), dict(os.environ), torch.backends.cudnn.benchmark, torch.get_default_dtype())


def test_fits_that_overlap_keep_their_own_notices_and_leave_nothing_behind():
    began, ended = [threading.Event(), threading.Event()], threading.Event()

    def fit(number, wait_for):
        def pause(*_):
            began[number].set()
            assert wait_for.wait(60)
            notice(f"From {number}.")

        callback = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=pause)
        trainer = harness.Trainer(precision="bf16-master", max_steps=2, callbacks=callback, **QUIET)
        trainer.fit(Regression())
        return trainer.summary["notices"]

    fit(0, began[0])  # whatever is imported on first use
    began[0].clear()
    code, settings = everything_shared()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(fit, 0, began[1])
        began[0].wait(60)
        second = pool.submit(fit, 1, ended)
        first.add_done_callback(lambda _: ended.set())
        assert (first.result(), second.result()) == (["From 0."], ["From 1."])
    now, settings_now = everything_shared()
    assert [key for key in code if now.get(key) is not code[key]] == [] and settings_now == settings
    assert not any("master" in str(each[1]) for each in warnings.filters)


class StepsThroughTheScaler(Regression):
    """As code that was written for Lightning's GradScaler does."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.scales = False, []

    def training_step(self, batch, batch_idx):
        scaler, optimizer = self.trainer.precision_plugin.scaler, self.optimizers()
        optimizer.zero_grad()
        loss = super().training_step(batch, batch_idx)
        if scaler is None:
            loss.backward()
            return optimizer.step()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return self.scales.append(scaler.get_scale())


def test_the_scaler_is_there_where_lightning_has_one(device):
    stock = fitted(L.Trainer, StepsThroughTheScaler, device, max_steps=6, precision="bf16-mixed")
    moved = flat(stock.state_dict()) - flat(stock.start)
    for options in ({"precision": "bf16-mixed"}, {"precision": "16-mixed", "loss_scale": 64}):
        ours = fitted(harness.Trainer, StepsThroughTheScaler, device, max_steps=6, **options)
        assert ours.scales == [64] * 6 * ("loss_scale" in options)
        assert relative_error(flat(ours.state_dict()) - flat(ours.start), moved) < 0.05
