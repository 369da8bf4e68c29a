"""A mixed or master mode gives stock Lightning's fp32 figure, within its rounding."""

from functools import cache

import lightning as L
import pytest
import torch

import harness
from tests.helpers import fitted, flat
from tests.precision import tasks


def figure(module):
    return module.trainer.callback_metrics["figure"].item()


@cache
def in_fp32(task):
    return figure(fitted(L.Trainer, task, max_epochs=1, num_sanity_val_steps=0))


@pytest.mark.parametrize(
    "precision",
    ["16-mixed", "bf16-master", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("bf16-mixed", "16-master"))],
)
@pytest.mark.parametrize("task", tasks.TASKS)
def test_the_figure_is_fp32s(device, task, precision):
    scale = None if "bf16" in precision else 1024  # a dynamic one skips its first steps
    options = {"precision": precision, "loss_scale": scale, "max_epochs": 1, "num_sanity_val_steps": 0}
    module = fitted(harness.Trainer, task, device, **options)
    assert figure(module) == pytest.approx(in_fp32(task), rel=0.004 if scale else 0.03)
    assert {each.dtype for each in module.state_dict().values() if each.is_floating_point()} == {torch.float32}


@pytest.mark.parametrize("precision", ["16-mixed", "16-master"])
@pytest.mark.parametrize("task", [tasks.Task, tasks.WrapsItsOptimizer, tasks.NeedsAClosure, tasks.StepsItsRawOptimizer])
def test_an_overflow_skips_one_step_and_a_step_without_a_loss_none(device, task, precision):
    class Overflows(task):
        def training_step(self, batch, batch_idx):
            spoilt = (batch[0], batch[1] * 1e9)
            return None if 3 < batch_idx < 15 else super().training_step(spoilt if batch_idx == 3 else batch, batch_idx)

    module = fitted(harness.Trainer, Overflows, device, precision=precision, loss_scale=8, max_epochs=1)
    assert module.trainer.summary["skipped_steps"] == 1
    assert flat(module.parameters()).abs().max() < 10


def test_an_overflow_that_two_optimizers_share_halves_the_scale_once(device):
    class Shared(tasks.StepsItsRawOptimizer):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(*batch) * 1e9)
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[at].parameters(), 0.1) for at in (0, 2)]

    module = fitted(harness.Trainer, Shared, device, precision="16-mixed", max_epochs=1, limit_train_batches=1)
    assert module.trainer.precision_plugin.counters.read().loss_scale == 2**15


@pytest.mark.parametrize("precision", ["16-true", "bf16-true", "64"])
def test_a_module_knows_its_dtype(device, precision):
    class Padded(tasks.Task):
        def loss(self, x, y):
            return super().loss(x + torch.zeros(8, dtype=self.dtype, device=self.device), y)

    module = fitted(harness.Trainer, Padded, device, precision=precision, max_epochs=1)
    assert figure(module) == pytest.approx(in_fp32(tasks.Task), rel=0.05)


@pytest.mark.parametrize(("task", "name"), [(tasks.Dino, "centre"), (tasks.Clip, "scale")])
def test_a_true_mode_keeps_a_named_buffer_or_parameter(device, task, name):
    kept, lost = (
        fitted(harness.Trainer, task, device, precision="bf16-true", keep_fp32=names, max_epochs=1)
        for names in ([name], [])
    )
    assert (figure(kept), figure(lost)) == (pytest.approx(in_fp32(task), rel=0.05), 0)
