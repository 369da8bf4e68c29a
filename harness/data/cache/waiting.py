"""Progress of the work on a folder that comes before training."""

import sys

from tqdm import tqdm


def waiting_bar(description: str, images: int) -> tqdm:
    """It shows only if the wait is long, and in a log file it redraws rarely."""
    delay, interval = (1, 0.2) if sys.stderr.isatty() else (10, 30)
    return tqdm(
        desc=description, total=images, unit=" images", leave=False, delay=delay, mininterval=interval, maxinterval=60
    )
