"""The Classifier's groups, rates and figures."""

import copy
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

from harness import Classifier
from tests.helpers import TINY, flat, relative_error, run, weights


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


class Sparing(nn.Sequential):
    def __init__(self):
        super().__init__(*network())

    def no_weight_decay(self):
        return {"0.w*", "2.weight"}


def decaying(module, optimizer):
    chosen = {param for group in optimizer.param_groups if group["weight_decay"] for param in group["params"]}
    return {name for name, param in module.network.named_parameters() if param in chosen}


@pytest.mark.parametrize(
    ("decays_all", "today", "earlier"),
    [(True, {"0.bias", "1.weight", "1.bias", "2.bias"}, {"0.weight", "2.weight"}), (False, set(), {"0.weight"})],
)
def test_a_networks_own_rules_for_decay_hold_and_an_earlier_run_keeps_its_groups(decays_all, today, earlier):
    def build():
        return Classifier(Sparing(), 7, weight_decay=0.3, decay_norms_and_biases=decays_all)

    module = build()
    assert decaying(module, module.configure_optimizers()) == today
    module._spared = [] if decays_all else ["2.weight"]
    (first := trainer()).fit(module, batches())
    first.save_checkpoint("old.ckpt")
    torch.save({key: value for key, value in torch.load("old.ckpt").items() if key != "no_weight_decay"}, "old.ckpt")
    (second := trainer(2)).fit(module := build(), batches(), ckpt_path="old.ckpt")
    assert decaying(module, second.optimizers[0]) == today | earlier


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


def test_a_longer_run_follows_its_new_schedule_from_a_peak_that_a_callback_set():
    class SetsPeak(L.Callback):
        def on_fit_start(self, trainer, module):
            trainer.lr_scheduler_configs[0].scheduler.base_lrs = [0.08]

    options = {"lr": 0.5, "schedule": "one_cycle", "warmup": 0}
    (first := trainer(2, callbacks=SetsPeak())).fit(Classifier(network(), 7, **options), batches())
    first.save_checkpoint("last.ckpt")
    (second := trainer(4)).fit(Classifier(network(), 7, **options), batches(), ckpt_path="last.ckpt")
    assert second.logger.values["train/lr"] == pytest.approx([0.04, 0.02])


def test_training_uses_the_rate_that_the_tuner_found():
    module, fitting = Classifier(network(), 7, lr=0.5), trainer()
    found = Tuner(fitting).lr_find(module, batches(), num_training=20).suggestion()
    fitting.fit(module, batches())
    assert fitting.logger.values["train/lr"] == [found] != [0.5]


def test_a_mixed_image_is_as_right_as_the_chosen_class_has_share():
    logits, shares = torch.tensor([[9.0, 0, 0], [0, 9, 0]]), torch.tensor([[0.7, 0.3], [1, 0]])
    module = Classifier(nn.Sequential(nn.PReLU()), 3)
    (fitting := trainer()).fit(module, DataLoader(TensorDataset(logits, shares), 2))
    assert fitting.logger.values["train/acc"] == pytest.approx([0.35])


def test_a_class_for_each_token_is_scored_too():
    torch.manual_seed(0)
    inputs, labels, layer = torch.randn(4, 2, 3), torch.empty(4, 3, dtype=torch.int64), nn.Conv1d(2, 7, 1)
    labels[0], labels[1:] = layer(inputs[0]).argmax(dim=0), layer(inputs[1:]).argmin(dim=1)
    loader = DataLoader(TensorDataset(inputs, labels), 4)
    module, fitting = Classifier(layer, 7), trainer()
    assert fitting.test(module, loader, verbose=False)[0]["test/acc"] == 0.25
    fitting.fit(module, loader)
    assert fitting.logger.values["train/acc"] == [0.25]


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


@pytest.mark.parametrize("optimizer", ["sgd", "fused_adam"])
def test_accumulated_batches_make_the_update_of_one_batch_of_their_samples(optimizer):
    """The epoch's last update has a batch of 8 and one of 4."""
    line = f"fit {TINY} --model tests.memory.test_micro_batches.Flat --data.samples 44 --optimizer {optimizer}"
    line += " --trainer.max_epochs 2"
    whole, added = run(f"{line} --batch_size 32"), run(f"{line} --batch_size 8 --trainer.accumulate_grad_batches 4")
    assert relative_error(flat(weights(added.folder)), flat(weights(whole.folder))) < 1e-5
