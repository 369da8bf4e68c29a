"""`--init_from`."""

import argparse
import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import AttributeDict
from safetensors.torch import save_file

from harness.errors import InputError
from tests.helpers import LAST, RUN, SUBJECTS, TINY, run, weights
from tests.run.subjects import OWN
from tests.subjects import Regression

STILL = "--lr 1e-30 --trainer.max_steps 1"


class Announces:
    def __reduce__(self):
        return shutil.copyfile, (__file__, "ran")


def test_a_run_gives_its_weights_but_for_a_head_of_another_size():
    run(f"fit {TINY} --trainer.max_steps 5")
    done = run(f"fit {TINY} {STILL} --model.num_classes 6 --seed_everything 1 --precision 16-master --init_from {RUN}")
    assert torch.equal(weights(done.folder)["0.weight"], weights()["0.weight"]) and done.summary["steps"] == 1
    assert done.summary["init_from"]["other_shape"] == ["6.weight", "6.bias"]
    assert any("Of another shape, so new: 6.weight, 6.bias." in text for text in done.summary["notices"])
    with pytest.raises(InputError, match="starts a new run"):
        run(f"fit --resume {RUN} --init_from {done.folder}")
    LAST.unlink()
    assert run(f"fit --resume {done.folder} --trainer.max_steps 2").summary["init_from"] is None


@pytest.mark.parametrize("form", ["safetensors", "plain", "legacy", "parallel", "training"])
def test_anyones_file_fills_a_network_inside_a_module_and_runs_no_code(form):
    state, name = Regression().state_dict(), "weights.safetensors" if form == "safetensors" else "weights.pth"
    extras = {
        "args": argparse.Namespace(lr=1),
        "cfg": AttributeDict(a=1),
        "mean": [np.ones(3), deque([1])],
        "evil": Announces(),
    }
    if form == "safetensors":
        save_file(state, name)
    else:
        wrapped = {f"module._orig_mod.{key}": value for key, value in state.items()}
        content = {"parallel": wrapped, "training": extras | {"model": state, "loss": torch.tensor(1.0)}}
        torch.save(content.get(form, state), name, _use_new_zipfile_serialization=form != "legacy")
    done = run(f"fit --model {OWN}.Wrapper --trainer.max_steps 1 --trainer.gradient_clip_val 1e-30 --init_from {name}")
    assert torch.equal(weights()["model.first.weight"], state["first.weight"]) and not Path("ran").exists()
    account = done.summary["init_from"]
    assert (account["loaded"], account["missing"]) == (4, ["model.extra.weight", "model.extra.bias"])
    assert [key.rpartition("norm.")[2] for key in account["unused"]] == ["bias", "weight"]


def test_weights_that_do_not_fit_at_all_are_refused_and_leave_no_folder():
    torch.save({"conv.weight": torch.ones(3, 3)}, "other.pt")
    with pytest.raises(InputError, match=r"No weight in .*other\.pt fits.*conv\.weight.*first\.weight"):
        run(f"fit --model {SUBJECTS}:Regression --init_from other.pt")
    assert not Path("lightning_logs").exists()
