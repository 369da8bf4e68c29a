"""Finding the images in a folder, and their classes."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from harness.data.cache.identity import identity_of
from harness.data.samples import UNLABELLED, Task
from harness.data.sources.layout import find_splits, question_classes
from harness.data.sources.walking import Walk, subfolders
from harness.errors import InputError, require
from harness.notices import notice


@dataclass(frozen=True)
class Listing:
    paths: list[str]
    labels: list[int]


@dataclass(frozen=True)
class Files:
    """All the images of a folder or a table.

    Attributes:
        rows: Each split's images, by their numbers here.
        labels: As `Split.labels`.
        names: What the table calls the images.
        groups: Each image's value in the table's group column.
        columns: The options by which the table was read.
    """

    classes: list[str]
    rows: dict[str, np.ndarray]
    paths: list[str]
    labels: np.ndarray
    task: Task = "single_label"
    names: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def group_hashes(self) -> np.ndarray:
        return np.array([identity_of(ascii(name).encode()) for name in self.groups], np.uint64)


def folder_files(root: Path, classes: list[str] | None, sole_split: str, task: Task | None) -> Files:
    if sole_split == "predict":
        classes = classes or list_folder(root, None, "train")[0]
        listings = {"predict": list_everything(root, classes if task in (None, "single_label") else [])}
    else:
        require(root.is_dir(), f"{root} is a single file. Give a folder of images, or a .csv table of their labels.")
        require(task in (None, "single_label"), f"A folder gives each image one class. For {task}, give a .csv table.")
        classes, listings = list_folder(root, classes, sole_split)
    paths: list[str] = []
    rows = {}
    for name, listing in listings.items():
        rows[name] = len(paths) + np.arange(len(listing.paths))
        paths += listing.paths
    labels = np.concatenate([listing.labels for listing in listings.values()], dtype=np.int64)
    return Files(classes, rows, paths, labels, task or "single_label")


def list_folder(root: Path, classes: list[str] | None, sole_split: str) -> tuple[list[str], dict[str, Listing]]:
    """The class map and each split's files.

    Args:
        root: Holds train/, val/ and test/, or just class folders.
        classes: A trained model's class map. By default the training set makes it.
        sole_split: The split that bare class folders are taken for.
    """
    folders = _split_folders(root, classes or []) or {sole_split: root}
    require("train" in folders or classes, f"{root} has no train/ folder. Add one, with a folder per class.")
    walk = Walk()
    found = {split: _by_class(folder, walk, labelled=split != "test") for split, folder in folders.items()}
    walk.mention_passed_over()
    if classes is None:
        classes = list(found["train"])
        require(
            len(classes) > 1,
            f"{folders['train']} has only the class '{classes[0]}'. It needs at least two. If the classes are inside "
            "that folder, give it as --data.",
        )
        question_classes(folders["train"], _children(folders["train"]))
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


def list_everything(root: Path, classes: list[str]) -> Listing:
    """Every image at any depth. The labels come from the depth at which most folders have a class's name."""
    if root.is_file():
        return Listing([str(root)], [UNLABELLED])
    numbers, walk = {name: number for number, name in enumerate(classes)}, Walk()
    paths = walk.loose_images(root)
    for name, folder in subfolders(root).items():
        paths += walk.images(folder, name if name in numbers else "")
    walk.mention_passed_over()
    require(paths, f"{root} holds no images.")
    parts = [Path(normalize("NFC", path)).parts[len(root.parts) : -1] for path in paths]
    known = Counter(depth for names in parts for depth, name in enumerate(names) if name in numbers)
    depth = max(sorted(known), key=known.__getitem__, default=0)
    return Listing(paths, [numbers.get(names[depth], UNLABELLED) if names[depth:] else UNLABELLED for names in parts])


def _children(folder: Path) -> dict[str, list[str]]:
    return {name: list(subfolders(path)) for name, path in subfolders(folder).items()}


def _split_folders(root: Path, classes: list[str]) -> dict[str, Path]:
    paths, children = subfolders(root), _children(root)
    folders = {}
    for split, name in find_splits(root, children, classes).items():
        # An archive unpacked into a folder of its own name gives seg_train/seg_train/.
        doubled = children[name] == [name] and name not in classes
        folders[split] = subfolders(paths[name])[name] if doubled else paths[name]
    return folders


def _by_class(folder: Path, walk: Walk, labelled: bool) -> dict[str, list[str]]:
    """Images with no class folder come under the name ''."""
    files: dict[str, list[str]] = {}
    for name, path in subfolders(folder).items():
        if paths := walk.images(path, name):
            files[name] = paths
        else:
            notice(f"{path} holds no images, so it is not a class.")
    loose = walk.loose_images(folder)
    if not files:
        walk.mention_passed_over()
    require(files or loose, f"{folder} holds no images. Put them in a folder per class, such as cat/1.jpg.")
    require(files or not labelled, f"The images in {folder} have no classes. Put them in a folder per class.")
    if files and loose:
        notice(f"Ignoring {len(loose)} image(s) outside any class folder, such as {loose[0]}.")
    return files or {"": loose}
