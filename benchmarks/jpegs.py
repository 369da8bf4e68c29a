"""A folder of distinct JPEGs that cost as much to decode as photographs."""

import multiprocessing
from functools import cache, partial
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

CLASSES = 10
_SLACK = 1024


def write_jpegs(root: Path, count: int, width: int = 500, height: int = 375, smallest: float = 1.0) -> Path:
    """At 500×375 each takes about 88 KiB, like ImageNet's. Their sides are from `smallest` times that to all of it."""
    for label in range(CLASSES):
        (root / str(label)).mkdir(parents=True)
    with multiprocessing.Pool() as pool:
        pool.map(partial(_write, root, width, height, smallest), range(count), chunksize=64)
        pool.close()
        pool.join()
    return root


def _write(root: Path, width: int, height: int, smallest: float, number: int) -> None:
    top, left = divmod(number * 7919 % _SLACK**2, _SLACK)  # a prime, so that no place comes twice
    share = Random(number).uniform(smallest, 1)
    box = (left, top, left + round(share * width), top + round(share * height))
    image = _texture(width + _SLACK, height + _SLACK).crop(box)
    image.save(root / str(number % CLASSES) / f"{number}.jpg", quality=90)


@cache
def _texture(width: int, height: int) -> Image.Image:
    """Detail at every scale."""
    random, total = np.random.default_rng(0), np.full((height, width, 3), 128.0)
    for grain, strength in ((1, 0.175), (4, 0.25), (16, 0.3), (64, 0.4)):
        noise = Image.fromarray(random.integers(0, 256, (height // grain, width // grain, 3), np.uint8))
        total += strength * (np.asarray(noise.resize((width, height), Image.Resampling.BILINEAR)) - 127.5)
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))
