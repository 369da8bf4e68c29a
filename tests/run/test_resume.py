"""Interruptions, checkpoints and resuming."""

import errno
import os
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from harness import files
from harness.checkpoint.storage import read_checkpoint
from harness.errors import InputError
from harness.run import folder
from tests import subjects
from tests.helpers import LAST, RUN, SUBJECTS, TINY, cli, curve, flat, run, start, summary, weights, write_images
from tests.run.processes import in_new_process, status_of, wait_for
from tests.run.subjects import OWN


def assert_same_checkpoint(first, second):
    checkpoints = [torch.load(Path(path) / "checkpoints/last.ckpt", weights_only=True) for path in (first, second)]
    for key in ("state_dict", "global_step", "ModePrecision"):
        torch.testing.assert_close(checkpoints[0][key], checkpoints[1][key], rtol=0, atol=0)
    torch.testing.assert_close(*(each["optimizer_states"][0]["state"] for each in checkpoints), rtol=0, atol=0)


@pytest.mark.parametrize("resident_mib", [1, 0])
@pytest.mark.parametrize(
    "case",
    ["--precision 32", "--precision 16-mixed", "--precision 16-master", "--precision 16-master --optimizer fused_adam"],
)
def test_n_steps_then_m_more_equal_n_plus_m(case, resident_mib):
    write_images("pets", count=15)
    line = f"fit --model {SUBJECTS}:Tiny --data pets --batch_size 4 --data.flip true --data.shift 2 {case}"
    line += f" --data.resident_mib {resident_mib} --data.num_workers 1 --trainer.log_every_n_steps 1"
    run(f"{line} --trainer.max_steps 10")
    assert status_of(f"fit --resume {RUN} --trainer.max_steps 17") == 0
    whole = run(f"{line} --trainer.max_steps 17")
    assert_same_checkpoint(RUN, whole.folder)
    assert curve("train/loss") == curve("train/loss", whole.folder)
    assert summary()["metrics"]["val/loss"] == whole.summary["metrics"]["val/loss"]


def test_curves_stay_in_order_after_a_resume_on_a_host_whose_clock_is_behind():
    run(f"fit {TINY} --trainer.log_every_n_steps 1 --trainer.max_steps 2")
    (first,) = Path(RUN).rglob("events*")
    first.rename(first.with_name("events.out.tfevents.9000000000.zebra.1.0"))
    assert cli(f"fit --resume {RUN} --trainer.max_steps 4") == 0
    assert [step for step, _ in curve("train/loss")] == [0, 1, 2, 3]


def test_steps_that_a_kill_lost_are_drawn_once():
    line = f"fit {TINY} --trainer.log_every_n_steps 1 --trainer.max_steps"
    saved = (run(f"{line} 2").folder / "checkpoints/last.ckpt").read_bytes()
    killed = run(f"{line} 5").folder
    (killed / "checkpoints/last.ckpt").write_bytes(saved)
    (killed / "summary.json").unlink()
    run(f"fit --resume {killed}")
    (home,) = {path.parent for path in killed.rglob("events*")}
    drawn = EventAccumulator(str(home), {"tensors": 0}).Reload().Tensors("train/loss")
    assert [event.step for event in drawn] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("name", "status", "step"), [("SIGTERM", 143, 1), ("SIGINT", 130, 3), ("SIGTERM", 143, 6)])
def test_a_signal_finishes_the_step_saves_and_resumes_exactly(name, status, step, capsys):
    """Step 3 ends an epoch."""
    line = f"fit {TINY} --precision 16-master --optimizer adamw --model.schedule cosine --trainer.max_epochs 3"
    line += " --trainer.accumulate_grad_batches 2 --trainer.val_check_interval 4"
    signals = (
        f"--trainer.callbacks tests.subjects.Signals --trainer.callbacks.step {step} --trainer.callbacks.name {name}"
    )
    assert cli(f"{line} {signals}") == status
    assert re.search(r"harness fit --resume \S*lightning_logs/version_0", capsys.readouterr().err)
    assert (summary()["status"], summary()["steps"]) == ("interrupted", step + 1)
    assert cli(f"fit --resume {RUN}") == 0
    assert_same_checkpoint(RUN, run(line).folder)


