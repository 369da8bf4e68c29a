"""Files of every released format still open whole. Those under stored/ are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from harness import MasterWeights
from tests.helpers import ROOT, RUN, SUBJECTS, cli, run, summary, weights

FORMAT_1 = ROOT / "tests" / "stored" / "format_1"
MOVED_MODEL = f"--model {SUBJECTS}:Tiny"


def test_a_stored_run_scores_as_its_summary_says():
    expected = summary(FORMAT_1 / "run")["metrics"]
    metrics = run(f"validate --resume {FORMAT_1 / 'run'} {MOVED_MODEL}").summary["metrics"]
    assert [metrics[tag] for tag in ("val/loss", "val/acc")] == pytest.approx(
        [expected["val/loss"], expected["val/acc"]], rel=1e-3
    )


def test_a_stored_run_resumes_with_its_weights_and_optimizer_state():
    shutil.copytree(FORMAT_1 / "run", RUN)
    done = run(f"fit --resume {RUN} {MOVED_MODEL} --trainer.max_steps 11 --lr 1e-12")
    assert (done.summary["steps"], done.summary["precision"]) == (11, "16-master")
    assert {int(state["step"]) for state in done.trainer.optimizers[0].state.values()} == {11}
    torch.testing.assert_close(weights()["0.weight"], weights(FORMAT_1 / "run")["0.weight"], rtol=0, atol=1e-9)


def test_stored_results_give_their_verdict(capsys):
    (verdict,) = json.loads((FORMAT_1 / "results.json").read_text())["verdicts"]
    assert cli(f"report {FORMAT_1} --out out") == 0
    assert verdict["headline"] in capsys.readouterr().out
    assert len(Path("out/results.csv").read_text().splitlines()) == 1 + 4


def test_a_stored_master_weights_state_loads():
    stored = torch.load(FORMAT_1 / "master_weights.pt", weights_only=True)
    model = nn.Linear(3, 2)
    wrapper = MasterWeights(model, torch.optim.Adam(model.parameters()))
    wrapper.load_state_dict(stored)
    torch.testing.assert_close(wrapper.model_state_dict(), stored["masters"], rtol=0, atol=0)
    torch.testing.assert_close(wrapper.optimizer.state_dict()["state"], stored["optimizer"]["state"], rtol=0, atol=0)
    assert (wrapper.loss_scale, wrapper.skipped_steps) == (stored["scaler"]["scale"], stored["skipped_steps"])


def test_results_with_an_edited_cell_are_refused_rather_than_shown_without_it(capsys):
    results = json.loads((FORMAT_1 / "results.json").read_text())
    results["cells"][1]["cell"]["label"] = "renamed"
    Path("edited.json").write_text(json.dumps(results))
    assert cli("report edited.json") == 2
    assert "Cell 2 in edited.json" in capsys.readouterr().err
