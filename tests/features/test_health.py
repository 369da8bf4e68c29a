"""Overflows that pass, and runs that diverge."""

import re

import pytest
import torch

from harness.numerics.ranges import BF16, FP16, Range
from tests.helpers import LAST, SUBJECTS, TINY, Spoil, build, cli, flat, run, summary, weights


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
