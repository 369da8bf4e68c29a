"""The image cache's folder: its size limit, the disk's free space, and evicting what was used longest ago."""

import hashlib
import os
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from harness.errors import InputError
from harness.files import cache_folder

GIB = 2**30
DEFAULT_LIMIT_GIB = 100
_RESERVE = 2 * GIB  # of the disk, for checkpoints


class CacheFull(Exception):
    """Its text says why, and what would help."""


class CacheBudget:
    """One data folder's entries in the cache. An entry is the files that share a stem."""

    def __init__(self, root: Path) -> None:
        self.folder = cache_folder() / "images"
        self._key = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:24]
        self._in_use: set[str] = set()

    def entry(self, name: str) -> Path:
        """A stem, whose files are then spared by `reserve`."""
        self._in_use.add(stem := f"{self._key}-{name}")
        return self.folder / stem

    def reserve(self, wanted: int) -> None:
        """Evicts nothing unless that makes enough room."""
        entries: defaultdict[str, dict[Path, os.stat_result]] = defaultdict(dict)
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if path.suffix != ".lock" and not path.name.startswith("."):
                    entries[path.stem][path] = path.stat()
        sizes = {stem: sum(status.st_size for status in files.values()) for stem, files in entries.items()}
        limit, free = _limit(), shutil.disk_usage(self.folder).free
        over_limit, over_disk = sum(sizes.values()) + wanted - limit, wanted + min(wanted, _RESERVE) - free
        excess, spare = max(over_limit, over_disk), entries.keys() - self._in_use
        if excess <= sum(sizes[stem] for stem in spare):
            for stem in sorted(spare, key=lambda stem: max(status.st_mtime_ns for status in entries[stem].values())):
                # One that is locked is being filled. One that is only being read lives on as an open file.
                if excess > 0 and _evicted(self.folder / f"{stem}.lock", list(entries[stem])):
                    excess -= sizes[stem]
        if excess > 0:
            needed = f"they need {wanted / GIB:,.1f} GiB more"
            if over_disk > over_limit:
                raise CacheFull(
                    f"{needed}, and its disk has {free / GIB:,.1f} GiB free. Set HARNESS_CACHE to another disk"
                )
            raise CacheFull(f"{needed}, and its limit is {limit / GIB:g} GiB. Raise HARNESS_CACHE_GIB")


def _evicted(lock: Path, files: list[Path]) -> bool:
    with suppress(OSError), FileLock(lock, timeout=0):
        for path in files:
            path.unlink(missing_ok=True)
        return True
    return False


def _limit() -> float:
    given = os.environ.get("HARNESS_CACHE_GIB") or DEFAULT_LIMIT_GIB
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * GIB
    raise InputError(f"HARNESS_CACHE_GIB must be a number of GiB, such as 200, not '{given}'.")
