"""On a GPU, replayed and eager training agree."""

import os
import warnings

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import harness
from harness.callbacks import cadence
from tests import subjects
from tests.graphs import habits
from tests.helpers import ROOT, SUBJECTS, Losses, Spoil, curve, flat, quiet_trainer, relative_error, run, weights

pytestmark = pytest.mark.gpu
BUILT_IN = "fit --batch_size 32 --data.samples 200 --trainer.max_epochs 6 --trainer.benchmark false"
GRAPHABLE = (
    f"fit --model {SUBJECTS}:Graphable --data.image_size 8 --data.samples 200 --batch_size 16 --trainer.max_epochs 3"
)


def both_ways(line, *observers, tolerance=1e-3, tags=("train/loss",)):
    if "master" in line and "adam " in line and "clip" in line:
        tolerance = 0.03  # the norm of half gradients is summed in another order, and Adam magnifies the last bit
    runs, losses = [], [Losses(), Losses()]
    for graphed, watcher in zip(("false", "true"), losses, strict=True):
        options = f"--cuda_graph {graphed} --trainer.log_every_n_steps 3"
        runs.append(run(f"{line} {options}", watcher, *observers, device="cuda"))
    eager, graph = runs
    assert (eager.summary["environment"]["cuda_graph"], graph.summary["environment"]["cuda_graph"]) == (False, True)
    for key in ("steps", "skipped_steps"):
        assert graph.summary[key] == eager.summary[key]
    assert losses[1].values == pytest.approx(losses[0].values, rel=tolerance, abs=1e-5, nan_ok=True)
    for tag in tags:
        expected, actual = (torch.tensor(curve(tag, done.folder)) for done in runs)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=1e-5, equal_nan=True)
    moves = [flat(done.module.parameters()) - losses[0].first_weights for done in runs]
    assert relative_error(moves[1], moves[0]) < tolerance
    assert relative_error(*(flat(weights(done.folder)) for done in runs)) < tolerance
    return graph


@pytest.mark.parametrize("precision", ["16-mixed", "16-master"])
@pytest.mark.parametrize(
    "case",
    [
        "--model.schedule one_cycle",
        "--trainer.gradient_clip_val 0.05",
        "--trainer.gradient_clip_val 0.001 --trainer.gradient_clip_algorithm value",
        "--trainer.accumulate_grad_batches 3 --trainer.val_check_interval 2 --trainer.max_epochs 9",
        "--model vgg16 --trainer.val_check_interval 3",
        "--optimizer fused_adam --model.schedule cosine --trainer.gradient_clip_val 0.05",
    ],
)
def test_built_in_models(precision, case):
    """Every case has a short last batch, validation in between, and overflows on the first step and in a replay."""
    done = both_ways(f"{BUILT_IN} --precision {precision} {case}", Spoil(0, 15), tags=("train/loss", "val/loss"))
    assert done.summary["skipped_steps"] >= 2
    assert done.summary["replay"]["whole_step"] == ("accumulate" not in case)


@pytest.mark.parametrize(
    "case",
    [
        *(f"--precision {precision}" for precision in ("32", "64", "bf16-mixed", "bf16-master", "16-true")),
        "--precision 16-mixed --optimizer adamw --lr 0.0009765625",
        "--precision 16-master --optimizer adam --lr 0.0009765625 --trainer.gradient_clip_val 0.05",
        "--precision 16-master --optimizer torch.optim.RMSprop --lr 1e-4",
    ],
)
def test_other_modes_and_optimizers(case):
    both_ways(f"{BUILT_IN} {case}", Spoil(0, 15))


def test_compiled_and_graphed():
    done = both_ways(f"{BUILT_IN} --precision 16-master --compile true", Spoil(15), tolerance=0.02)
    assert done.summary["environment"]["compile"]


class ForbidWaits(L.Callback):
    """Between these steps any wait for the device is an error, except on logging steps."""

    def __init__(self, first, last):
        self.steps = range(first, last)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        quiet = trainer.global_step in self.steps and not cadence.logging_due(trainer)
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error" if quiet else "default")


