"""Writing files so that a kill or a full disk loses nothing, and users' text stays text."""

import csv
import errno
import io
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

from harness.errors import HarnessError, require

PATIENCE_S = 20.0
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(HarnessError):
    """A full disk, or a folder that cannot be written to."""

    @classmethod
    def of(cls, path: object, error: OSError) -> "WriteError":
        return cls(
            f"Could not write {path}: {error.strerror or error}. Any earlier version of it is intact. "
            "Free some space or fix the folder's permissions."
        )


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "harness"
    return Path(os.environ.get("HARNESS_CACHE") or default)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError.of(path, error) from error


@contextmanager
def made_folder(folder: Path, numbered: bool = False) -> Iterator[Path]:
    """The folder, or if `numbered` a FOLDER_N that no other process gets. What stays empty is removed again."""
    made = [each for each in folder.parents if not each.exists()]
    try:
        for path in (Path(f"{folder}_{number}") for number in itertools.count()) if numbered else [folder]:
            try:
                folder.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    path.mkdir()
                    made.insert(0, path)
                    break
            except OSError as error:
                raise WriteError.of(path, error) from error
        yield path
    finally:
        for path in made:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder. Its files move into `folder` once all of them are whole; otherwise nothing is left."""
    try:
        with made_folder(folder), TemporaryDirectory(prefix=".partial", dir=folder) as scratch:
            yield Path(scratch)
            for file in list(Path(scratch).iterdir()):
                file.replace(folder / file.name)
    except (OSError, WriteError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        raise (WriteError.of(f"to {folder}", cause) if isinstance(cause, OSError) else error) from cause


def persist(write: Callable[[], None]) -> None:
    """For a write that has no later chance. A disk is often full for a few seconds only."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return write()
        except HarnessError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(PATIENCE_S / 20)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with replacing(path) as file:
        file.write(text.encode(encoding, errors="backslashreplace"))


def write_json(path: Path, document: dict[str, Any]) -> None:
    finite = json.loads(json.dumps(document), parse_constant=lambda _: None)  # JSON has no NaN or infinity
    write_text(path, json.dumps(finite, indent=2) + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    # Without the byte-order mark, Excel misreads accents.
    write_text(path, csv_text(rows), "utf-8-sig")


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula. It reads a signed number as the number."""
    if isinstance(cell, str) and re.fullmatch(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", cell):
        return cell
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def check_format(path: object, found: object, newest: int) -> None:
    version = int(str(found)) if str(found).isdecimal() else 0
    require(version >= 1, f"{path} gives its format as {found!r}; expected a whole number such as {newest}.")
    require(version <= newest, f"{path} has format {version}, but this release reads up to {newest}. Upgrade harness.")
