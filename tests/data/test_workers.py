"""Decoding workers outlive the job's signals, and not their parent."""

import errno
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from multiprocessing import synchronize
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from harness.data.cache import decoding
from harness.data.cache.decoding import FileImages
from harness.data.cache.frame import Frame
from harness.data.cache.workers import obey_parent_alone
from tests.helpers import write_images

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs sigtimedwait and fork")


def blocks():
    paths = [str(path) for path in write_images("pets").rglob("*.png")]
    return FileImages(paths, Frame((8, 8)), workers=2).read([np.arange(12)] * 40)


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_workers_survive_signals_from_anyone_else():
    before, reading = set(psutil.Process().children()), blocks()
    next(reading)
    workers = set(psutil.Process().children()) - before
    sender = multiprocessing.get_context("fork").Process(
        target=lambda: [os.kill(each.pid, name) for each in workers for name in (signal.SIGTERM, signal.SIGINT)]
    )
    sender.start()
    sender.join()
    assert (len(workers), len(list(reading))) == (2, 39)
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


@pytest.mark.parametrize("place", [(torch.UntypedStorage, "_share_fd_cpu_"), (synchronize.SemLock, "__init__")])
def test_batches_arrive_without_shared_memory(place, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(*place, refuse)
    monkeypatch.setattr(decoding, "DataLoader", lambda *a, **k: DataLoader(*a, **k, timeout=20 * k["num_workers"]))
    pixels = [block for block, _ in blocks()]
    expected = [np.asarray(Image.open(path)) for path in Path("pets").rglob("*.png")]
    np.testing.assert_array_equal(torch.stack(pixels), [expected] * 40)


@pytest.mark.parametrize("late", [False, True])
def test_workers_end_with_a_killed_parent(late, monkeypatch):
    def prepare(worker):
        while late and worker == 1 and psutil.Process().ppid() == multiprocessing.parent_process().pid:
            time.sleep(0.01)
        obey_parent_alone(worker)

    monkeypatch.setattr(decoding, "obey_parent_alone", prepare)
    context = multiprocessing.get_context("fork")
    started = context.Event()

    def parent():
        next(reading := blocks())
        started.set()
        time.sleep(60)
        reading.close()

    process = context.Process(target=parent)
    process.start()
    assert started.wait(30)
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.join()
    deadline = time.monotonic() + 20
    while (alive := list(filter(running, workers))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for each in alive:
        each.kill()
    assert len(workers) == 2 and not alive
