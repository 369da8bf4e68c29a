"""SIGINT and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from harness.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def handle_signals(handler: Callable[[int, Any], None]) -> None:
    if threading.current_thread() is threading.main_thread():
        for signum in _SIGNALS:
            signal.signal(signum, handler)


class Stop(KeyboardInterrupt):
    """Passes through the `except Exception` of whatever code the signal finds running."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum


def stop_at_once(signum: int, frame: Any) -> None:
    raise Stop(signum)


@contextmanager
def signals_as_errors() -> Iterator[None]:
    previous = [signal.getsignal(signum) for signum in _SIGNALS]
    handle_signals(stop_at_once)
    try:
        yield
    except Stop as stop:
        raise Interrupted(stop.signum) from None
    except SystemExit as error:
        if isinstance(error.__context__, Stop):  # Lightning turns a KeyboardInterrupt into status 1
            raise Interrupted(error.__context__.signum) from None
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            for signum, handler in zip(_SIGNALS, previous, strict=True):
                signal.signal(signum, handler)
