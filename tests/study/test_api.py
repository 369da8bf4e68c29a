"""`harness.compare`, with classes that no other process can import."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader

from harness.errors import InputError
from harness.study.api import compare
from harness.study.identity import digest
from tests import subjects

BRIEF = {"accelerator": "cpu", "precision": 32, "repeats": 1, "max_epochs": 2, "out": "out"}


def logging(tag, from_epoch=0):
    class Local(subjects.Regression):
        def validation_step(self, batch, batch_idx):
            if self.current_epoch >= from_epoch:
                self.log(tag or "val/fid", 0.75)

    return Local


def test_auto_finds_the_metric_stops_when_decided_and_returns_what_it_saves():
    study = compare(logging("val_acc"), **BRIEF | {"precision": [32, "bf16"], "repeats": "auto", "max_epochs": 1})
    assert study == json.loads(Path("out/results.json").read_text()) and len(study["cells"]) == 6
    assert study["verdicts"][0]["headline"].startswith("bf16-mixed is safe: val_acc stays within")
    assert study["cells"][0]["data"]["samples"] == {"train": 192, "val": 37}


def test_a_missing_metric_stops_the_study_and_a_late_one_is_waited_for():
    with pytest.raises(InputError, match=r"no metric with a usual name.*val_thing"):
        compare(logging("val_thing"), **BRIEF)
    assert not Path("out").exists()
    assert compare(logging(None, from_epoch=1), metric="val/fid", **BRIEF)["cells"][0]["figures"]["metric"] == 0.75


def test_an_instance_is_copied_and_another_cannot_continue_its_study():
    module = subjects.Regression()
    before = module.first.weight.clone()
    assert compare(module, **BRIEF)["cells"][0]["status"] == "finished"
    assert torch.equal(module.first.weight, before)
    with pytest.raises(InputError, match=r"other settings \(the contents of Regression\). Choose another out"):
        compare(subjects.Regression(), **BRIEF)
    module.lock = threading.Lock()
    with pytest.raises(InputError, match="Pass a class or a function"):
        compare(module, **BRIEF)


def test_loaders_and_callbacks_train_as_they_do_in_stock_lightning():
    module = subjects.Regression()
    train, val = DataLoader(module.train_dataloader().dataset, 24), module.val_dataloader()
    given = {"max_epochs": 5, "callbacks": EarlyStopping("val/loss", min_delta=9, patience=1)}
    study = compare(module, train, val_dataloaders=val, **BRIEF | given)
    trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **given)
    trainer.fit(module, train, val)
    assert study["cells"][0]["figures"]["metric"] == pytest.approx(trainer.callback_metrics["val/loss"].item())
    assert study["cells"][0]["curve"][-1][0] == trainer.global_step == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "val/thing"}, 'Pass goal="max" or goal="min"'),
        ({"max_repeats": 4}, 'max_repeats applies to repeats="auto"'),
        ({"model_args": {"body": torch.nn.ReLU()}}, "model.body cannot take a Python object"),
        ({"data": "synthetic", "train_dataloaders": [1]}, "only one of"),
        ({"model": subjects.Regression(), "lr": [0.1, 0.2]}, "Pass its class"),
    ],
)
def test_refusals_name_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        compare(**{"model": subjects.Regression} | arguments)


def test_a_digest_follows_code_and_contents_and_not_where_they_were_defined():
    def define(filename, factor=2, weight=1.0):
        namespace = {"__name__": "__main__", "torch": torch, "WEIGHT": torch.tensor([weight])}
        source = f"class Net(torch.nn.Module):\n  def forward(self, x): return super().forward(x) * {factor} * WEIGHT"
        exec(compile(source, filename, "exec"), namespace)
        return digest(namespace["Net"])

    assert define("cell 1") == define("cell 7")
    assert len({define("cell 1"), define("cell 1", factor=3), define("cell 1", weight=2.0)}) == 3


SCRIPT = """
import os, time
from pathlib import Path
from harness.study.api import compare
from tests import subjects

class Slow(subjects.Regression):
    def training_step(self, batch, batch_idx):
        if self.first.weight.element_size() == 8:
            Path("cell.partial").write_text(str(os.getpid()))
            Path("cell.partial").rename("cell.pid")
            time.sleep(60)
        return super().training_step(batch, batch_idx)

with open("starts", "a") as starts:
    starts.write("x")
compare(Slow, precision=[32, 64], repeats=1, steps=2, accelerator="cpu", out="out")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_script_without_a_main_guard_runs_once_and_its_cell_dies_with_it():
    Path("script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, "script.py"]) as script:
        while script.poll() is None and not Path("cell.pid").exists():
            time.sleep(0.05)
        cell = psutil.Process(int(Path("cell.pid").read_text()))
        script.kill()
    cell.wait(20)
    assert Path("starts").read_text() == "x"
    assert [
        (result["status"], result["metric"]) for result in json.loads(Path("out/results.json").read_text())["cells"]
    ] == [("finished", "val/loss")]
