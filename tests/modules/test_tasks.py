"""Each task's loss and metrics, against torch's and scikit-learn's."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from harness import Classifier, Trainer
from harness.errors import InputError
from harness.modules.scorecard import Answers
from tests.helpers import quiet_trainer
from tests.run.processes import on_ranks

reference = pytest.importorskip("sklearn.metrics")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")


def expected_metrics(task, labels, scores):
    if task == "regression":
        measures = {"mae": "mean_absolute_error", "rmse": "root_mean_squared_error", "r2": "r2_score"}
        return {tag: getattr(reference, name)(labels, scores) for tag, name in measures.items()}
    if task == "multi_label":
        found = {
            "map": reference.average_precision_score(labels, scores),
            "auroc": reference.roc_auc_score(labels, scores),
        }
        return found | {"f1": reference.f1_score(labels, scores >= 0.5, average="macro")}
    choices = scores.argmax(axis=1)
    return {
        "acc": reference.accuracy_score(labels, choices),
        "balanced_acc": reference.balanced_accuracy_score(labels, choices),
        "f1": reference.f1_score(labels, choices, average="macro"),
        "auroc": np.mean([reference.roc_auc_score(labels == each, scores[:, each]) for each in np.unique(labels)]),
    }


def samples(task, count=49):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    noisy = inputs + torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    labels = {
        "single_label": noisy[:, :3].argmax(dim=1),
        "multi_label": (noisy > 0.5).long(),
        "regression": noisy / 999,
    }
    return inputs, labels[task]


def loader(*columns):
    return DataLoader(TensorDataset(*columns), 8)


@pytest.mark.parametrize("devices", [{}, {"devices": 2, "strategy": "ddp_fork"}], ids=["one", "two"])
@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_metrics_agree_with_scikit_learn(task, devices):
    inputs, labels = samples(task)
    module = Classifier(nn.PReLU(init=1.0), 4, task=task, target_scale=[(0.0, 1e-3)] * 4)
    (found,) = quiet_trainer(Trainer, **devices).test(module, loader(inputs, labels), verbose=False)
    scores = {"single_label": inputs.softmax(dim=1), "multi_label": inputs.sigmoid(), "regression": inputs / 1000}[task]
    expected = expected_metrics(task, labels.numpy(), scores.numpy()) | {"beats_constant": 1}
    assert {tag: found[f"test/{tag}"] for tag in expected} == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(module.predict_step(inputs), scores)


def trained_by_hand(inputs, labels, loss):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((layer := nn.Linear(4, 4)).parameters(), 0.01, 0.9)
    for batch, targets in loader(inputs, labels):
        optimizer.zero_grad()
        loss(layer(batch), targets).backward()
        optimizer.step()
    return layer.state_dict()


def trained(inputs, labels, precision="32", **options):
    scale = None if precision == "32" else 64
    torch.manual_seed(0)
    module = Classifier(nn.Linear(4, 4), 4, **options)
    (trainer := quiet_trainer(Trainer, max_epochs=1, precision=precision, loss_scale=scale)).fit(
        module, loader(inputs, labels)
    )
    return module, trainer


def one_hot_but_the_last():
    inputs, classes = samples("single_label", 48)
    (labels := nn.functional.one_hot(classes, 4))[-1] = torch.tensor([1, 0, 0, 1])
    return inputs, labels


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_every_step_trains_a_sigmoid_for_each_label_even_if_only_the_last_row_is_multi_hot(dtype):
    inputs, labels = one_hot_but_the_last()
    module, trainer = trained(inputs, labels.to(dtype))
    torch.testing.assert_close(module.state_dict(), trained_by_hand(inputs, labels.float(), nn.BCEWithLogitsLoss()))
    trainer.save_checkpoint("last.ckpt")
    (scores, *_) = trainer.predict(Classifier(nn.Linear(4, 4), 4), loader(inputs), ckpt_path="last.ckpt")
    torch.testing.assert_close(scores, module(inputs[:8]).sigmoid())


@pytest.mark.parametrize(("count", "task"), [(40, "single_label"), (48, "multi_label")])
def test_looking_ahead_finds_the_task_and_changes_no_draw(count, task, device):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            inputs, labels = super().__getitem__(index)
            return inputs + torch.randn(4), labels

    def weights(task):
        torch.manual_seed(0)
        shuffled = DataLoader(Noisy(inputs[:count], labels[:count].float()), 8, True, generator=torch.Generator())
        quiet_trainer(Trainer, device, max_epochs=8).fit(module := Classifier(nn.Linear(4, 4), 4, task=task), shuffled)
        return module.state_dict()

    inputs, labels = one_hot_but_the_last()
    torch.testing.assert_close(weights(None), weights(task), rtol=0, atol=0)


class Stream(IterableDataset):
    """The last rank's first row is multi-hot, or else the stream's last."""

    def __iter__(self):
        inputs, labels = one_hot_but_the_last()
        is_reversed = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
        return zip(inputs, labels.flip(0) if is_reversed else labels, strict=True)


def trains_as_if_told(rank):
    def weights(task):
        torch.manual_seed(0)
        trainer = quiet_trainer(Trainer, max_steps=2, devices=2)
        trainer.fit(module := Classifier(nn.Linear(4, 4), 4, task=task), DataLoader(Stream(), 8))
        return module.state_dict()

    torch.testing.assert_close(weights(None), weights("multi_label"), rtol=0, atol=0)


def test_ranks_agree_on_the_task():
    assert on_ranks(trains_as_if_told, 2) == [0, 0]


@pytest.mark.parametrize("late", ["in a stream", "in validation"])
def test_a_multi_hot_row_that_comes_too_late_stops_the_run(late):
    inputs, labels = one_hot_but_the_last()
    loaders = (
        [DataLoader(Stream(), 8)] if "stream" in late else [loader(inputs[:8], labels[:8]), loader(inputs, labels)]
    )
    with pytest.raises(InputError, match="Start a new run with task=multi_label"):
        quiet_trainer(Trainer, max_epochs=1).fit(Classifier(nn.Linear(4, 4), 4), *loaders)


def test_zeros_and_ones_that_may_be_a_class_for_each_token_are_asked_about():
    tokens = loader(torch.randn(8, 3, 5), torch.ones(8, 5).long())
    with pytest.raises(InputError, match="task is unclear"):
        quiet_trainer(Trainer, max_steps=1).fit(Classifier(nn.Conv1d(3, 2, 1)), tokens)
    quiet_trainer(Trainer, max_steps=1).fit(module := Classifier(nn.Conv1d(3, 2, 1), 2), tokens)
    assert module.task == "single_label"


@pytest.mark.parametrize(("precision", "tolerance"), [("32", 1e-5), ("16-master", 2e-3), ("16-true", 4e-3)])
def test_numbers_are_learnt_in_standard_units_and_never_rounded(precision, tolerance):
    inputs, standard = samples("regression")[0], samples("regression")[1] * 999
    module, _ = trained(inputs, 3e5 + 1e3 * standard, precision, task="regression", target_scale=[(3e5, 1e3)] * 4)
    expected = trained_by_hand(inputs, standard, nn.functional.mse_loss)
    torch.testing.assert_close(module.state_dict(), expected, atol=tolerance, rtol=0, check_dtype=False)


def test_numbers_are_never_guessed():
    for labels in (torch.rand(49), 5 * torch.rand(49, 4)):
        with pytest.raises(InputError, match="task=regression"):
            trained(samples("regression")[0], labels)


def beats_constant(labels, choices):
    return Answers("single_label", np.array(labels), np.array(choices), None, None).beats_constant()


def test_only_a_gain_beyond_chance_beats_a_constant_answer():
    labels = [0] * 80 + [1] * 20
    assert not beats_constant(labels, [0] * 100) and not beats_constant(labels, [0] * 99 + [1])
    assert beats_constant(labels, [0] * 55 + [1] * 45)  # less accurate, but it finds the rare class
    assert beats_constant([0, 1], [0, 1]) and not beats_constant([0, 0], [0, 0])
    random, lucky = np.random.default_rng(0), []
    for _ in range(100):
        marks, scores = (random.random((60, 3)) < 0.3).astype(float), random.random((60, 3))
        lucky.append([beats_constant(*random.integers(0, 4, (2, 60)))])
        lucky[-1] += [
            Answers(task, marks, scores, None, scores).beats_constant() for task in ("multi_label", "regression")
        ]
    assert np.mean(lucky, axis=0).max() <= 0.08


def test_copies_are_no_further_evidence():
    random, units, lucky = np.random.default_rng(0), np.repeat(np.arange(40), 6), []
    for _ in range(200):
        labels, choices = random.integers(0, 4, (2, 40))
        lucky.append(Answers("single_label", labels[units], choices[units], None, None, units).beats_constant())
        assert lucky[-1] == beats_constant(labels, choices)
    assert 0 < sum(lucky) <= 16
    numbers = random.random((9, 1))
    assert not Answers("regression", numbers, numbers + 0.01, None, numbers + 0.01, np.zeros(9, int)).beats_constant()