def test_ctrl_c_reaches_the_whole_process_group():
    write_images("pets", count=40)
    line = f"fit --model {SUBJECTS}:Tiny --data pets --batch_size 2 --data.resident_mib 0 --data.num_workers 2"
    process = start(f"{line} --trainer.max_epochs 9999", start_new_session=True)
    while not LAST.exists() and process.poll() is None:
        time.sleep(0.05)
    time.sleep(0.2)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate()[0]
    assert process.returncode == 130 and "Traceback" not in output, output
    assert torch.load(LAST, weights_only=True)["global_step"] == summary()["steps"]


def test_twenty_hard_kills_each_leave_a_run_that_resumes():
    line = (
        f"fit {TINY} --precision 16-master --checkpoint_seconds 0 --trainer.limit_val_batches 0 --trainer.max_epochs -1"
    )

    def signs_of_life(saved):
        return LAST.exists() and LAST.stat().st_mtime_ns if saved else set(RUN.rglob("events*"))

    moments, reached = random.Random(0), 0
    for kill in range(20):
        before = signs_of_life(saved=kill % 2)
        process = in_new_process(f"fit --resume {RUN}" if kill else line)
        wait_for(lambda: signs_of_life(saved=kill % 2) != before, process)  # noqa: B023
        time.sleep(moments.uniform(0, 0.05) if kill else 0)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        if LAST.exists():
            earlier, reached = reached, read_checkpoint(LAST)["global_step"]
            assert reached >= earlier
    end = f"--trainer.max_steps {reached + 3} --checkpoint_seconds 300"
    assert reached and status_of(f"fit --resume {RUN} {end}") == 0
    assert_same_checkpoint(RUN, run(f"{line} {end}").folder)


def test_overrides_are_applied_or_refused():
    run(f"fit {TINY} --precision 16-master --optimizer adam --trainer.max_steps 3")
    for override in ("--batch_size 8", "--optimizer sgd", "--model.dropout 0.5", "--seed_everything 3"):
        with pytest.raises(InputError, match="cannot change"):
            run(f"fit --resume {RUN} --trainer.max_steps 4 {override}")
    with pytest.raises(InputError, match=r"Raise --trainer\.max_steps"):
        run(f"fit --resume {RUN} --trainer.max_steps 2")
    before = weights()
    assert "Nothing left to do. The run has reached" in run(f"fit --resume {RUN}").summary["notices"][-1]
    done = run(f"fit --resume {RUN} --trainer.max_steps 5 --precision 32 --lr 1e-30")
    assert (done.summary["steps"], done.summary["precision"]) == (5, "32")
    assert any("converting from the fp32 masters" in text for text in done.summary["notices"])
    assert torch.equal(weights()["0.weight"], before["0.weight"])
    assert run(f"fit --resume {RUN} --trainer.max_steps 6 --precision bf16-master").summary["steps"] == 6
    assert [path.name for path in RUN.parent.iterdir()] == ["version_0"]


def test_a_changed_folder_is_refused_and_a_moved_one_is_not():
    write_images("pets")
    run(f"fit --model {SUBJECTS}:Tiny --data pets --batch_size 4 --trainer.max_steps 1")
    Path("pets").rename("moved")
    assert run(f"fit --resume {RUN} --data moved --trainer.max_steps 2").summary["steps"] == 2
    Path("moved/cat/0.png").unlink()
    with pytest.raises(InputError, match=r"began with \d+ training images"):
        run(f"fit --resume {RUN} --trainer.max_steps 3")


