"""Reading batches from the memory-mapped cache, ahead of their use."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from harness.data.cache.decoding import FileImages
from harness.data.samples import Block

RECORD = np.dtype([("identity", "<u8"), ("checksum", "<u8"), ("size", "<u4", 2)])

_THREADS = min(8, os.cpu_count() or 1)
_BYTES_A_THREAD = 2**21
_BATCHES_AHEAD = 2


def checksums(rows: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Sums of 64-bit words. They keep up with a GPU, which a CRC does not, and any one flipped bit changes them."""
    whole = rows.shape[1] // 8 * 8
    total = rows[:, :whole].view(np.uint64).sum(axis=1) + rows[:, whole:].sum(axis=1, dtype=np.uint64)
    return total + records["identity"] + np.ascontiguousarray(records["size"]).view(np.uint64)[:, 0]


class MappedImages:
    """Each row is checked when it is first read, and a damaged one is decoded again from `files`.

    Args:
        slots: Each file's row, or -1 if it could not be decoded.
        trusted_from: Rows from here on have only just been written.
    """

    kept_in = "cache"

    def __init__(
        self, files: FileImages, slots: np.ndarray, pixels: Path, index: Path, count: int, trusted_from: int
    ) -> None:
        self.files, self.slots, self.shape = files, slots, files.shape
        self._checked = np.arange(count) >= trusted_from
        if count:  # an empty file cannot be mapped
            self._rows = np.asarray(np.memmap(pixels, np.uint8, "r+", shape=(count, math.prod(self.shape))))
            self._records = np.asarray(np.memmap(index, RECORD, "r+", shape=(count,)))

    def read(self, batches: Sequence[np.ndarray], pin: bool = False) -> Iterator[Block]:
        pending: deque[tuple[torch.Tensor, np.ndarray, list[Future]]] = deque()

        def oldest() -> Block:
            block, numbers, copies = pending.popleft()
            for copy in copies:
                copy.result()
            return block, self._records["size"][self.slots[numbers]].astype(np.int64)

        with ThreadPoolExecutor(_THREADS) as pool:
            for numbers in batches:
                # Allocated here, so that the threads never call CUDA, which could spoil a graph's capture.
                # torch reuses a pinned block only when the copies from it have finished.
                block = torch.empty(len(numbers), *self.shape, dtype=torch.uint8, pin_memory=pin)
                parts = max(1, min(_THREADS, len(numbers), block.nbytes // _BYTES_A_THREAD))
                outs = np.array_split(block.flatten(1).numpy(), parts)
                shares = zip(np.array_split(numbers, parts), outs, strict=True)
                pending.append((block, numbers, [pool.submit(self._gather, *share) for share in shares]))
                if len(pending) > _BATCHES_AHEAD:
                    yield oldest()
            while pending:
                yield oldest()

    def _gather(self, numbers: np.ndarray, out: np.ndarray) -> None:
        slots = self.slots[numbers]
        # Noted before the copy, since another thread may be mending one of these rows.
        checked = self._checked[slots].all()
        np.take(self._rows, slots, axis=0, out=out, mode="clip")  # the default mode would copy twice
        if checked:
            return
        records = self._records[slots]
        for at in np.flatnonzero(checksums(out, records) != records["checksum"]):
            record = records[at : at + 1]
            record["size"] = self.files.frame.fill(out[at], self.files.paths[numbers[at]])
            record["checksum"] = checksums(out[at : at + 1], record)
            self._rows[slots[at]], self._records[slots[at]] = out[at], record[0]
        self._checked[slots] = True
