"""harness.Trainer in a user's own script."""

import copy
import json
import pickle
import runpy
import signal
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import harness
from harness.errors import InputError
from tests.graphs import habits
from tests.graphs.conftest import graphs  # noqa: F401 - a fixture
from tests.helpers import ROOT, fitted, flat, quiet_trainer, relative_error
from tests.test_contract import Images, Users


def run_script():
    return runpy.run_path(str(ROOT / "examples/train.py"), run_name="__main__")


def run_notebook():
    names = {"__name__": "__main__"}
    for cell in json.loads((ROOT / "examples/train.ipynb").read_text())["cells"]:
        exec("".join(cell["source"]) if cell["cell_type"] == "code" else "", names)
    assert names["findings"]["advice"]["precision"] == "16-master"
    return names


@pytest.mark.parametrize("example", [run_script, run_notebook])
def test_an_example_learns_in_16_master_and_saves_fp32(example):
    names = example()
    assert (
        names["trainer"].summary["precision"] == "16-master" and names["best"].best_model_score > 0.8
    )  # chance is 0.5
    assert "val_acc" in Path("lightning_logs/version_0/metrics.csv").read_text()
    assert torch.load(names["best"].best_model_path)["state_dict"]["layers.0.weight"].dtype == torch.float32


def test_lightnings_defaults_and_signal_handlers_stay():
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    trainer = harness.Trainer(accelerator="cpu", max_epochs=1)
    trainer.fit(Users(), Images())
    assert (type(trainer.logger), type(trainer.checkpoint_callback)) == (TensorBoardLogger, ModelCheckpoint)
    assert (trainer.precision, trainer.log_every_n_steps, trainer.summary["steps"]) == ("32-true", 50, 6)
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == before


def patches(trainer, module):
    loop = trainer.fit_loop.epoch_loop
    owners = (*module.modules(), trainer.strategy, trainer.precision_plugin, loop, loop.automatic_optimization)
    own = [
        name
        for owner in owners
        for name, value in vars(owner).items()
        if callable(value) and hasattr(type(owner), name)
    ]
    switches = torch.autograd.is_multithreading_enabled(), torch.backends.cudnn.benchmark, torch.get_default_dtype()
    return own, torch.Tensor.register_hook, torch.autocast.__enter__, switches


@pytest.mark.parametrize("fails", [False, True])
def test_calls_come_in_any_order_and_leave_an_ordinary_module(graphs, fails, monkeypatch):  # noqa: F811
    module, data = Users(), Images()
    trainer = quiet_trainer(
        harness.Trainer, graphs, precision="16-master", loss_scale=128, keep_fp32="head", max_epochs=1
    )
    before, start = patches(trainer, module), flat(module.parameters())
    for command in ("test", "predict", "fit", "validate"):
        getattr(trainer, command)(module, datamodule=data)
    trainer.fit_loop.max_epochs = 2
    if fails:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Users, "on_train_epoch_end", lambda self: 1 / 0)
            trainer.fit(module, data)
    else:
        trainer.fit(module, data)
    assert (trainer.summary["status"], trainer.global_step) == ("failed" if fails else "finished", 12)
    assert trainer.summary["replay"]["training"] and patches(trainer, module) == before
    assert not torch.equal(flat(module.parameters()), start)
    images = torch.randn(2, 3, 4, 4)
    outputs = [
        each.cpu().eval()(images) for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)))
    ]
    assert all(torch.equal(each, outputs[0]) and each.dtype == torch.float32 for each in outputs)


def test_a_compiled_module_can_be_copied_meanwhile_and_pickled_afterwards(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **rest: compile_(function, **{"backend": "aot_eager"} | rest)
    )
    ours, stock = (
        fitted(kind, habits.CopiesItsNetwork, max_epochs=2, **options)
        for kind, options in ((harness.Trainer, {"compile": True}), (L.Trainer, {}))
    )
    assert ours.trainer.summary["environment"]["compile"]
    assert relative_error(flat(pickle.loads(pickle.dumps(ours)).parameters()), flat(stock.parameters())) < 1e-5


def test_optimizers_can_be_set_up_anew_during_training(device):
    class StartsOver(habits.Plain):
        def change(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    ours, stock = (fitted(kind, StartsOver, device, max_epochs=2) for kind in (harness.Trainer, L.Trainer))
    assert relative_error(flat(ours.parameters()), flat(stock.parameters())) < 1e-5


def test_channels_last_reaches_layers_built_in_setup_and_is_undone():
    class Late(Users):
        def __init__(self):
            super().__init__()
            self.backbone = None

        def setup(self, stage):
            self.backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten())

        def on_train_start(self):
            self.converted = not self.backbone[0].weight.is_contiguous()

    quiet_trainer(harness.Trainer, channels_last=True, max_steps=2).fit(module := Late(), Images())
    assert module.converted and module.backbone[0].weight.is_contiguous()


def test_tf32_set_in_the_newer_way_is_recorded(graphs, request):  # noqa: F811
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    summary = fitted(harness.Trainer, habits.Plain, graphs, max_steps=5).trainer.summary
    assert summary["environment"]["tf32"]["matmul"] == (graphs == "cuda") and summary["replay"]["training"]


def test_messages_name_arguments():
    with pytest.raises(InputError, match='precision="32"'):
        lbfgs = {"configure_optimizers": lambda self: torch.optim.LBFGS(self.parameters())}
        fitted(harness.Trainer, type("Lbfgs", (habits.Plain,), lbfgs), precision="16-mixed", max_steps=1)


def test_a_precision_plugin_of_the_users_takes_charge():
    trainer = quiet_trainer(harness.Trainer, plugins=MixedPrecision("bf16-mixed", "cpu"), max_steps=2)
    trainer.fit(habits.Plain())
    assert trainer.summary["precision"] == "bf16-mixed" and "takes charge" in trainer.summary["notices"][0]
