import json
import shlex
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import harness
from harness.errors import Diverged
from tests.helpers import LAST, RUN, SUBJECTS, TINY, build, cli, fitted, flat, run, weights
from tests.precision import tasks


@pytest.mark.parametrize("precision", ["16-master"])
def test_diagnose_names_planted_faults_and_its_advice_makes_the_model_train(device, precision, capsys):
    model = f"--model {SUBJECTS}:Planted"
    assert cli(f"diagnose {model} --precision {precision} --out found", device) == 0
    advice = shlex.split(capsys.readouterr().out.partition("Train with: ")[2].splitlines()[0])
    layers = {layer["name"]: layer for layer in json.loads(Path("found/results.json").read_text())["layers"]}
    assert "activations overflow" in layers["loud"]["problems"] and "gradients underflow" in layers["faint"]["problems"]
    assert layers["loud"]["activation"]["fp16"]["overflowing"] > 0.5 < layers["faint"]["weight_grad"]["fp16"]["flushed"]
    assert not layers["last"]["problems"] and Path("found/histograms.png").read_bytes().startswith(b"\x89PNG")
    assert cli(f"fit {model} --precision {precision}", device) == 3
    start = build(f"fit {model}").module.faint.weight.detach()
    partly = run(f"fit {model} --precision {precision} --keep_fp32 loud quiet --trainer.max_steps 9", device=device)
    assert torch.equal(weights(partly.folder)["faint.weight"], start)
    advised, full = (run(f"fit {model} {flags}", device=device) for flags in (shlex.join(advice), "--precision 32"))
    assert advised.summary["metrics"]["val/loss"] < min(0.3, 2 * full.summary["metrics"]["val/loss"])
    assert (weights(advised.folder)["faint.weight"] - start).abs().max() > 0.05


def test_diagnose_reads_a_checkpoint_and_changes_nothing():
    run(f"fit {TINY} --precision 16-master --trainer.max_steps 9 --lr 0.3")
    before = LAST.read_bytes()
    assert cli(f"diagnose --resume {RUN} --steps 2") == 0
    findings = json.loads(Path("lightning_logs/diagnose_0/results.json").read_text())
    assert np.isclose(findings["layers"][0]["weight"]["largest"], weights()["0.weight"].abs().max())
    assert (findings["batches"], findings["advice"]["keep_fp32"], LAST.read_bytes()) == (2, [], before)


def in_other_units(error):
    cents = error * 400
    return (cents * cents).mean() / 400**2


class InTheLoss(tasks.Task):
    def loss(self, x, y):
        return in_other_units(self.net(x) - 1) * 0.1 + mse_loss(self.net(x), y)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x):
        keys = self.project(x) * 300
        masked = (keys @ keys.T).masked_fill(torch.eye(len(x), dtype=torch.bool, device=x.device), -torch.inf)
        return x + (masked / 300**2).softmax(1) @ x


class InAForward(tasks.Task):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(Scores(), tasks.mlp())


class InAProductOfTheLoss(tasks.Task):
    def loss(self, x, y):
        error = (self.net(x) - y) * 300
        return (error.T @ error).float().trace() / 300**2 / error.numel()


class WithoutASign(tasks.Task):
    def loss(self, x, y):
        output = self.net(x)
        return mse_loss(output, y) + (1e5 / ((output * 0 + 300) * 300)).mean()


@pytest.mark.parametrize(
    ("task", "operation", "line", "advised"),
    [
        (InTheLoss, "mul", "cents * cents", ("16-mixed", ["net.2"])),
        (InAForward, "mm", "keys @ keys.T", ("16-mixed", ["net.0"])),
        (InAProductOfTheLoss, "mm", "error.T @ error", ("bf16-mixed", [])),
        (WithoutASign, "mul", "(output * 0 + 300) * 300", ("16-mixed", ["net.2"])),
    ],
)
def test_an_overflow_is_found_by_operation_and_line_and_the_advice_trains(
    device, task, operation, line, advised, capsys
):
    module = task()
    before = flat(module.parameters())
    found = harness.diagnose(module, accelerator=device, steps=2, out="found")
    assert found == json.loads(Path("found/results.json").read_text())
    assert torch.equal(flat(module.parameters()), before)
    modes = {each["precision"]: each for each in found["modes"]}
    site = modes["16-mixed"]["site"]
    assert site["operation"] == operation and site["source"].startswith(__file__) and line in site["source"]
    assert not modes["bf16-mixed"]["problem"] and 1e-4 < modes["bf16-mixed"]["gradient_error"] < 0.1
    verdict, advice = capsys.readouterr().out.splitlines()[:2]
    assert "not safe" in verdict and line in verdict and f'precision="{advised[0]}"' in advice
    settings = {name: found["advice"][name] for name in ("precision", "keep_fp32")}
    assert tuple(settings.values()) == advised
    ours, stock = fitted(harness.Trainer, task, device, max_epochs=3, **settings), fitted(L.Trainer, task, max_epochs=3)
    assert ours.trainer.callback_metrics["figure"].item() == pytest.approx(
        stock.trainer.callback_metrics["figure"].item(), rel=0.1
    )
    if task is InAForward:  # in the others the gradients are finite, so the weights still move
        with pytest.raises(Diverged):
            fitted(harness.Trainer, task, device, max_epochs=3, precision="16-mixed")


def test_distances_are_those_of_a_plain_loop():
    module, (x, y) = tasks.Task(), next(iter(tasks.Task().train_dataloader()))
    figures = []
    for half in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            loss = module.loss(x, y)
        figures.append((loss.detach().double(), flat(torch.autograd.grad(loss, list(module.parameters())))))
    loss_error, gradient_error = (
        ((half - full).norm() / full.norm()).item() for full, half in zip(*figures, strict=True)
    )
    found = harness.diagnose(module, accelerator="cpu", steps=1, verbose=False)
    (bf16,) = (each for each in found["modes"] if each["precision"] == "bf16-mixed")
    assert [bf16[f"{name}_error"] for name in ("loss", "gradient", "update")] == pytest.approx(
        [loss_error, gradient_error, gradient_error], rel=0.05
    )
    assert found["verdict"] == "16-mixed follows fp32 on these steps."


class Chaotic(tasks.Task):
    def loss(self, x, y):
        return (300 * self.net(x)).sin().mean() / 10 + super().loss(x, y)


class TinySteps(tasks.Task):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


@pytest.mark.parametrize(("task", "blamed"), [(Chaotic, False), (TinySteps, True)])
def test_half_weights_are_blamed_only_for_what_the_mixed_mode_does_not_lose_too(task, blamed, capsys):
    L.seed_everything(0)
    found = harness.diagnose(task(), accelerator="cpu")
    (true,) = (each for each in found["modes"] if each["precision"] == "16-true")
    assert not true["problem"] and true["update_error"] > 0.25
    out, err = capsys.readouterr()
    (row,) = (line for line in out.splitlines() if line.startswith("16-true"))
    assert ("round much of the update away" in row) == blamed == ("Rounding grows" not in out)
    assert "7/7" in err


@pytest.mark.parametrize("verbose", [True, False])
def test_progress_shows_before_the_first_step(verbose, capsys):
    shown = []

    class Watching(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch):
            shown.append(capsys.readouterr().err)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    harness.diagnose(
        Watching(), torch.utils.data.DataLoader(torch.ones(1, 2)), accelerator="cpu", steps=1, verbose=verbose
    )
    surveying, in_fp32 = shown[:2]
    assert ("Surveying" in surveying, "Trying" in in_fp32) == (verbose, verbose)
