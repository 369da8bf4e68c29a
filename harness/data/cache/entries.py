"""Decoding a folder once, into files that are mapped into memory.

An entry is NAME.pixels, a row of bytes for each image, and NAME.index, a record for each row. An image is found by its
identity, so renaming it decodes nothing. A row is written before its record, so an interrupted decode loses nothing.
"""

import math
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock

from harness.data.cache.budget import CacheBudget
from harness.data.cache.decoding import FileImages
from harness.data.cache.identity import positions
from harness.data.cache.mapped import RECORD, MappedImages, checksums
from harness.errors import HarnessError
from harness.files import replacing

_FORMAT = 2


def cached(
    files: FileImages, identities: np.ndarray, wanted: np.ndarray, budget: CacheBudget, skip_corrupt: bool
) -> MappedImages:
    """Decodes those of the `wanted` files that the cache lacks. Raises CacheFull or OSError if it cannot hold them."""
    (height, width), row_bytes = files.frame.size, math.prod(files.shape)
    stem = budget.entry(f"v{_FORMAT}-{height}x{width}{'-whole' * files.frame.whole}")
    paths = stem.with_suffix(".pixels"), stem.with_suffix(".index")
    distinct = np.sort(wanted[np.unique(identities[wanted], return_index=True)[1]])
    stem.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(stem.with_suffix(".lock")):  # other ranks wait here, then find the work done
        earlier = _records(*paths, row_bytes)["identity"]
        if 2 * np.isin(earlier, identities).sum() < len(earlier):
            with suppress(HarnessError):  # the disk is too full for the copy, or Windows has the files open
                _compact(*paths, row_bytes, identities)
            earlier = _records(*paths, row_bytes)["identity"]
        if len(missing := distinct[positions(identities[distinct], earlier) < 0]):
            budget.reserve(len(missing) * row_bytes)
            with paths[0].open("r+b") as pixels, paths[1].open("r+b") as index:
                pixels.seek(len(earlier) * row_bytes)
                index.seek(len(earlier) * RECORD.itemsize)
                index.truncate()
                _append(files, identities, missing, pixels, index, skip_corrupt)
        present = _records(*paths, row_bytes)["identity"]
        return MappedImages(files, positions(identities, present), *paths, len(present), trusted_from=len(earlier))


def _records(pixels: Path, index: Path, row_bytes: int) -> np.ndarray:
    for path in (pixels, index):
        path.touch()  # which also marks it as used
    count = min(pixels.stat().st_size // row_bytes, index.stat().st_size // RECORD.itemsize)
    return np.fromfile(index, RECORD, count)


def _compact(pixels: Path, index: Path, row_bytes: int, identities: np.ndarray) -> None:
    """Drops the rows of images that have left the folder. Runs that are reading keep the old files."""
    records = _records(pixels, index, row_bytes)
    kept = np.flatnonzero(np.isin(records["identity"], identities))
    with pixels.open("rb") as old, replacing(index) as new_index, replacing(pixels) as new:
        for slot in kept.tolist():
            old.seek(slot * row_bytes)
            new.write(old.read(row_bytes))
        new_index.write(records[kept].tobytes())


def _append(
    files: FileImages, identities: np.ndarray, rows: np.ndarray, pixels: BinaryIO, index: BinaryIO, skip_corrupt: bool
) -> None:
    with closing(files.survey(rows)) as decoded:
        for chunk, (block, sizes, failures) in decoded:
            if failures and not skip_corrupt:
                raise next(iter(failures.values()))
            good = ~np.isin(chunk, list(failures)) if failures else slice(None)
            images, records = block.flatten(1).numpy()[good], np.zeros(len(chunk) - len(failures), RECORD)
            records["identity"], records["size"] = identities[chunk[good]], np.array(sizes)[good]
            records["checksum"] = checksums(images, records)
            for file, content in ((pixels, images), (index, records)):
                file.write(content.reshape(-1).view(np.uint8).data)
                file.flush()
