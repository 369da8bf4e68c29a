"""An image's identity: 64 bits of the hash of its file's bytes, which its name and place do not change."""

import hashlib
import os
import stat
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from harness.data.cache.memos import load_memo, save_memo
from harness.progress import waiting_bar

_CHUNK = 256
_READERS = 8
_QUICK_CHUNK_S = 0.03  # files that come faster take several times as long in threads, which wait for each other
_SMALL = 2**20
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def identify(paths: Sequence[str], memo: Path) -> np.ndarray:
    """The files' identities. Those in `memo` are not read again while their size and times stay the same."""
    stamps = np.fromiter(map(_stamp, paths), np.uint64, len(paths))
    known_stamps, known = np.frombuffer(load_memo(memo), np.uint64).reshape(2, -1)
    places = positions(stamps, known_stamps)
    identities = np.zeros(len(paths), np.uint64)
    identities[places >= 0] = known[places[places >= 0]]
    missing = np.flatnonzero(places < 0)
    if len(missing):
        try:
            _read(paths, missing, identities)
        finally:  # an interrupted pass goes on from here
            save_memo(memo, [np.stack([stamps, identities])[:, identities != 0].tobytes()])
    return identities


def identity_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def positions(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each wanted value is, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    found = order[np.searchsorted(among, wanted, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[found] == wanted, found, -1)


def scrambled(values: np.ndarray, salt: np.ndarray | int) -> np.ndarray:
    """Evenly spread 64-bit numbers, unrelated from one salt to the next. It is SplitMix64's output function."""
    mixed = values + np.atleast_1d(salt).astype(np.uint64) * _GOLDEN_RATIO
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def _read(paths: Sequence[str], rows: np.ndarray, identities: np.ndarray) -> None:
    def read_chunk(chunk: np.ndarray) -> int:
        identities[chunk] = np.array([_identity(paths[row]) for row in chunk], np.uint64)
        return len(chunk)

    chunks, deadline = deque(np.split(rows, range(_CHUNK, len(rows), _CHUNK))), time.monotonic() + _QUICK_CHUNK_S
    with ThreadPoolExecutor(_READERS) as pool, waiting_bar("Reading", len(rows)) as bar:
        while chunks and time.monotonic() < deadline:
            bar.update(read_chunk(chunks.popleft()))
            deadline += _QUICK_CHUNK_S
        try:
            for count in pool.map(read_chunk, chunks):
                bar.update(count)
        finally:
            pool.shutdown(cancel_futures=True)


def _identity(path: str) -> int:
    """0 if the file cannot be read, which decoding then reports."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):  # noqa: PTH116 - a Path for each file is slow
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                if status.st_size <= _SMALL:  # file_digest's buffer would cost more than the file
                    return identity_of(file.read(status.st_size))
                return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8], "little")
    return 0


def _stamp(path: str) -> int:
    times: tuple[int, ...] = ()
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116
        # ctime also catches a file that was replaced with its modification time kept.
        times = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return identity_of(os.fsencode(f"{times}{path}"))
