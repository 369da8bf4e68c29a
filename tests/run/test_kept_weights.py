"""The weights that a run reports are those that it keeps: averages, the best ones, and early stops."""

import shutil

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging

from harness.run.folder import BEST_CHECKPOINT
from tests.helpers import LAST, RUN, SUBJECTS, TINY, build, cli, curve, flat, run, summary, weights
from tests.run.subjects import OWN
from tests.run.test_resume import assert_same_checkpoint

SWA = "StochasticWeightAveraging --trainer.callbacks.swa_lrs 0.01 --trainer.callbacks.swa_epoch_start 2"
EMA = "EMAWeightAveraging --trainer.callbacks.decay 0.9"
SIGNAL = "--trainer.callbacks+ tests.subjects.Signals --trainer.callbacks.step"


def assert_reproduced(done):
    for command, tag in (("test", "test/loss"), ("validate", "val/loss")):
        assert run(f"{command} --resume {done.folder}").summary["metrics"][tag] == done.summary["metrics"][tag]


@pytest.mark.parametrize("model", ["Averaged", "Shrinks"])
def test_weights_replaced_when_training_ends_are_the_saved_ones(model):
    done = run(f"fit --model {OWN}.{model} --trainer.max_epochs 3 --test_after_fit true")
    assert torch.equal(flat(weights()), flat(done.module.state_dict()))
    assert_reproduced(done)


def test_a_longer_run_goes_on_from_the_weights_before_they_were_replaced():
    run(f"fit --model {OWN}.Shrinks --trainer.max_epochs 1")
    run(f"fit --resume {RUN} --trainer.max_epochs 2")
    assert_same_checkpoint(RUN, run(f"fit --model {OWN}.Shrinks --trainer.max_epochs 2").folder)


@pytest.mark.parametrize(
    ("averaging", "step"),
    [
        (f"--trainer.callbacks+ {SWA}", 16),
        (f"--trainer.callbacks+ {EMA} --precision 16-master", 9),
        ("--ema 0.9 --precision 16-master", 9),
        ("--ema 0.9 --precision bf16-true", 20),
    ],
)
def test_an_average_survives_a_stop(averaging, step):
    line = f"fit {TINY} --trainer.max_epochs 3 --test_after_fit true {averaging}"
    assert cli(f"{line} {SIGNAL} {step}") == 143
    resumed, whole = run(f"fit --resume {RUN}"), run(line)
    assert_same_checkpoint(RUN, whole.folder)
    assert resumed.summary["metrics"]["test/loss"] == whole.summary["metrics"]["test/loss"]
    assert_reproduced(resumed)


@pytest.mark.parametrize(
    "model", [f"{TINY} --model.dropout 0", f"--model {OWN}.Follower", f"--model {SUBJECTS}:ClipsByHand"]
)
def test_ema_is_lightnings_average(model, device):
    line = f"fit {model} --trainer.max_steps 30"
    ours = run(f"{line} --ema 0.9", device=device)
    theirs = build(f"{line} --cuda_graph false", device=device)
    theirs.trainer.callbacks.append(EMAWeightAveraging(decay=0.9))
    theirs.execute()
    found, expected = weights(), weights(theirs.folder)
    assert found.pop("mask", torch.tensor([-torch.inf]))[-1] == -torch.inf
    expected.pop("mask", None)
    torch.testing.assert_close(
        flat(found), flat(expected), rtol=1e-3 if device == "cuda" else 1e-5, atol=1e-4 if device == "cuda" else 1e-6
    )
    assert ours.summary["metrics"]["val/loss"] == pytest.approx(theirs.summary["metrics"]["val/loss"], rel=1e-3)
    assert device == "cpu" or ours.summary["environment"]["cuda_graph"]


def test_ema_moves_by_less_than_half_precision_could_and_says_when_it_is_stale():
    line = f"fit --model {SUBJECTS}:Regression --precision bf16-true --ema 0.9999 --trainer.max_steps"
    first, later = (run(f"{line} {steps}") for steps in (1, 12))
    moved = (weights(later.folder)["last.weight"] - weights(first.folder)["last.weight"]).abs()
    assert moved.dtype == torch.float32 and 0 < moved.median() < 2e-4
    assert "100% of the average is still the first step's" in later.summary["notices"][0]


BEST = f"fit --model {OWN}.Scripted --monitor val_acc --patience 3 --test_after_fit true --trainer.max_epochs 9"


def test_the_best_weights_are_tested_predicted_with_and_named(capsys):
    assert cli(BEST) == 0
    assert "best at step 24 (val_acc 0.5)" in (printed := capsys.readouterr().out) and "stopped early" in printed
    assert (summary()["steps"], summary()["stopped_early"], summary()["best"]["step"]) == (60, True, 24)
    assert (summary()["metrics"]["test/step"], summary()["metrics"]["val_acc"], weights()["steps"]) == (24, 0.5, 60)
    assert [value for _, value in curve("val_acc")] == pytest.approx([0.1, 0.5, 0.4, 0.5, 0.2])
    tested = run(f"test --resume {RUN}").summary
    assert tested["metrics"]["test/step"] == 24 and any(
        "best weights, from step 24" in text for text in tested["notices"]
    )
    assert torch.load(run(f"predict --resume {RUN}").predictions)[0] == 24
    assert run(f"test --ckpt_path {LAST}").summary["metrics"]["test/step"] == 60


def test_the_best_is_kept_without_checkpoints_and_may_be_the_last_steps():
    assert run(f"{BEST} --trainer.enable_checkpointing false").summary["metrics"]["test/step"] == 24
    assert not (RUN / "checkpoints").exists()
    assert run(f"{BEST} --patience 9 --trainer.max_steps 80").summary["metrics"]["test/step"] == 80


def test_a_tag_of_training_can_be_monitored():
    done = run(f"fit --model {SUBJECTS}:Regression --monitor train/loss --trainer.max_steps 17").summary
    assert (done["best"]["step"], done["best"]["value"]) == (17, done["metrics"]["train/loss"])


def test_patience_is_the_same_after_a_kill_that_left_the_best_ahead():
    run(f"{BEST} --trainer.max_epochs 1")
    shutil.copy(run(BEST).folder / BEST_CHECKPOINT, RUN / BEST_CHECKPOINT)
    resumed = run(f"fit --resume {RUN} --trainer.max_epochs 9").summary
    assert (resumed["steps"], resumed["best"]["step"]) == (60, 24)


@pytest.mark.parametrize(
    "stopper",
    [
        "--monitor val_acc --patience 3",
        "--trainer.callbacks EarlyStopping --trainer.callbacks.monitor val_acc --trainer.callbacks.mode max",
    ],
)
def test_a_run_that_stopped_early_goes_on_only_if_asked(stopper):
    run(f"fit --model {OWN}.Scripted {stopper} --trainer.max_epochs 9")
    before = LAST.read_bytes()
    for _ in ("finished", "killed before its summary"):
        assert any("Nothing left to do" in text for text in run(f"fit --resume {RUN}").summary["notices"])
        assert LAST.read_bytes() == before and summary()["stopped_early"]
        (RUN / "summary.json").unlink()
    assert run(f"fit --resume {RUN} --trainer.max_epochs 10").summary["steps"] > 72
