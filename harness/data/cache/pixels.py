"""Decoding images once into the cache, and reading batches from it ahead of their use.

An entry is NAME.pixels, a row of bytes for each image, and NAME.index, a record for each row. An image is found by its
identity, so renaming it decodes nothing. A row is written before its record, so an interrupted decode loses nothing.
"""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import torch
from filelock import FileLock

from harness.data.cache.budget import CacheBudget
from harness.data.cache.decoding import FileImages
from harness.data.cache.frame import FOUND
from harness.data.cache.identity import positions
from harness.data.samples import Block
from harness.errors import HarnessError
from harness.files import replacing
from harness.notices import notice

_FORMAT = 3
_RECORD = np.dtype([("identity", "<u8"), ("checksum", "<u8"), ("size", "<u4", 2)])
_THREADS = min(8, os.cpu_count() or 1)
_BYTES_A_THREAD = 2**21
_BATCHES_AHEAD = 2


class CachedImages:
    """Decodes those of the `wanted` files that the cache lacks. Raises CacheFull or OSError if it cannot hold them.

    The file is read, not mapped: a mapping kills the process once another host has evicted or shortened the file.

    Args:
        identities: Of all `files`. That of a file which has been rewritten since is corrected.

    Attributes:
        slots: Each file's row, or -1 if it has none.
    """

    kept_in = "cache"

    def __init__(
        self, files: FileImages, identities: np.ndarray, wanted: np.ndarray, budget: CacheBudget, skip_corrupt: bool
    ) -> None:
        self.files, self.shape, self._row_bytes = files, files.shape, math.prod(files.shape)
        stem = budget.entry(f"v{_FORMAT}-{files.frame.name}")
        stem.parent.mkdir(parents=True, exist_ok=True)
        self._paths = stem.with_suffix(".pixels"), stem.with_suffix(".index")
        with FileLock(stem.with_suffix(".lock")):  # other ranks wait here, then find the work done
            self._compact(identities)
            while True:  # once more if a file has changed, since its copies then need a row of their own
                self._records = self._stored()
                self.slots = positions(identities, self._records["identity"])
                if not len(wanted := wanted[self.slots[wanted] < 0]):
                    break
                missing = np.sort(wanted[np.unique(identities[wanted], return_index=True)[1]])
                budget.reserve(len(missing) * self._row_bytes)
                self._append(missing, identities, skip_corrupt)
                wanted = np.setdiff1d(wanted, missing)
            # Kept open, so that this host's evictions and compactions leave the run its rows.
            self._pixels, self._index = (path.open("r+b", buffering=0) for path in self._paths)

    def __reduce__(self) -> tuple:
        """Open files cannot go to a spawned process."""
        return FileImages, (self.files.paths, self.files.frame, self.files.workers)

    def __del__(self) -> None:
        with suppress(AttributeError, OSError):
            self._pixels.close()
            self._index.close()

    def _stored(self) -> np.ndarray:
        for path in self._paths:
            path.touch()  # which also marks it as used
        pixels, index = (path.stat().st_size for path in self._paths)
        return np.fromfile(self._paths[1], _RECORD, min(pixels // self._row_bytes, index // _RECORD.itemsize))

    def _compact(self, identities: np.ndarray) -> None:
        """Drops the rows of images that have left the folder, once they are the greater part."""
        records, (pixels, index) = self._stored(), self._paths
        kept = np.flatnonzero(np.isin(records["identity"], identities))
        if 2 * len(kept) < len(records):
            # The disk may be too full for the copy.
            with suppress(HarnessError), pixels.open("rb") as old, replacing(index) as listed, replacing(pixels) as new:
                for slot in kept.tolist():
                    old.seek(slot * self._row_bytes)
                    new.write(old.read(self._row_bytes))
                listed.write(records[kept].tobytes())

    def _append(self, rows: np.ndarray, identities: np.ndarray, skip_corrupt: bool) -> None:
        with self._paths[0].open("r+b") as pixels, self._paths[1].open("r+b") as index:
            pixels.seek(len(self._records) * self._row_bytes)
            index.seek(self._records.nbytes)
            index.truncate()
            with closing(self.files.survey(rows, skip_corrupt)) as chunks:
                for chunk, block, found in chunks:
                    identities[chunk] = found["identity"]
                    images = block.reshape(len(block), self._row_bytes)
                    for file, content in ((pixels, images), (index, _records(images, found))):
                        file.write(content.reshape(-1).view(np.uint8).data)
                        file.flush()

    def read(self, batches: Sequence[np.ndarray], pin: bool = False) -> Iterator[Block]:
        pending: deque[tuple[torch.Tensor, list[Future]]] = deque()

        def oldest() -> Block:
            block, parts = pending.popleft()
            return block, np.concatenate([part.result() for part in parts]).astype(np.int64)

        with ThreadPoolExecutor(_THREADS) as pool:
            for numbers in batches:
                # Allocated here, so that the threads never call CUDA, which could spoil a graph's capture.
                # torch reuses a pinned block only when the copies from it have finished.
                block = torch.empty(len(numbers), *self.shape, dtype=torch.uint8, pin_memory=pin)
                parts = max(1, min(_THREADS, len(numbers), block.nbytes // _BYTES_A_THREAD))
                outs = np.array_split(block.flatten(1).numpy(), parts)
                shares = zip(np.array_split(numbers, parts), outs, strict=True)
                pending.append((block, [pool.submit(self._gather, *share) for share in shares]))
                if len(pending) > _BATCHES_AHEAD:
                    yield oldest()
            while pending:
                yield oldest()

    def _gather(self, numbers: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Returns the images' sizes. A row that is damaged or gone fails its checksum, and is decoded again."""
        slots = self.slots[numbers]
        with suppress(OSError):
            for slot, row in zip(slots.tolist(), out, strict=True):
                os.preadv(self._pixels.fileno(), [row], slot * self._row_bytes)
        records = self._records[slots]
        for at in np.flatnonzero(_records(out, records)["checksum"] != records["checksum"]):
            records[at] = self._mend(int(slots[at]), self.files.paths[numbers[at]], out[at : at + 1])
        return records["size"]

    def _mend(self, slot: int, path: str, row: np.ndarray) -> np.ndarray:
        frame = self.files.frame
        record = _records(row, np.array([frame.fill(row[0], frame.read(path))], FOUND))
        if record["identity"] != self._records["identity"][slot]:
            notice(f"{path} has changed since the run began, and the cache has lost it. The run gets the new picture.")
            return record[0]
        self._records[slot] = record[0]
        with suppress(OSError):
            os.pwrite(self._pixels.fileno(), row.data, slot * self._row_bytes)
            os.pwrite(self._index.fileno(), record.tobytes(), slot * _RECORD.itemsize)
        return record[0]


def _records(rows: np.ndarray, found: np.ndarray) -> np.ndarray:
    """The checksum is a sum of 64-bit words. That keeps up with a GPU, and any one flipped bit changes it."""
    records, whole = np.zeros(len(rows), _RECORD), rows.shape[1] // 8 * 8
    records["identity"], records["size"] = found["identity"], found["size"]
    total = rows[:, :whole].view(np.uint64).sum(axis=1) + rows[:, whole:].sum(axis=1, dtype=np.uint64)
    records["checksum"] = total + records["identity"] + np.ascontiguousarray(records["size"]).view(np.uint64)[:, 0]
    return records
