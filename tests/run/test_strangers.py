"""Someone else's checkpoint names code. The user is told what is imported, or imports none of it."""

import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import LAST, SUBJECTS, TINY, cli, run

HELPER = """
import sys, lightning, torch
print("helper ran", file=sys.stderr)
class X(torch.optim.SGD): ...
class Data(lightning.LightningDataModule): ...
class Layer(torch.nn.Identity): ...
"""


@pytest.fixture
def doctored(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("theirs").mkdir()
    Path("theirs/helper.py").write_text(HELPER)
    run(f"fit {TINY} --trainer.max_steps 1")

    def doctor(**settings):
        checkpoint = torch.load(LAST)
        checkpoint["harness"]["config"] |= {"import_path": "theirs", **settings}
        torch.save(checkpoint, "theirs.ckpt")

    yield doctor
    sys.modules.pop("helper", None)


@pytest.mark.parametrize(
    ("command", "settings"),
    [("test", {"optimizer": "helper.X"}), ("fit", {"data.transform": "theirs/helper.py:Layer"})],
)
def test_a_file_is_named_before_it_runs(doctored, command, settings, capsys):
    doctored(**settings)
    assert cli(f"{command} --ckpt_path theirs.ckpt") == 0
    said = capsys.readouterr().err
    assert said.index(f"Importing {Path('theirs/helper.py').resolve()}") < said.index("helper ran")


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"model.optimizer": "helper.X", "data.transform": "theirs/helper.py:Layer"}, 0),
        ({"optimizer": "helper.X"}, 0),
        ({"trainer.callbacks": [{"class_path": "helper.X"}], "init_from": "x"}, 0),
        ({"model.optimizer_args": {"x": "torch.relu", "y": "torch.nn.functional.gelu"}}, 0),
        ({"model.optimizer_args": {"x": "torch.load"}}, 2),
        ({"data": "theirs/helper.py:Data"}, 2),
        ({"data": "theirs.helper.Data"}, 2),
        ({"model.optimizer_args": {"x": {"class_path": "theirs.helper.Layer"}}}, 2),
        ({"model.optimizer_args": {"x": {"class_path": "subprocess.Popen"}}}, 2),
    ],
)
def test_with_the_model_given_nothing_stored_is_imported(doctored, settings, status, capsys):
    doctored(**settings)
    assert cli(f"test --ckpt_path theirs.ckpt --model {SUBJECTS}:Tiny") == status
    said = capsys.readouterr().err
    assert "helper ran" not in said and ("no stored code is run" in said) == bool(status)
