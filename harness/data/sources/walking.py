"""Walking folders without being misled by links."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from harness.data.cache.reading import EXTENSIONS
from harness.errors import InputError, require
from harness.notices import notice

# What lies beside pictures, and needs no mention.
_NEVER_PICTURES = {".csv", ".db", ".ini", ".json", ".md", ".py", ".tsv", ".txt", ".xml", ".yaml", ".yml"}
_NEVER_FOLDERS = EXTENSIONS | _NEVER_PICTURES | {".dcm", ".gz", ".heic", ".svg", ".tar", ".zip"}


class Walk:
    """One pass over a data set. It remembers the class of every real folder, so that no link can give it another."""

    def __init__(self) -> None:
        self._classes: dict[Path, tuple[str, Path]] = {}
        self._passed_over: list[str] = []

    def loose_images(self, folder: Path) -> list[str]:
        return [entry.path for entry in _entries(folder) if not entry.is_dir() and self._is_image(entry)]

    def mention_passed_over(self) -> None:
        if paths := self._passed_over:
            some = ", ".join(list({Path(path).suffix.lower(): path for path in reversed(paths)}.values())[:5])
            notice(f"Ignoring {len(paths):,} file(s) such as {some}. If they are pictures, save them as PNG or JPEG.")

    def _is_image(self, entry: os.DirEntry) -> bool:
        if (extension := _extension(entry)) not in EXTENSIONS and extension not in _NEVER_PICTURES:
            self._passed_over.append(entry.path)
        return extension in EXTENSIONS

    def images(self, folder: Path, label: str) -> list[str]:
        """The images in a class's folder and below it. A folder that is linked twice counts once."""
        return list(self._images(folder, label, set()))

    def _images(self, folder: Path, label: str, visited: set[Path]) -> Iterator[str]:
        real = folder.resolve()
        if real in visited:
            return
        visited.add(real)
        first_label, first_folder = self._classes.setdefault(real, (label, folder)) if label else (label, folder)
        require(
            first_label == label,
            f"{first_folder} and {folder} are one folder, so its images would be both '{first_label}' and '{label}'. "
            "Remove the link.",
        )
        found = _entries(folder)
        if not found and folder.is_symlink():
            notice(f"The link {folder} leads to an empty folder, {real}. Is its disk mounted?")
        for entry in found:
            if entry.is_dir():
                yield from self._images(Path(entry.path), label, visited)
            elif self._is_image(entry):
                yield entry.path


def _entries(folder: Path, files: bool = True) -> list[os.DirEntry]:
    """What is visible in a folder, by name, without links that lead back up."""
    try:
        with os.scandir(folder) as found:
            visible = [entry for entry in found if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    sound = (entry for entry in visible if not entry.is_symlink() or _can_follow(entry))
    return sorted((entry for entry in sound if files or entry.is_dir()), key=_name)


def subfolders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for entry in _entries(folder, files=False):
        require(_name(entry) not in found, f"{folder} has two folders called '{_name(entry)}'. Merge them.")
        found[_name(entry)] = Path(entry.path)
    return found


def _name(entry: os.DirEntry) -> str:
    """macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", entry.name)


def _can_follow(link: os.DirEntry) -> bool:
    try:
        link.stat()
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        if missing and _extension(link) in _NEVER_FOLDERS:
            return True  # an image's is reported when it is read, and can be skipped
        raise InputError(
            f"Cannot follow the link {link.path} to {Path(link.path).readlink()}: {error.strerror}. "
            f"{'Mount or restore its target, or remove' if missing else 'Mend or remove'} the link."
        ) from None
    if not link.is_dir():
        return True
    path = Path(link.path)
    if any(above.resolve().is_relative_to(path.resolve()) for above in path.absolute().parents):
        notice(f"Ignoring the link {path}, which leads back to {path.resolve()}.")
        return False
    return True


def _extension(entry: os.DirEntry) -> str:
    return "." + entry.name.rpartition(".")[2].lower()
