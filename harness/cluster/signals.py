"""SIGINT, SIGTERM, and SLURM's warning that a job is about to end."""

import os
import signal
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from harness.errors import Interrupted
from harness.internals.patching import undo_all

STOPS = (signal.SIGINT, signal.SIGTERM)
_IMPATIENCE_S = 1.0


class Stop(KeyboardInterrupt):
    """Passes through the `except Exception` of whatever code the signal finds running."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum


class Warned(Interrupted):
    """SLURM's warning arrived, so the job should be requeued."""


def slurm_warning() -> int | None:
    return signal.SIGUSR1 if "SLURM_JOB_ID" in os.environ else None


class StopRequest:
    """Stops at once, except while `deferred`: then it notes the signal, and only a later one stops at once.

    Args:
        warning: The signal that asks for the job to be requeued.
    """

    def __init__(self, warning: int | None) -> None:
        self.warning, self.deferred, self.signum = warning, False, 0
        self.signals: Collection[int] = {*STOPS, *filter(None, (warning, slurm_warning()))}
        self._stop_asked_at: float | None = None

    def __call__(self, signum: int, frame: Any) -> None:
        first, self.signum = not self.signum, self.signum or signum
        # Launchers pass on a signal that the process group also got, and SLURM follows its warning with SIGTERM.
        now, before = time.monotonic(), self._stop_asked_at
        impatient = signum in STOPS and before is not None and now - before > _IMPATIENCE_S
        if signum in STOPS and before is None:
            self._stop_asked_at = now
        if impatient or (first and not self.deferred):
            raise Stop(signum)

    def error(self, signum: int, advice: str = "") -> Interrupted:
        return (Warned if signum == self.warning else Interrupted)(signum, advice)

    def listening(self) -> undo_all:
        signals = self.signals if threading.current_thread() is threading.main_thread() else ()
        return undo_all(*(partial(signal.signal, signum, signal.signal(signum, self)) for signum in signals))

    @contextmanager
    def as_errors(self) -> Iterator[None]:
        try:
            yield
        except Stop as stop:
            raise self.error(stop.signum) from None
        except SystemExit as error:
            if isinstance(error.__context__, Stop):  # Lightning turns a KeyboardInterrupt into status 1
                raise self.error(error.__context__.signum) from None
            raise
