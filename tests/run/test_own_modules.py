"""Users' modules, unedited, on one process and on two."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import subjects
from tests.helpers import ROOT, RUN, SUBJECTS, TINY, build, cli, flat, relative_error, run, start, summary, weights
from tests.run.processes import ended, srun


@pytest.mark.parametrize("precision", ["32", "16-mixed", "bf16-mixed", "16-master"])
def test_the_examples_train(device, precision):
    sorter = run(
        f"fit --model {ROOT}/examples/transformer.py:Sorter --precision {precision} --trainer.max_steps 40",
        device=device,
    )
    assert sorter.summary["metrics"]["val/token_acc"] > 0.5  # untrained, about 0.1
    gan = run(
        f"fit --model {ROOT}/examples/gan.py:RingGan --precision {precision} --trainer.max_steps 256", device=device
    )
    assert gan.summary["metrics"]["val/radius_error"] < 1.2  # untrained, about 1.9


def test_a_plain_network_takes_flags_and_the_class_count_and_loads_its_checkpoint():
    run(f"fit {TINY} --model.num_classes 6 --model.norm false --model.label_smoothing 0.1 --trainer.max_steps 1")
    subjects.Tiny(6, norm=False).load_state_dict(weights())
    assert len(summary()["data"]["classes"]) == 6


def test_a_module_written_for_pytorch_lightning_with_odd_arguments():
    Path("parts").mkdir()
    Path("parts/sibling.py").write_text("WIDTH = 3")
    Path("parts/random.py").write_text(
        "import pathlib, torch, pytorch_lightning as pl\n"
        "from sibling import WIDTH\n"
        "class Old(pl.LightningModule):\n"
        "    def __init__(self, size, activation: torch.nn.Module, learning_rate=0.1, home=pathlib.Path('x')):\n"
        "        super().__init__(); self.save_hyperparameters(); self.layer = torch.nn.Linear(WIDTH, size)\n"
        "    def training_step(self, batch): return self.layer(batch['deep'][0]['x']).square().mean()\n"
        "    def train_dataloader(self): return torch.utils.data.DataLoader([{'deep': [{'x': torch.ones(3)}]}] * 4)\n"
        "    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), self.hparams.learning_rate)\n"
    )
    Path("old.yaml").write_text(
        "model:\n  class_path: parts/random.py:Old\n  init_args: {activation: torch.nn.Tanh}\nlr: 1e-3"
    )
    process = start("fit --config old.yaml --model.size 5 --precision bf16-master --trainer.max_epochs 1")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    saved = torch.load(RUN / "checkpoints/last.ckpt", weights_only=True)["hyper_parameters"]
    assert saved == {"size": 5, "learning_rate": 0.001, "home": "x"}
    assert "'activation'" in summary()["notices"][0]


def test_an_error_in_the_users_code_keeps_its_traceback():
    with pytest.raises(KeyError, match="typo") as caught:
        cli(f"fit --model {SUBJECTS}:Broken")
    assert caught.traceback[-1].name == "training_step"
    assert summary()["status"] == "failed"


def test_compilation_really_compiles_and_changes_neither_weights_nor_keys(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, backend="aot_eager", **rest: compile_(function, backend=backend, **rest)
    )
    for model in (f"{TINY} --model.dropout 0", f"--model {SUBJECTS}:Regression"):
        plain, compiled = (run(f"fit {model} --trainer.max_steps 9 --compile {flag}") for flag in ("false", "true"))
        assert (plain.summary["environment"]["compile"], compiled.summary["environment"]["compile"]) == (False, True)
        torch.testing.assert_close(weights(compiled.folder), weights(plain.folder))


def finish(process):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output


@pytest.mark.parametrize("precision", ["32", "16-master"])
def test_two_processes_match_one_at_twice_the_batch(precision):
    line = (
        f"fit {TINY} --data.samples 110 --model.norm false --model.dropout 0 --data.flip true --precision {precision}"
    )
    line += (
        " --trainer.max_epochs 2 --loss_scale 128 --trainer.accumulate_grad_batches 2 --trainer.gradient_clip_val 0.5"
    )
    if precision == "32":
        finish(start(f"{line} --batch_size 8 --trainer.devices 2"))
    else:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        arguments = f"-m harness {line} --batch_size 8 --trainer.accelerator cpu".split()
        finish(subprocess.Popen([*launcher, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
    assert [path.name for path in RUN.parent.iterdir()] == ["version_0"] and len(list(RUN.rglob("events*"))) == 1
    first, one = flat(build(line).module.state_dict()), run(line)
    assert relative_error(flat(weights()) - first, flat(weights(one.folder)) - first) < (
        1e-5 if precision == "32" else 5e-3
    )
    assert summary()["environment"]["devices"] == 2 and summary()["data"]["samples"]["val"] % 2
    for tag in ("val/acc", "val/loss"):
        assert summary()["metrics"][tag] == pytest.approx(one.summary["metrics"][tag], rel=1e-3)


@pytest.mark.parametrize("precision", ["32", "16-master"])
def test_two_processes_survive_an_overflow_on_one_and_count_each_sample_once(precision):
    fault = "--model.fault backward --model.at 3 --model.steps 1 --model.rank 1"
    line = f"fit --model {SUBJECTS}:GoesBad {fault} --precision {precision} --loss_scale 8"
    assert list(map(ended, srun(line))) == [0, 0]
    (first, first_skips), (second, second_skips) = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert first_skips == second_skips == 1
    assert torch.equal(flat(first), flat(second)) and flat(first).isfinite().all()
    expected = subjects.points(37, seed=1).tensors[0][:, 0].mean().item()
    assert summary()["metrics"]["val/mean"] == pytest.approx(expected, abs=1e-6 if precision == "32" else 2e-4)


def test_two_processes_stop_together_when_one_diverges():
    process = start(f"fit --model {SUBJECTS}:GoesBad --model.rank 1 --model.at 8 --trainer.devices 2")
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 3 and "output of 'middle'" in output, output
    assert summary()["status"] == "diverged"
