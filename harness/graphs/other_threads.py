"""Keeping other threads off CUDA during a capture, when drawing random numbers or synchronizing would fail there."""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from harness.graphs.obstacles import NotReplayable
from harness.user_code import is_in, owner_of

_ONE_AT_A_TIME = threading.RLock()
# For a call that another thread has begun to reach CUDA.
_DRAIN_S = 0.005
# In case a waiting thread holds a lock that the capture needs.
_LONGEST_WAIT_S = 30


@contextmanager
def others_waiting() -> Iterator[None]:
    """Meanwhile a thread that might use CUDA stops at its next call."""
    with _ONE_AT_A_TIME:
        if not any(map(_might_use_cuda, threading.enumerate())):
            yield
            return
        set_for_all = getattr(threading, "setprofile_all_threads", None)
        if set_for_all is None:
            raise NotReplayable("another thread may be using CUDA, and only Python 3.12 or later can have it wait")
        done, own, others = threading.Event(), sys.getprofile(), threading.getprofile()

        def wait(frame: FrameType, event: str, argument: object) -> None:
            file = frame.f_code.co_filename
            if thread != threading.get_ident() and (owner_of(file) != "framework" or is_in(file, "torch", "harness")):
                done.wait(_LONGEST_WAIT_S)

        thread = threading.get_ident()
        try:
            set_for_all(wait)
            sys.setprofile(own)
            time.sleep(_DRAIN_S)
            yield
        finally:
            done.set()
            set_for_all(others)
            sys.setprofile(own)


def _might_use_cuda(thread: threading.Thread) -> bool:
    """Whether it is in the user's code, or in a library's that uses torch, or is about to be."""
    # A frame that held itself would keep its callers' tensors and pools until the next garbage collection.
    if thread is threading.current_thread() or (innermost := sys._current_frames().get(thread.ident or 0)) is None:
        return False
    owners = ((owner_of(frame.f_code.co_filename), frame.f_globals) for frame, _ in traceback.walk_stack(innermost))
    uses_torch = any(owner == "user" or (owner == "library" and "torch" in names) for owner, names in owners)
    return uses_torch or isinstance(thread, threading.Timer)
