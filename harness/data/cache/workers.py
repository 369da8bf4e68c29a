"""Loader workers that outlive a signal to the whole job, since the parent needs them to finish its step."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

_STOPS = {signal.SIGINT, signal.SIGTERM}
_LINUX = sys.platform == "linux"
_WATCH_S = 0.5


@contextmanager
def stop_signals_held(signals: Collection[int] = _STOPS) -> Iterator[None]:
    """Workers started meanwhile inherit the mask, so no signal finds them unprepared.

    Only on Linux can they still tell their parent's SIGTERM from others'.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signals) if _LINUX else None
    try:
        yield
    finally:
        if previous is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def obey_parent_alone(worker: int) -> None:
    """A `worker_init_fn`. Leaving the process group is not enough: SLURM and systemd signal every process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        os.setpgrp()
    if _LINUX:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        signal.sigtimedwait({signal.SIGTERM}, 0)  # one that the group got before this worker left it
        threading.Thread(target=_watch, args=(os.getppid(),), daemon=True).start()


def _watch(forked_by: int) -> None:
    """The parent may have died before `forked_by` was read, and under forkserver that is another process."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while os.getppid() == forked_by and parent.is_alive():
        sent = signal.sigtimedwait({signal.SIGTERM}, _WATCH_S)
        if sent and sent.si_pid == parent.pid:
            break
    os._exit(0)