@pytest.fixture(autouse=True)
def waits_allowed_again():
    yield
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("case", ["--precision 16-mixed", "--precision 16-master --optimizer adamw --cuda_graph false"])
def test_no_wait_for_the_device_between_logging_steps(case):
    line = "fit --model vgg16 --batch_size 16 --data.samples 256 --data.flip true --model.schedule cosine"
    line += " --trainer.max_steps 60 --trainer.limit_val_batches 0 --trainer.enable_checkpointing false"
    done = run(
        f"{line} --trainer.benchmark false --trainer.gradient_clip_val 1 {case}", ForbidWaits(9, 59), device="cuda"
    )
    assert done.summary["steps"] == 60


@pytest.mark.parametrize("precision", ["32", "16-master"])
def test_a_users_progress_bar_and_logged_numbers_do_not_wait(precision):
    class Logs(habits.Plain):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log_dict({"loss": loss, "number": 1.5}, prog_bar=True)
            return loss

    trainer = quiet_trainer(
        harness.Trainer, "cuda", precision=precision, max_epochs=1, enable_progress_bar=True, limit_val_batches=0
    )
    trainer.callbacks.append(ForbidWaits(9, 23))
    trainer.fit(Logs(), DataLoader([[each.cuda() for each in batch] for batch in habits.batches(24)], None))
    assert trainer.summary["replay"]["update"] and trainer.summary["optimizers"] == ["SGD(one pass)"]
    assert trainer.progress_bar_metrics["loss"] == trainer.callback_metrics["loss"].item()


@pytest.mark.parametrize(
    "case",
    [
        "--precision 16-mixed --channels_last true",
        "--precision 16-master --model.optimizer AdamW --trainer.accumulate_grad_batches 2 --data.samples 500",
        "--precision 16-mixed --model.one_cycle true",
        "--precision 32 --model.optimizer RMSprop",
        "--precision 16-mixed --compile true --model.dropout 0",
    ],
)
def test_a_users_module_keeps_its_logs_and_metrics(case):
    tags = ("train/loss_step", "train/loss_epoch", "train/acc", "train/batch_acc")
    done = both_ways(f"{GRAPHABLE} {case}", tags=tags, tolerance=5e-3)
    subjects.Graphable().load_state_dict(weights(done.folder))


@pytest.mark.parametrize("precision", ["32", "16-master"])
def test_the_examples(precision):
    sorter = f"fit --model {ROOT}/examples/transformer.py:Sorter --lr 0.001953125 --trainer.max_steps 20"
    both_ways(f"{sorter} --precision {precision}", tolerance=0.02)
    gan = f"fit --model {ROOT}/examples/gan.py:RingGan --lr 0.0009765625 --precision {precision} --trainer.max_steps 60"
    eager, graph = (run(f"{gan} --cuda_graph {graphed}", device="cuda") for graphed in ("false", "true"))
    assert (graph.summary["steps"], graph.summary["environment"]["cuda_graph"]) == (60, True)
    assert relative_error(flat(weights(graph.folder)), flat(weights(eager.folder))) < 1e-3


@pytest.mark.parametrize("case", ["--precision 16-mixed", "--precision 16-master --optimizer adamw --lr 0.0009765625"])
def test_a_graphed_run_resumes_within_rounding(case):
    line = f"{BUILT_IN} --data.flip true --data.shift 2 {case}"
    losses = Losses()
    whole = run(f"{line} --trainer.max_steps 30", losses, device="cuda")
    first = run(f"{line} --trainer.max_steps 12", device="cuda")
    second = run(f"fit --resume {first.folder} --trainer.max_steps 30", device="cuda")
    assert second.summary["environment"]["cuda_graph"]
    assert relative_error(*(flat(weights(done.folder)) - losses.first_weights for done in (second, whole))) < 1e-3


@pytest.mark.real_data
def test_the_recipe_learns_cifar10():
    done = run(f"fit --config vgg16_cifar10 --data {os.environ['HARNESS_TEST_CIFAR']}", device="cuda")
    assert done.summary["metrics"]["test/acc"] > 0.89
