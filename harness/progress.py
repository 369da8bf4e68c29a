"""The look of progress bars."""

import math
import sys

from tqdm import tqdm


def progress_bar(description: str, total: float, done: int = 0, unit: str = "step") -> tqdm:
    """In a log file it redraws rarely."""
    interval = 0.2 if sys.stderr.isatty() else 30
    known = total if math.isfinite(total) else None
    return tqdm(
        desc=description, total=known, initial=done, unit=unit, mininterval=interval, maxinterval=60, dynamic_ncols=True
    )