@pytest.mark.parametrize(
    ("data", "stop"),
    [
        ("--model.shuffle true", 12),
        ("--model.shuffle true", 5),
        (f"--data {SUBJECTS}:Points", 5),
        (f"--data {SUBJECTS}:Points", 17),
    ],
)
def test_a_users_loader_resumes_exactly(data, stop):
    line = f"fit --model {SUBJECTS}:Regression --precision 16-master {data}"
    run(f"{line} --trainer.max_steps {stop}")
    notices = run(f"fit --resume {RUN} --trainer.max_steps 30").summary["notices"]
    assert not any("cannot be restored" in text for text in notices)
    assert torch.equal(flat(weights()), flat(weights(run(f"{line} --trainer.max_steps 30").folder)))
    assert subjects.Regression.load_from_checkpoint(LAST).first.weight.dtype == torch.float32


@pytest.mark.parametrize("stop", [12, 17, 24])
@pytest.mark.parametrize("ends_late", [False, True])
def test_a_loader_with_state_continues_from_an_epochs_end_too(stop, ends_late):
    line = f"fit --model {SUBJECTS}:Regression --data {OWN}.Reshuffled --data.ends_late {ends_late}"
    run(f"{line} --trainer.max_steps {stop}")
    run(f"fit --resume {RUN} --trainer.max_steps 40")
    assert_same_checkpoint(RUN, run(f"{line} --trainer.max_steps 40").folder)


def test_an_epoch_shorter_than_its_length_is_named_and_counts_as_done():
    line = f"fit --model {OWN}.EndsShort --trainer.max_epochs"
    assert "ended after 5 of the 12 batches" in run(f"{line} 1").summary["notices"][0]
    assert "val/loss" in summary()["metrics"]
    run(f"fit --resume {RUN} --trainer.max_epochs 2")
    assert_same_checkpoint(RUN, run(f"{line} 2").folder)


def test_the_hint_is_quoted_for_the_systems_shell(monkeypatch):
    path = Path("my runs")
    assert folder.pasteable(path) == "'my runs'"
    monkeypatch.setattr(folder, "os", SimpleNamespace(name="nt"))
    assert folder.pasteable(path) == '"my runs"'


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_failed_save_is_reported_and_keeps_the_previous_checkpoint(code, monkeypatch, capsys):
    run(f"fit {TINY} --trainer.max_steps 2")
    before, save = LAST.read_bytes(), torch.save

    class Failing:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if self.file.tell() > 3000:
                raise OSError(code, os.strerror(code))
            return self.file.write(data)

    monkeypatch.setattr(torch, "save", lambda value, file: save(value, Failing(file)))
    monkeypatch.setattr(files, "PATIENCE_S", 0)
    assert cli(f"fit --resume {RUN} --trainer.max_steps 4") == 1
    assert f"last.ckpt: {os.strerror(code)}" in capsys.readouterr().err
    assert (LAST.read_bytes(), list(LAST.parent.iterdir()), summary()["status"]) == (before, [LAST], "finished")


def test_damage_and_newer_formats_are_named():
    run(f"fit {TINY} --trainer.max_steps 1")
    content, checkpoint = LAST.read_bytes(), read_checkpoint(LAST)
    at = content.index(checkpoint["state_dict"]["6.weight"].numpy().tobytes())
    for damaged in (b"", content[: len(content) // 2], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
        LAST.write_bytes(damaged)
        with pytest.raises(InputError, match=r"last\.ckpt is damaged"):
            run(f"fit --resume {RUN}")
    checkpoint["harness"]["format"] += 1
    torch.save(checkpoint, LAST)
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        run(f"test --ckpt_path {LAST}")


def test_runs_never_share_a_folder(monkeypatch):
    with ThreadPoolExecutor(8) as pool:
        claimed = list(pool.map(lambda number: folder.claim_folder(Path(), {"lr": number + 1}), range(24)))
    assert [(path / "config.yaml").read_text() for path in claimed] == [f"lr: {number + 1}\n" for number in range(24)]
    monkeypatch.setattr(folder, "_LOCK_WAIT_S", 0)
    with folder.locked(RUN), pytest.raises(InputError, match="Another process"):
        run(f"fit --resume {RUN} {TINY}")
