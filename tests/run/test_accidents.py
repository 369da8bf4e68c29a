"""Ordinary accidents lose nothing, and a refusal changes nothing."""

import errno
import os
import resource
import shutil
import signal
import sys
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import fsspec
import psutil
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from harness import files
from harness.errors import InputError
from harness.run import saving
from tests.helpers import LAST, RUN, SUBJECTS, TINY, build, cli, curve, flat, run, summary, weights
from tests.run.processes import ended, in_new_process, wait_for
from tests.run.subjects import OWN, At

SMALL = f"fit --model {SUBJECTS}:Regression --trainer.log_every_n_steps 1"


def contents(folder=RUN):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_refused_failed_or_needless_resume_leaves_a_finished_run_as_it_was():
    run(f"fit {TINY} --optimizer adam --trainer.max_steps 3")
    before = contents()
    for mistake in ("--precision 16-true", "--trainer.val_check_interval 1000", "--patience 1 --monitor val_acc"):
        assert cli(f"fit --resume {RUN} --trainer.max_steps 9 {mistake}") == 2
    with pytest.raises(ZeroDivisionError):
        run(f"fit --resume {RUN} --trainer.max_steps 9 --lr 0.5", At(step5=lambda: 1 / 0))
    assert cli(f"fit --resume {RUN}") == 0
    assert contents() == before
    seconds = summary()["train_seconds"]
    run(f"fit --resume {RUN} --test_after_fit true")
    assert "test/acc" in summary()["metrics"] and summary()["train_seconds"] == seconds


def test_a_resume_reads_what_the_one_before_it_left():
    run(f"{SMALL} --trainer.max_steps 4")
    waiting = build(f"fit --resume {RUN} --trainer.max_steps 8")
    run(f"fit --resume {RUN} --trainer.max_steps 20")
    with pytest.raises(InputError, match=r"has reached trainer\.max_steps=8"):
        waiting.execute()
    assert summary()["steps"] == torch.load(LAST)["global_step"] == 20


def test_a_run_from_a_checkpoint_that_never_saved_resumes_from_that_checkpoint():
    run(f"{SMALL} --trainer.max_steps 12")
    shutil.move(LAST, "start.ckpt")
    died = build("fit --ckpt_path start.ckpt --trainer.max_steps 20", At(step14=lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        died.execute()
    Path("start.ckpt").unlink()
    run(f"fit --resume {died.folder}")
    assert curve("train/loss", died.folder)[0][0] == 12
    assert torch.equal(flat(weights(died.folder)), flat(weights(run(f"{SMALL} --trainer.max_steps 20").folder)))


@pytest.fixture
def disk():
    """While it is full, no file of this process can grow."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda full: resource.setrlimit(resource.RLIMIT_FSIZE, (1 if full else limits[0], limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_disk_that_is_full_for_a_while_loses_nothing(disk, monkeypatch, capsys):
    """It fills twice. The second time, it is full until after the last step."""
    monkeypatch.setattr(saving, "_RETRY_S", 0)
    monkeypatch.setattr(files.time, "sleep", lambda _: disk(False))
    steps = At(
        step2=lambda: disk(True),
        step14=lambda: done.logger.experiment.flush(),
        step15=lambda: disk(False),
        step28=lambda: disk(True),
    )
    done = build(f"{SMALL} --trainer.max_steps 30 --checkpoint_seconds 0", steps)
    done.execute()
    said = " ".join(summary()["notices"])
    assert "events cannot be written" in said and "Could not write" in said
    assert (summary()["status"], torch.load(LAST)["global_step"]) == ("finished", 30)
    assert [step for step, _ in curve("train/loss")] == list(range(30))


def test_a_users_logger_or_log_file_that_cannot_write_does_not_end_training(monkeypatch, capsys):
    def fail(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(CSVLogger, "save", fail)
        patch.setattr(sys.stderr, "write", fail)
        assert cli(f"{SMALL} --trainer.max_steps 3 --trainer.logger CSVLogger --trainer.logger.save_dir csv") == 0
    assert "CSVLogger could not write (No space" in summary()["notices"][0] and LAST.exists()


@pytest.mark.parametrize("renamed", [True, False])
def test_a_run_follows_its_folder_or_makes_it_anew(renamed):
    if renamed and sys.platform != "linux":
        pytest.skip("only Linux says where an open folder is")
    home = RUN.with_name("baseline") if renamed else RUN
    done = run(
        f"{SMALL} --trainer.max_steps 20", At(step14=lambda: RUN.rename(home) if renamed else shutil.rmtree(RUN))
    )
    assert [path.name for path in RUN.parent.iterdir()] == [home.name] and done.folder.samefile(home)
    assert summary(home)["steps"] == 20 and "The run goes on" in summary(home)["notices"][0]
    assert not renamed or len(curve("train/loss", home)) == 20
    assert run(f"fit --resume {home} --trainer.max_steps 21").summary["steps"] == 21


def test_a_users_checkpoints_go_through_fsspec():
    run(f"{SMALL} --trainer.max_epochs 2 --trainer.callbacks ModelCheckpoint --trainer.callbacks.dirpath memory://b/x")
    system = fsspec.filesystem("memory")
    assert system.ls("b/x", detail=False) == ["/b/x/epoch=1-step=24.ckpt"] and not list(Path().glob("memory*"))
    with system.open("b/x/epoch=1-step=24.ckpt") as file:
        assert torch.equal(flat(torch.load(file, weights_only=True)["state_dict"]), flat(weights()))
    system.rm("b", recursive=True)


@pytest.mark.parametrize("whom", ["group", "each"])
def test_sigterm_to_the_whole_job_saves_although_the_loader_has_workers(whom):
    process = in_new_process(f"fit --model {OWN}.WithWorkers --trainer.max_epochs -1 --trainer.limit_val_batches 0")
    wait_for(LAST.exists, process)
    wait_for(lambda: psutil.Process(process.pid).children(), process)
    workers = psutil.Process(process.pid).children()
    for worker in workers if whom == "each" else ():
        with suppress(psutil.NoSuchProcess):
            worker.terminate()
    os.killpg(process.pid, signal.SIGTERM)
    assert ended(process) == 143
    assert torch.load(LAST)["global_step"] == summary()["steps"]
    assert not psutil.wait_procs(workers, timeout=10)[1]


def test_a_run_undoes_what_it_changed():
    def changed():
        loops = (done.trainer.fit_loop, done.trainer.fit_loop.epoch_loop)
        owners = (*loops, done.trainer._signal_connector, done.trainer._checkpoint_connector, done.module)
        return [name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None))]

    run(f"{SMALL} --trainer.max_steps 2")
    start, handler = BaseProcess.start, signal.getsignal(signal.SIGTERM)
    during = []
    done = build(
        f"fit --resume {RUN} --trainer.max_steps 9", At(step3=lambda: during.extend(changed()), step4=lambda: 1 / 0)
    )
    with pytest.raises(ZeroDivisionError):
        done.execute()
    assert "on_advance_end" in during and not changed()
    assert (BaseProcess.start, signal.getsignal(signal.SIGTERM)) == (start, handler)
