"""The look of progress bars."""

import math
import sys
from contextlib import suppress
from typing import Any

from tqdm import tqdm


class ForgivingStderr:
    """A log file on a full disk, or a pipe whose reader has left, must not end the work that it reports on."""

    def write(self, text: str) -> None:
        with suppress(OSError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            sys.stderr.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def __eq__(self, other: object) -> bool:
        return other is sys.stderr or isinstance(other, ForgivingStderr)  # how tqdm finds the bars on a stream


def waiting_bar(description: str, images: int | None) -> tqdm:
    """For work on images before training. It shows only if the wait is long."""
    return _bar(desc=description, total=images, unit=" images", leave=False, delay=1 if sys.stderr.isatty() else 10)


def progress_bar(description: str, total: float, done: int = 0, unit: str = "step", shown: bool = True) -> tqdm:
    known = total if math.isfinite(total) else None
    return _bar(desc=description, total=known, initial=done, unit=unit, disable=not shown, dynamic_ncols=True)


def _bar(**look: Any) -> tqdm:
    """In a log file it redraws rarely."""
    return tqdm(mininterval=0.2 if sys.stderr.isatty() else 30, maxinterval=60, file=ForgivingStderr(), **look)
