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


def waiting_bar(description: str, images: int) -> tqdm:
    """For work on images before training. It shows only if the wait is long."""
    delay, interval = (1, 0.2) if sys.stderr.isatty() else (10, 30)
    timing = {"delay": delay, "mininterval": interval, "maxinterval": 60}
    return tqdm(desc=description, total=images, unit=" images", leave=False, file=ForgivingStderr(), **timing)


def progress_bar(description: str, total: float, done: int = 0, unit: str = "step", shown: bool = True) -> tqdm:
    """In a log file it redraws rarely."""
    interval = 0.2 if sys.stderr.isatty() else 30
    known = total if math.isfinite(total) else None
    return tqdm(
        desc=description,
        total=known,
        initial=done,
        unit=unit,
        disable=not shown,
        mininterval=interval,
        maxinterval=60,
        dynamic_ncols=True,
        file=ForgivingStderr(),
    )
