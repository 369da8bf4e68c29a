"""Decoding workers outlive the job's signals, and not their parent."""

import multiprocessing
import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest

from harness.data.decoding import FileImages
from harness.data.images import Frame
from tests.helpers import write_images

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs sigtimedwait and fork")


def blocks():
    paths = [str(path) for path in write_images("pets").rglob("*.png")]
    return FileImages(paths, Frame((8, 8)), workers=2).read([np.arange(12)] * 40)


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


def test_workers_end_with_a_killed_parent():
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
    _, alive = psutil.wait_procs(workers, timeout=3)
    assert len(workers) == 2 and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
