"""SLURM, with stand-ins for its variables and for scontrol, and several ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import ranks
from tests.helpers import LAST, RUN, SUBJECTS, TINY, cli, run, summary
from tests.run.processes import ended, srun
from tests.run.subjects import OWN
from tests.run.test_resume import assert_same_checkpoint

WARNS = f"--trainer.callbacks {OWN}.Warns --trainer.callbacks.step 9"
REQUESTS = Path("scontrol.log")


@pytest.fixture
def slurm(monkeypatch):
    Path("bin").mkdir()
    Path("bin/scontrol").write_text(f'#!/bin/sh\necho "$@" >> {REQUESTS}\n')
    Path("bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    for name, value in {"JOB_ID": "77", "JOB_NAME": "train", "NTASKS": "1", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    return monkeypatch


def runs():
    return sorted(path.name for path in RUN.parent.iterdir())


def test_a_stray_checkpoint_is_never_loaded(slurm):
    line = f"fit {TINY} --trainer.max_steps 9 --test_after_fit true"
    clean = run(line).summary["metrics"]["test/loss"]
    shutil.copy(run(f"{line} --lr 1e-9").folder / "checkpoints/last.ckpt", "hpc_ckpt_1.ckpt")
    assert run(line).summary["metrics"]["test/loss"] == clean


@pytest.mark.parametrize(("name", "status", "requests"), [("SIGUSR1", 138, "requeue 77\n"), ("SIGTERM", 143, "")])
def test_a_requeued_job_continues_each_of_its_own_runs(slurm, name, status, requests):
    REQUESTS.touch()
    first = f"fit {TINY} --trainer.max_steps 2"
    second = f"fit {TINY} --seed_everything true --trainer.max_steps 16 {WARNS} --trainer.callbacks.name {name}"
    assert [cli(first), cli(second)] == [0, status]
    assert REQUESTS.read_text() == requests and not list(Path().glob("hpc*"))
    before, own = LAST.read_bytes(), RUN.with_name("version_1")
    assert summary(own)["steps"] == 10
    slurm.setenv("SLURM_RESTART_COUNT", "1")
    assert [cli(first), cli(second)] == [0, 0]
    assert runs() == ["version_0", "version_1"] and LAST.read_bytes() == before
    assert_same_checkpoint(own, run(f"fit --config {own}/config.yaml").folder)
    slurm.setenv("SLURM_JOB_ID", "78")
    assert cli(first) == 0 and len(runs()) == 4


def test_a_command_repeated_in_one_attempt_is_a_new_run(slurm):
    assert [cli(f"fit --model {SUBJECTS}:Regression --trainer.max_steps 1") for _ in range(2)] == [0, 0]
    assert runs() == ["version_0", "version_1"]


def test_two_tasks_stop_together_continue_and_may_gather(slurm):
    """The 37 validation samples do not divide by two."""
    line = f"fit --model {OWN}.Gathers --trainer.max_epochs 4 --ema 0.9 --monitor val/count --monitor_goal max {WARNS}"
    assert list(map(ended, srun(line))) == [138, 0]
    assert REQUESTS.read_text() == "requeue 77\n" and summary()["steps"] in (10, 11, 12)
    assert list(map(ended, srun(line, SLURM_RESTART_COUNT="1"))) == [0, 0]
    assert runs() == ["version_0"] and (summary()["steps"], summary()["environment"]["devices"]) == (24, 2)
    assert summary()["metrics"]["val/count"] == 42 and any("is_filler_batch" in text for text in summary()["notices"])


def test_a_rank_ends_with_the_process_that_started_it():
    """It ignores SIGTERM, as one would that hangs in a collective."""
    rank = "launch._GRACE_S = 0; signal.signal(15, signal.SIG_IGN); launch.end_with_launcher()"
    rank += "; print(flush=True); time.sleep(60)"
    imports = "import os, signal, subprocess, sys, time; from harness.cluster import launch"
    start = f"subprocess.run([sys.executable, '-c', '{imports}; {rank}'], env=os.environ | dict(LOCAL_RANK='1'))"
    first = subprocess.Popen(
        [sys.executable, "-c", f"{imports}; launch.end_with_launcher(); {start}"], stdout=subprocess.PIPE
    )
    first.stdout.readline()
    first.kill()
    assert first.communicate(timeout=20)[0] == b""  # the pipe ends when the rank does


@pytest.mark.parametrize(("step_s", "gap"), [(0.01, 30), (1e-5, 200), (2, 1)])
def test_ranks_vote_a_few_times_a_second(monkeypatch, step_s, gap):
    step, voted = 0, []
    monkeypatch.setattr(ranks, "time", SimpleNamespace(monotonic=lambda: step * step_s))
    monkeypatch.setattr(ranks, "HostChannel", lambda: SimpleNamespace(maximum=list))
    ballot = ranks.Consensus(2, longest_s=300)
    for step in range(1, 1000):
        if ballot.due():
            assert ballot.maximum([15, 0]) == [15, 0]
            voted.append(step)
    assert voted[-1] - voted[-2] == pytest.approx(gap, abs=gap // 30)
