"""Telling split folders from class folders, and saying so when that is in doubt."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from harness.errors import require
from harness.notices import notice

Children = Mapping[str, Collection[str]]  # each folder's name, and the names of the folders in it

_USUAL = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_WORDS = _USUAL | {"training": "train", "trn": "train", "testing": "test", "tests": "test", "tst": "test"}
_WORDS |= dict.fromkeys(("validate", "validating", "dev", "eval", "evaluation", "holdout"), "val")
_FILLER = "(?:data ?set|data|set|split|images?|imgs?|folder|dir)"


def split_named(name: str) -> str | None:
    """The split that a name such as Training, test_set, val2017, trainImages or seg_train suggests."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = {_WORDS.get(re.sub(f"{_FILLER}$", "", word)) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None


def find_splits(root: Path, children: Children, classes: Collection[str]) -> dict[str, str]:
    """The name of each split's folder, or nothing if `root` holds classes. A model's `classes` settle doubts."""
    candidates = {name: split for name in children if (split := split_named(name))}
    if set(children) <= set(classes) and not any(set(children[name]) & set(classes) for name in candidates):
        return {}
    usual = {name: split for name, split in candidates.items() if name.lower() in _USUAL}
    unusual = {name: split for name, split in candidates.items() if split not in usual.values()}
    chosen = usual | (unusual if _are_splits(usual | unusual, children, classes) else {})
    others = [name for name in children if name not in chosen]
    # Pictures of trains are a class like any other.
    if list(chosen.values()) == ["train"] and others and not children[next(iter(chosen))]:
        return {}
    folders: dict[str, str] = {}
    for name, split in chosen.items():
        require(split not in folders, f"{root} has two {split} folders, {folders.get(split)} and {name}. Keep one.")
        folders[split] = name
    if folders and others:
        notice(f"Only {', '.join(f'{name}/' for name in chosen)} of {root} can be used, not {', '.join(others[:5])}.")
    return folders


def _are_splits(candidates: dict[str, str], children: Children, classes: Collection[str]) -> bool:
    """bullet_train and test_tube are classes, so a name alone does not decide."""
    inside = [set(children[name]) for name in candidates]
    if any(names & set(classes) for names in inside):
        return True
    different = len(set(candidates.values())) > 1
    training = any(children[name] for name, split in candidates.items() if split == "train")
    plain = all(re.fullmatch(f"[^a-z]*[a-z]+[^a-z]*{_FILLER}?[^a-z]*", name.lower()) for name in candidates)
    if len(candidates) == len(children):
        return (training and (different or plain)) or (different and plain)
    shared = sum(map(len, inside)) > len(set().union(*inside))
    return training and (plain or (different and shared))


def question_classes(folder: Path, children: Children) -> None:
    """Class folders that are divided alike may be splits under unknown names, or may hold the splits."""
    divided = {name: set(inside) for name, inside in children.items() if len(inside) > 1}
    if len(divided) < 2 or len(common := sorted(set.intersection(*divided.values()))) < 2:
        return
    names, inner = (", ".join(list(each)[:3]) + ", ..." * (len(each) > 3) for each in (divided, common))
    if len(set(map(split_named, common)) - {None}) > 1:
        advice = "To keep those apart, put the splits outside the classes, as in train/cat/1.jpg."
    else:
        advice = "If those are the classes, name the outer folders train, val and test."
    notice(f"The classes of {folder} are taken to be {names}, each with all of its folders {inner}. {advice}")
