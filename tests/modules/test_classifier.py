"""The Classifier's groups, rates and figures."""

import copy
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

from harness import Classifier


class Logged(Logger):
    name, version = "logged", 0

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        for tag, value in metrics.items():
            self.values.setdefault(tag, []).append(value)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 9), nn.BatchNorm1d(9), nn.Linear(9, 7))


def batches(count=16):
    inputs = torch.randn(count, 7, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(inputs, torch.arange(count) % 7), 16)


def trainer(steps=1, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    return L.Trainer(accelerator="cpu", max_steps=steps, logger=Logged(), log_every_n_steps=1, **quiet, **options)


@pytest.mark.parametrize("scale", [0.1, 0])
def test_the_backbone_has_its_own_rate_and_norms_and_biases_do_not_decay(scale):
    module = Classifier(network(), 7, lr=0.5, weight_decay=0.3, backbone_lr_scale=scale, decay_norms_and_biases=False)
    trainer().fit(module, batches())
    plain, (inputs, labels) = network(), next(iter(batches()))
    nn.functional.cross_entropy(plain(inputs), labels).backward()
    for name, before in plain.named_parameters():
        rate, decay = 0.5 * (1 if name.startswith("2.") else scale), 0.3 * (name in ("0.weight", "2.weight"))
        torch.testing.assert_close(module.network.get_parameter(name), before - rate * (before.grad + decay * before))


def test_a_resumed_run_follows_todays_rate_in_every_group():
    options = {"backbone_lr_scale": 0.1, "schedule": "one_cycle", "warmup": 0}
    (first := trainer(2)).fit(Classifier(network(), 7, lr=0.5, **options), batches())
    first.save_checkpoint("last.ckpt")
    (second := trainer(4)).fit(Classifier(network(), 7, lr=0.2, **options), batches(), ckpt_path="last.ckpt")
    assert first.logger.values["train/lr"] + second.logger.values["train/lr"] == pytest.approx([0.5, 0.25, 0.1, 0.05])
    assert second.lr_scheduler_configs[0].scheduler.base_lrs == pytest.approx([0.2, 0.02])


@pytest.mark.parametrize(("resumed_with", "expected"), [(0.5, 0.007), (0.2, 0.2)])
def test_a_rate_that_a_callback_set_stays_unless_lr_changes(resumed_with, expected):
    class SetsRate(L.Callback):
        def on_fit_start(self, trainer, module):
            trainer.optimizers[0].param_groups[0]["lr"] = 0.007

    (first := trainer(callbacks=SetsRate())).fit(Classifier(network(), 7, lr=0.5), batches())
    first.save_checkpoint("last.ckpt")
    (second := trainer(2)).fit(Classifier(network(), 7, lr=resumed_with), batches(), ckpt_path="last.ckpt")
    assert first.logger.values["train/lr"] + second.logger.values["train/lr"] == [0.007, expected]


def test_training_accuracy_and_top_5_are_right():
    inputs, labels = batches(40).dataset.tensors
    module, fitting = Classifier(network(), 7), trainer()
    fitting.fit(module, batches(40))
    right = network()(inputs[:16]).argmax(dim=1) == labels[:16]
    assert fitting.logger.values["train/acc"] == [right.float().mean()]
    (result,) = fitting.test(module, batches(40), verbose=False)
    lowest_two = module.eval()(inputs).argsort(dim=1)[:, :2]
    assert result["test/top5"] == pytest.approx((lowest_two != labels[:, None]).all(dim=1).float().mean()) != 1


def test_a_subclass_still_gets_the_loss_from_training_step():
    class Doubles(Classifier):
        def training_step(self, batch, batch_idx):
            return 2 * super().training_step(batch, batch_idx)

    doubled, plain = Doubles(network(), 7, lr=0.1), Classifier(network(), 7, lr=0.2)
    for module in (doubled, plain):
        trainer().fit(module, batches())
    torch.testing.assert_close(doubled.state_dict(), plain.state_dict())


def test_it_loads_when_nested_copied_or_pickled():
    source = AveragedModel(Classifier("simple_cnn"))
    for make in (copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))):
        target = make(AveragedModel(Classifier("simple_cnn")))
        target.load_state_dict(source.state_dict())
        torch.testing.assert_close(target.module.network.state_dict(), source.module.network.state_dict())
