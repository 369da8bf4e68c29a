"""The ways a command stops early, each with its exit status."""

import difflib
import signal
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from harness.user_code import owner_of

T = TypeVar("T")
_ON_COMMAND_LINE = ContextVar("on_command_line", default=False)


class HarnessError(Exception):
    """A stop that one message explains, so no traceback is shown."""

    exit_status = 1
    run_status = "failed"


class InputError(HarnessError, ValueError):
    """The request cannot work. The message names the cause and the fix."""

    exit_status = 2


class OutOfMemory(HarnessError):
    """The model, batch and precision do not fit the device."""


class Diverged(HarnessError):
    """Training produced infinities or NaNs for good."""

    exit_status = 3
    run_status = "diverged"


class Interrupted(HarnessError):
    """SIGINT or SIGTERM arrived."""

    run_status = "interrupted"

    def __init__(self, signum: int, advice: str = "") -> None:
        super().__init__(f"Stopped by {signal.Signals(signum).name}. {advice}".strip())
        self.exit_status = 128 + signum


@contextmanager
def naming_flags() -> Iterator[None]:
    """Meanwhile messages name flags. Otherwise they name Python arguments."""
    token = _ON_COMMAND_LINE.set(True)
    try:
        yield
    finally:
        _ON_COMMAND_LINE.reset(token)


def either(on_command_line: str, in_python: str) -> str:
    return on_command_line if _ON_COMMAND_LINE.get() else in_python


def setting(name: str, value: str | bool) -> str:
    """`--cuda_graph false` or `cuda_graph=False`."""
    return either(f"--{name} {str(value).lower()}", f"{name}={value!r}".replace("'", '"'))


def unknown(what: str, given: object, valid: Iterable[str]) -> InputError:
    """An error for a misspelt name, offering the nearest valid one."""
    names = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(str(given).lower(), names, n=1, cutoff=0.5)
    if nearest:
        return InputError(f"Unknown {what} '{given}'. Did you mean '{names[nearest[0]]}'?")
    choices = ", ".join(list(names.values())[:12]) + (", ..." if len(names) > 12 else "")
    return InputError(f"Unknown {what} '{given}'. Choose from: {choices}.")


def require(wanted: T | None, message: str) -> T:
    """`wanted`, unless it is false or empty."""
    if not wanted:
        raise InputError(message)
    return wanted


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The part of a traceback that is in neither the harness nor an installed library."""
    return [frame for frame in traceback.extract_tb(error.__traceback__) if owner_of(frame.filename) == "user"]
