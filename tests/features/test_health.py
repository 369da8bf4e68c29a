"""Overflows that pass, and runs that diverge."""

import gc
import re
import weakref

import lightning as L
import pytest
import torch
from timm.optim import Lion
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import harness
from harness.numerics.survey import BF16, FP16, Range
from tests.helpers import LAST, SUBJECTS, TINY, Spoil, build, cli, fitted, flat, run, summary, weights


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
    assert "1 step(s) had infinite or NaN gradients" in " ".join(after.summary["notices"])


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


class Scores(L.LightningModule):
    """Three classes of 48 rows in batches of 4. The batches that `unlabelled` names have no targets."""

    def __init__(self, unlabelled=(), mean=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        self.unlabelled, self.mean = unlabelled, mean

    def scores(self, rows):
        return self.net(rows)

    def training_step(self, batch, batch_idx):
        labels = batch[1].masked_fill(batch[2], -100)
        if self.mean:  # 0 / 0 reaches the gradients too
            return (cross_entropy(self.scores(batch[0]), batch[1], reduction="none") * ~batch[2]).sum() / (
                ~batch[2]
            ).sum()
        return cross_entropy(self.scores(batch[0]), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    def train_dataloader(self):
        rows = torch.randn(48, 5, generator=torch.Generator().manual_seed(0))
        hidden = torch.tensor([row // 4 in self.unlabelled for row in range(48)])
        return DataLoader(TensorDataset(rows, rows[:, :3].argmax(1), hidden), 4)


class Masked(Scores):
    def __init__(self, trained):
        super().__init__()
        self.mask = nn.Parameter(torch.tensor([0, 0, 0, -torch.inf]), requires_grad=trained)
        self.unset = nn.Parameter(torch.full([2], torch.nan), requires_grad=trained)

    def scores(self, rows):
        return nn.functional.pad(self.net(rows), (0, 1)) + self.mask


class Steep(Scores):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.net[3].bias[0] * self.slope * self.slope


class SignSGD(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    def step(self, closure=lambda: None):
        closure()
        for param in self.param_groups[0]["params"]:
            param.data -= 0.01 * param.grad.sign()


class Signs(Steep):
    def configure_optimizers(self):
        return SignSGD(self.parameters())


BY_VALUE = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
HEALTHY = {
    "frozen mask": (lambda: Masked(False), {}),
    "trained mask": (lambda: Masked(True), {}),
    "unlabelled batches": (lambda: Scores([2, 3, 4, 5, 10, 11]), {}),
    "huge gradients, clipped by value": (lambda: Steep(1e14), BY_VALUE),
    "infinite gradients, clipped by value": (lambda: Steep(1e30), BY_VALUE),
    "infinite gradients, of which only the sign counts": (lambda: Signs(1e30), {}),
    "huge gradients, clipped by norm": (lambda: Steep(1e14), {"gradient_clip_val": 1}),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_what_stock_lightning_trains_is_not_called_diverged(device, case):
    module, options = HEALTHY[case]
    options = options | {"max_epochs": 2, "enable_checkpointing": True}
    ours, stock = (fitted(kind, module, device, **options) for kind in (harness.Trainer, L.Trainer))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), equal_nan=True)
    assert ours.trainer.summary["skipped_steps"] == 0
    assert torch.load(ours.trainer.checkpoint_callback.best_model_path)["global_step"] == 24


@pytest.mark.parametrize("precision", ["32", "16-mixed"])
def test_a_stretch_of_bad_batches_is_skipped_and_looking_into_it_leaves_no_trace(device, precision):
    options = {"precision": precision, "max_epochs": 2, "log_every_n_steps": 1}
    watched, unwatched = (
        fitted(harness.Trainer, lambda: Scores([2, 3, 4, 5, 9, 10, 11], mean=True), device, health_checks=on, **options)
        for on in (True, False)
    )
    assert watched.trainer.summary["skipped_steps"] == unwatched.trainer.summary["skipped_steps"] >= 14
    torch.testing.assert_close(watched.state_dict(), unwatched.state_dict(), rtol=0, atol=0)


def test_a_sign_optimizer_forgets_a_passing_infinity_and_still_skips_nan():
    class Once(Steep):
        def configure_optimizers(self):
            return Lion(self.parameters(), 0.01)

        def on_train_batch_start(self, batch, batch_idx):
            self.slope = {2: 1e30, 5: torch.nan}.get(batch_idx, 0)

    trainer = fitted(harness.Trainer, lambda: Once(0), max_epochs=1).trainer
    assert trainer.summary["skipped_steps"] == 1
    assert flat(state["exp_avg"] for state in trainer.optimizers[0].state.values()).abs().max() < 1


def test_no_earlier_batch_stays_on_the_device(device):
    class Counts(Scores):
        def on_train_batch_start(self, batch, batch_idx):
            batches.append(weakref.ref(batch[0]))

        def on_train_epoch_end(self):
            gc.collect()
            self.kept = [number for number, each in enumerate(batches[:-1]) if each() is not None]

    batches = []
    assert fitted(harness.Trainer, Counts, device, max_epochs=1, cuda_graph=False).kept == []


def test_weights_that_blow_up_raise_a_public_error_unless_the_checks_are_off():
    class BlowsUp(Scores):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 10:
                self.net[3].weight.data.fill_(3e38)

    with pytest.raises(harness.Diverged, match="loss was infinite or NaN"):
        fitted(harness.Trainer, BlowsUp, max_epochs=1)
    summary = fitted(harness.Trainer, BlowsUp, max_epochs=1, health_checks=False).trainer.summary
    assert (summary["status"], summary["steps"], summary["skipped_steps"]) == ("finished", 12, 2)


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
