"""Finding the images in a folder, and their classes."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.data.images import EXTENSIONS
from harness.errors import InputError, require
from harness.notices import notice

_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_UNSUPPORTED = {".cr2", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nef", ".svg"}
UNLABELLED = -1


@dataclass(frozen=True)
class Listing:
    paths: list[str]
    labels: list[int]


def list_folder(root: Path, classes: list[str] | None, sole_split: str) -> tuple[list[str], dict[str, Listing]]:
    """The class map and each split's files.

    Args:
        root: Holds train/, val/ and test/, or just class folders.
        classes: A trained model's class map. By default the training set makes it.
        sole_split: The split that bare class folders are taken for.
    """
    folders = _split_folders(root) or {sole_split: root}
    require("train" in folders or classes, f"{root} has no train/ folder. Add one, with a folder per class.")
    found = {split: _by_class(folder, labelled=split != "test") for split, folder in folders.items()}
    if classes is None:
        classes = list(found["train"])
        require(len(classes) > 1, f"{folders['train']} has only the class '{classes[0]}'. It needs at least two.")
    numbers = {name: number for number, name in enumerate(classes)} | {"": UNLABELLED}
    listings = {}
    for split, files in found.items():
        for name in files.keys() - numbers.keys():
            raise InputError(
                f"{folders[split]} has the class '{name}', which the training set lacks. Rename or remove that folder."
            )
        labels = [numbers[name] for name, paths in files.items() for _ in paths]
        listings[split] = Listing([path for paths in files.values() for path in paths], labels)
    return classes, listings


def _split_folders(root: Path) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    others = []
    for entry in filter(os.DirEntry.is_dir, _entries(root)):
        if split := _SPLITS.get(entry.name.lower()):
            require(split not in folders, f"{root} has two {split} folders. Keep one.")
            folders[split] = Path(entry.path)
        else:
            others.append(entry.name)
    # Pictures of trains are a class like any other.
    if list(folders) == ["train"] and others and not any(map(os.DirEntry.is_dir, _entries(folders["train"]))):
        return {}
    if folders and others:
        notice(f"Only train/, val/ and test/ are read in {root}, not {', '.join(others[:5])}.")
    return folders


def _by_class(folder: Path, labelled: bool) -> dict[str, list[str]]:
    """Images with no class folder come under the name ''."""
    files: dict[str, list[str]] = {}
    entries = _entries(folder)
    for entry in filter(os.DirEntry.is_dir, entries):
        if paths := list(_images(_entries(entry.path), {Path(entry.path).resolve()})):
            require(_name(entry) not in files, f"{folder} has two folders called '{_name(entry)}'. Merge them.")
            files[_name(entry)] = paths
        else:
            notice(f"{entry.path} holds no images, so it is not a class.")
    loose = list(_images([entry for entry in entries if not entry.is_dir()], set()))
    require(files or loose, f"{folder} holds no images. Put them in a folder per class, such as cat/1.jpg.")
    require(files or not labelled, f"The images in {folder} have no classes. Put them in a folder per class.")
    if files and loose:
        notice(f"Ignoring {len(loose)} image(s) outside any class folder, such as {loose[0]}.")
    return files or {"": loose}


def _images(entries: list[os.DirEntry], visited: set[Path]) -> Iterator[str]:
    unsupported = []
    for entry in entries:
        extension = "." + entry.name.rpartition(".")[2].lower()
        if entry.is_dir():
            if (real := Path(entry.path).resolve()) not in visited:  # links can form a loop
                visited.add(real)
                yield from _images(_entries(entry.path), visited)
        elif extension in EXTENSIONS:
            yield entry.path
        elif extension in _UNSUPPORTED:
            unsupported.append(entry.path)
    if unsupported:
        notice(f"Ignoring {len(unsupported)} file(s) such as {unsupported[0]}. Convert them to PNG or JPEG.")


def _entries(folder: str | Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    return sorted(visible, key=_name)


def _name(entry: os.DirEntry) -> str:
    """macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", entry.name)
