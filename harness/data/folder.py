"""A folder of images: decoded once and cached if it fits, otherwise left to stream."""

import hashlib
import os
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from tqdm import tqdm

from harness.data.decoding import decode
from harness.data.images import UnreadableImage, read_image
from harness.data.listing import Listing
from harness.data.samples import Dataset, Split
from harness.errors import HarnessError, require
from harness.files import cache_folder, replacing
from harness.notices import notice

LARGEST_DEFAULT_SIDE = 224
_CACHE_FORMAT = 1


def usual_size(paths: list[str]) -> tuple[int, int]:
    """The commonest size in a sample of the images, or 224×224 if that is smaller."""
    sizes: Counter[tuple[int, int]] = Counter()
    for path in paths[:: max(1, len(paths) // 32)]:
        with suppress(UnreadableImage):  # reported when the whole set is read
            sizes[read_image(path, None).shape[:2]] += 1
    largest = (LARGEST_DEFAULT_SIDE, LARGEST_DEFAULT_SIDE)
    size = sizes.most_common(1)[0][0] if sizes else largest
    return size if max(size) <= LARGEST_DEFAULT_SIDE else largest


def load_folder(
    root: Path,
    classes: list[str],
    listings: dict[str, Listing],
    size: tuple[int, int],
    *,
    limit_bytes: float,
    workers: int,
    skip_corrupt: bool,
) -> Dataset:
    resident = sum(len(listing.paths) for listing in listings.values()) * size[0] * size[1] * 3 <= limit_bytes
    splits, skipped = {}, []
    for name, listing in listings.items():
        pixels, good = None, np.ones(len(listing.paths), dtype=bool)
        if resident or skip_corrupt:
            key = hashlib.sha256(os.fsencode(f"{root}|{name}|{size}|{resident}")).hexdigest()[:24]
            cache = cache_folder() / "images" / f"{key}.npz"
            decoded, good = _cached(cache, listing.paths, size, workers, resident, skip_corrupt)
            pixels = torch.from_numpy(decoded) if resident else None
        require(good.any(), f"None of the {name} images in {root} can be read.")
        skipped += [listing.paths[row] for row in np.flatnonzero(~good)]
        rows = torch.from_numpy(np.flatnonzero(good))
        splits[name] = Split(torch.tensor(listing.labels), rows, size, pixels, listing.paths)
    if skipped:
        notice(f"Skipped {len(skipped)} unreadable image(s): {', '.join(skipped[:3])}{', ...' * (len(skipped) > 3)}")
    return Dataset(classes, splits, len(skipped))


def _cached(
    cache: Path, paths: list[str], size: tuple[int, int], workers: int, keep: bool, skip_corrupt: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The pixels (none unless `keep`), and which files could be read."""
    fingerprint = _fingerprint(paths)
    # A damaged cache fails the archive's checksums, and is made again.
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(cache) as stored:
        if stored["fingerprint"] == fingerprint and (skip_corrupt or stored["good"].all()):
            return stored["pixels"], stored["good"]
    pixels, good = _decode_all(paths, size, workers, keep, skip_corrupt)
    try:
        with FileLock(cache.with_suffix(".lock")), replacing(cache) as file:
            np.savez(file, fingerprint=fingerprint, pixels=pixels, good=good)
    except (HarnessError, OSError):
        notice(f"Cannot write to {cache.parent}, so images are decoded on every run. Set HARNESS_CACHE to a folder.")
    return pixels, good


def _fingerprint(paths: list[str]) -> str:
    digest = hashlib.sha256(str(_CACHE_FORMAT).encode())
    for path in paths:
        with suppress(OSError):  # decoding reports it
            status = os.stat(path)  # noqa: PTH116 - a Path for each of a million files is slow
            # ctime also catches a file that was replaced with its modification time kept.
            digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
        digest.update(os.fsencode(path))
    return digest.hexdigest()


def _decode_all(
    paths: list[str], size: tuple[int, int], workers: int, keep: bool, skip_corrupt: bool
) -> tuple[np.ndarray, np.ndarray]:
    pixels = np.empty((len(paths) if keep else 0, *size, 3), dtype=np.uint8)
    good = np.ones(len(paths), dtype=bool)
    batches = torch.arange(len(paths)).split(256)
    with tqdm(total=len(paths), desc="Decoding", unit=" images", leave=False, delay=1, disable=None) as bar:
        for rows, (images, failures) in zip(batches, decode(paths, size, batches, workers), strict=True):
            if failures and not skip_corrupt:
                raise next(iter(failures.values()))
            good[list(failures)] = False
            if keep:
                pixels[rows.numpy()] = images.numpy()
            bar.update(len(rows))
    return pixels, good
