"""A table of images and their labels, groups and splits. Obvious columns are found, and announced."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from harness.data.interface import DataRequest
from harness.data.samples import UNLABELLED, Task
from harness.data.sources.holdout import History
from harness.data.sources.labels import find_task, plain, read_labels, truth
from harness.data.sources.layout import split_named
from harness.data.sources.listing import Files
from harness.data.sources.locating import Locator, find_images
from harness.data.sources.sheet import Sheet, is_empty, key, read_sheet
from harness.errors import InputError, require
from harness.notices import notice

_LABEL = re.compile(r"(label|class|target|tag)(s|es)?|category|y")
_GROUP = re.compile(r"(patient|participant|person|lesion|video|(subject|case|group))(_?(id|no|nr|number|name|code))?")
_VALIDATES = re.compile(r"(is_?)?val(id|idation)?")
_LEAST_GROUPS = 10  # under a vague name such as group or subject, fewer are more likely the arms of a trial


@dataclass(frozen=True)
class Columns:
    """`ImageData` describes them."""

    image_column: str | None = None
    image_folder: str | None = None
    label_column: str | list[str] | None = None
    group_column: str | None = None
    split_column: str | None = None


def table_files(path: Path, given: Columns, task: Task | None, needs: DataRequest, skip_missing: bool) -> Files:
    sheet, predicting = read_sheet(path), needs.sole_split == "predict"
    given = _as_trained(given, sheet, needs.history) if needs.history else given
    image, locator = find_images(sheet, _named(sheet, given.image_column) or list(sheet.columns), given.image_folder)
    require(
        not any(path.endswith(image[-4:]) for path in locator.find(image)),
        f"{path} begins with an image. Add a first row of column names, such as image,label.",
    )
    labelling = _named(sheet, given.label_column)
    others = [name for name in sheet.columns if name not in (image, *labelling)]
    (split,) = _named(sheet, given.split_column) or _sole([name for name in others if _holds_splits(sheet, name)])
    (group,) = _named(sheet, given.group_column) or [_group_column(sheet, [] if predicting else others)]
    if predicting:
        split = group = ""
    elif not labelling:
        labelling = _label_column(sheet, [name for name in others if name != split], group)
    task = task or (find_task(sheet, labelling) if labelling else "single_label")
    splits = _splits(sheet, split) if split else np.full(len(sheet.rows), needs.sole_split)
    require("train" in splits or needs.classes or predicting, f"No row of {path} has train under {split}.")
    if labelling:
        optional = splits == "predict"
        if not any(
            not is_empty(sheet.columns[name][at]) for name in labelling for at in np.flatnonzero(splits == "test")
        ):
            optional |= splits == "test"  # as in a competition
        classes, labels = read_labels(sheet, labelling, task, needs.classes, optional)
    else:
        require(needs.classes, "The model's classes are unknown. Set --data.label_column.")
        classes, labels = needs.classes or [], np.full(len(sheet.rows), UNLABELLED)
    paths = _paths(sheet, image, locator, skip_missing)
    kept = np.ones(len(paths), bool) if predicting else _first_mentions(sheet, image, paths, labels, splits)
    rows = {name: np.flatnonzero(splits[kept] == name) for name in dict.fromkeys(splits[kept].tolist())}
    used = {"image_column": image, "label_column": labelling, "group_column": group, "split_column": split}
    if not given.image_folder or any(value and not getattr(given, name) for name, value in used.items()):
        found = [f"{name.partition('_')[0]}s from {_shown(value)}" for name, value in used.items() if value]
        notice(f"{path.name}: {'; '.join([f'{found[0]}, in {locator.folder}', *found[1:]])}.")
    cells = (paths, sheet.columns[image], read_groups(sheet, group) if group else [])
    paths, names, groups = ([cell for cell, keep in zip(each, kept, strict=False) if keep] for each in cells)
    return Files(classes, rows, paths, labels[kept], task, names, groups, used | {"image_folder": str(locator.folder)})


def _as_trained(given: Columns, sheet: Sheet, history: History) -> Columns:
    """A run keeps its columns and folder. Another table has its columns where it can, and may lack them."""
    trained, changes = dict(history.described.get("columns", {})), {}
    folder = trained.pop("image_folder", "")
    if history.same_place and given.image_folder == history.options.get("image_folder") and Path(folder).is_dir():
        changes["image_folder"] = folder
    for name, columns in trained.items():
        if not (own := getattr(given, name)) or _keys(own) == _keys(columns):
            changes[name] = columns if columns and all(map(sheet.find, _keys(columns))) else None
    return replace(given, **changes)


def _keys(names: str | list[str]) -> list[str]:
    return [key(part) for name in ([names] if isinstance(names, str) else names) for part in name.split(",")]


def _named(sheet: Sheet, names: str | list[str] | None) -> list[str]:
    if isinstance(names, str):
        names = [names] if sheet.find(names) else names.split(",")
    return list(dict.fromkeys(sheet.named(name) for name in names or ()))


def _sole(names: list[str]) -> list[str]:
    require(len(names) < 2, f"The columns {', '.join(names)} all name splits. Choose one with --data.split_column.")
    return names or [""]


def _shown(names: Sequence[str]) -> str:
    return f"'{names}'" if isinstance(names, str) else ", ".join(map(_shown, names[:5])) + ", ..." * (len(names) > 5)


def _label_column(sheet: Sheet, left: list[str], group: str) -> list[str]:
    free = [name for name in left if name != group]
    named = free if len(free) == 1 else [name for name in free if _LABEL.fullmatch(key(name))]
    if len(named) != 1:
        examples = ", ".join(f"{name} ('{sheet.columns[name][0]}')" for name in left[:20]) + ", ..." * (len(left) > 20)
        raise InputError(
            f"Set --data.label_column to the labels of {sheet.path}. It has {examples or 'no more columns'}."
        )
    return named


def _holds_splits(sheet: Sheet, column: str) -> bool:
    cells = set(sheet.columns[column])
    if _VALIDATES.fullmatch(key(column)) and key(column) != "valid":
        return all(truth(cell) is not None for cell in cells)
    named = key(column) in ("split", "set", "subset", "partition", "usage") and any(map(split_named, cells))
    return named or (len(cells) <= 6 and all(map(split_named, cells)) and "train" in map(split_named, cells))


def _group_column(sheet: Sheet, columns: list[str]) -> str:
    """Of patients and their lesions, it is the patients, who are fewer."""
    counts = {}
    for column in columns:
        if named := _GROUP.fullmatch(key(column)):
            values = set(sheet.columns[column])
            numbered = named[2] != "group" and all(re.search(r"\d", value) for value in values)
            is_vague = named[2] and not named[3] and not numbered
            if (_LEAST_GROUPS if is_vague else 2) <= len(values) < len(sheet.rows):
                counts[column] = len(values)
    chosen = min(counts, key=counts.__getitem__, default="")
    for other in counts:
        pairs = {
            pair for pair in zip(sheet.columns[other], sheet.columns[chosen], strict=True) if not is_empty(pair[0])
        }
        problem = f"Neither {chosen} nor {other} keeps the other's rows together. Choose one with --data.group_column."
        require(len(pairs) == len(dict(pairs)), problem)
    return chosen


def _splits(sheet: Sheet, column: str) -> np.ndarray:
    cells, marks = sheet.columns[column], {True: "val", False: "train", None: None}
    flags = _VALIDATES.fullmatch(key(column))
    splits = {cell: split_named(cell) or (marks[truth(cell)] if flags else None) for cell in dict.fromkeys(cells)}
    for cell in (cell for cell, split in splits.items() if not split):
        raise sheet.fault(cells.index(cell), f"has '{cell}' under {column}, where train, val or test belongs.")
    return np.array([splits[cell] for cell in cells])


def read_groups(sheet: Sheet, column: str) -> list[str]:
    cells = sheet.columns[column]
    groups = {cell: plain(cell).casefold().lstrip("0") for cell in dict.fromkeys(cells)}  # 007 may have become 7
    for cell in filter(is_empty, groups):
        raise sheet.fault(cells.index(cell), f"has no group under {column}. Fill it in, or set --data.group_column.")
    return [groups[cell] for cell in cells]


def _paths(sheet: Sheet, column: str, locator: Locator, skip_missing: bool) -> list[str]:
    cells = sheet.columns[column]
    found = [locator.find(cell) for cell in cells]
    missing = [index for index, paths in enumerate(found) if not paths]
    if missing and not skip_missing:
        more = f", and {len(missing) - 1:,} more rows name missing files" * (len(missing) > 1)
        advice = "Mend the table or --data.image_folder, or pass --data.skip_corrupt true."
        raise sheet.fault(missing[0], f"names '{cells[missing[0]]}', which is not in {locator.folder}{more}. {advice}")
    for index in (index for index, paths in enumerate(found) if len(paths) > 1):
        raise sheet.fault(index, f"names '{cells[index]}', which is both {' and '.join(found[index][:2])}. Say which.")
    absent = {index: f"{locator.folder}/{cells[index]} (row {sheet.rows[index]})" for index in missing}
    return [absent.get(index) or paths[0] for index, paths in enumerate(found)]


def _first_mentions(sheet: Sheet, column: str, paths: list[str], labels: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Marks the rows that repeat no earlier one."""
    firsts: dict[str, int] = {}
    earlier = np.array([firsts.setdefault(path, index) for index, path in enumerate(paths)])
    repeats = np.flatnonzero(earlier != np.arange(len(paths)))
    for index, first in zip(repeats, earlier[repeats], strict=True):
        if splits[index] != splits[first] or not np.array_equal(labels[index], labels[first], equal_nan=True):
            problem = (
                f"gives '{sheet.columns[column][index]}' another label or split than row {sheet.rows[first]} does."
            )
            raise sheet.fault(int(index), f"{problem} Keep one row for each image, with all of its labels.")
    if len(repeats):
        row, first = sheet.rows[repeats[0]], sheet.rows[earlier[repeats[0]]]
        notice(
            f"{len(repeats):,} row(s) of {sheet.path.name} count once, as row {row} does, which repeats row {first}."
        )
    return earlier == np.arange(len(paths))
