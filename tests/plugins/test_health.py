"""Overflows that pass, runs that diverge, and `diagnose`."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.numerics.ranges import BF16, FP16, Range
from tests.helpers import LAST, RUN, SUBJECTS, TINY, Spoil, build, cli, flat, run, summary, weights


@pytest.mark.parametrize("precision", ["32", "16-mixed", "16-master", "bf16-true"])
def test_a_passing_overflow_leaves_batchnorm_untouched(device, precision):
    line = f"fit {TINY} --precision {precision} --loss_scale 64 --model.dropout 0"
    before, after = (
        run(f"{line} --trainer.max_steps 3", device=device),
        build(f"{line} --trainer.max_steps 6", device=device),
    )

    class Check(Spoil):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 4:
                self.variance = module.network[1].running_var.cpu().clone()

    after.trainer.callbacks.append(check := Check(3))
    assert after.execute()["skipped_steps"] == 1
    torch.testing.assert_close(check.variance, weights(before.folder)["1.running_var"])
    assert flat(weights(after.folder)).isfinite().all()
    assert "1 step(s) had infinite or NaN gradients" in after.summary["notices"][-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.fault input --precision 32", "loss was infinite or NaN.*starts in the input.*'first'"),
        ("--model.fault forward --precision 16-mixed", r"forward pass, in the output of 'middle' \(Saboteur\)"),
        ("--model.fault forward --precision bf16-true", "forward pass, in the output of 'middle'"),
        ("--model.fault backward --precision 16-master", "loss scale collapsed.*backward pass of 'middle'"),
        (
            "--model.fault backward --precision 16-mixed --loss_scale 8",
            "overflowed on the last.*backward pass of 'middle'",
        ),
        ("--model.fault weights --precision 64", "the weight 'last.bias'"),
    ],
)
def test_divergence_stops_with_status_3_and_keeps_the_last_good_checkpoint(device, options, message, capsys):
    assert cli(f"fit --model {SUBJECTS}:GoesBad {options} --trainer.max_epochs 20", device) == 3
    assert re.search(message, capsys.readouterr().err)
    assert summary()["status"] == "diverged" and summary()["steps"] <= 50
    assert torch.load(LAST, weights_only=True)["global_step"] == 12
    assert flat(weights()).isfinite().all()


def test_a_run_that_blows_up_by_itself_is_not_reported_as_finished():
    assert cli(f"fit --model {SUBJECTS}:Regression --lr 1e20 --trainer.max_steps 3") == 3


def test_finite_gradients_with_an_infinite_norm_are_named_as_such(capsys):
    assert cli(f"fit {TINY} --data.std 1e-22 --model.norm false --trainer.max_steps 20") == 3
    assert "every gradient is finite, but their norm is beyond fp32" in capsys.readouterr().err


def test_shares_agree_with_real_casts():
    values = torch.randn(20_000, generator=torch.Generator().manual_seed(0)) * 2.0 ** torch.linspace(-40, 25, 20_000)
    seen = Range()
    seen.add(torch.cat([values, torch.zeros(99)]))
    for scale in (1, 1024):
        cast = (values * scale).half()
        assert seen.flushed(FP16, scale) == pytest.approx((cast == 0).float().mean().item(), abs=1e-3)
        assert seen.overflowing(FP16, scale) == pytest.approx(cast.isinf().float().mean().item(), abs=1e-3)
    assert seen.flushed(BF16) == seen.overflowing(BF16) == 0
    least, greatest = seen.safe_scales()
    errors = [
        ((values * 2.0**at).half().double() / 2.0**at - values).norm() / values.norm()
        for at in (least - 2, least, greatest)
    ]
    assert errors[0] > 0.01 > max(errors[1:])
    assert (values * 2.0 ** (greatest + 1)).half().isinf().any()


@pytest.mark.parametrize("precision", ["16-mixed", "16-master"])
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
