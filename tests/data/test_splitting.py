"""No training image ever validates, whatever happens to the folder."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from harness import notices
from harness.data.cache.frame import Frame
from harness.data.interface import DataRequest
from harness.data.module import ImageData
from harness.data.sources.holdout import History, Strata, unpack_members
from harness.data.sources.trained import Source, Trained
from harness.errors import InputError
from tests.helpers import write_images

CLASSES = ["cat", "dog"]
CHANGES = ("add", "remove", "rename", "relabel", "copy", "nest", "move the folder", "save anew")


def add(path, number):
    """The number is in the pixels, so it tells which picture a file shows, whatever its bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (1, 1), (number % 256, number // 256, 0)).save(path, "PNG")


def numbered(root, count, first=0):
    for number in range(first, first + count):
        add(Path(root, CLASSES[number % 2], f"{number}.png"), number)
    return Path(root)


def load(root, run=None, **options):
    """As a new run sees the folder, or as `validate` of an earlier one does."""
    needs = None
    if run:
        same = str(root) == run.source
        history = History(run.describe(), {}, same, True, unpack_members(run.state_dict()))
        trained = Trained.unpack(run.state_dict(), Source(run.source, {}))
        needs = DataRequest(classes=CLASSES, sole_split="train" if same else "val", history=history, trained=trained)
    data = ImageData(str(root), needs, num_workers=0, **{"val_fraction": 0.3, **options})
    assert data.dataset
    return data


def pictures(data, name):
    return [red + 256 * green for red, green, _ in data.dataset.splits[name].pixels.view(-1, 3).tolist()]


def change(root, kind, random, serial):
    files = sorted(root.rglob("*.png"))
    if kind == "move the folder":
        return root.rename(root.with_name(f"moved{serial}"))
    for turn, index in enumerate(random.choice(len(files), 3, replace=False)):
        path, name = files[index], f"{random.integers(10**9)}.png"
        own = root / path.relative_to(root).parts[0]
        if kind == "add":
            add(own / name, 1000 + 3 * serial + turn)
        elif kind == "remove":
            path.unlink()
        elif kind == "copy":
            shutil.copy(path, root / random.choice(CLASSES) / name)
        elif kind == "save anew":
            Image.open(path).copy().save(path, "BMP")
        else:
            places = {"rename": path.parent, "nest": own / "inner", "relabel": root / CLASSES[own.name == "cat"]}
            os.renames(path, places[kind] / name)
    return root


@settings(max_examples=12)
@given(st.lists(st.sampled_from(CHANGES), min_size=1, max_size=5), st.integers(0, 2**32))
def test_no_image_crosses_from_training_to_validation(changes, seed):
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        root = numbered(Path(scratch, "pets"), 40)
        run = load(root, split_seed=seed)
        trained, held = set(pictures(run, "train")), set(pictures(run, "val"))
        for serial, kind in enumerate(changes):
            root = change(root, kind, random, serial)
            validated = set(pictures(load(root, run), "val"))
            assert validated <= held and not validated & trained
            if not {"remove", "save anew"} & set(changes):
                assert validated == held
            if "save anew" not in changes:  # a picture of one pixel has nothing but its bytes to be known by
                new_run = load(root, split_seed=seed)
                assert not set(pictures(new_run, "train")) & set(pictures(new_run, "val"))


def test_a_run_keeps_its_order_of_images_when_they_are_renamed():
    root = numbered("pets", 20)
    shutil.copy(root / "cat/0.png", root / "cat/twin.png")
    run = load(root)
    for path in list(root.rglob("*.png")):
        path.rename(path.with_stem(path.stem[::-1] + "_"))
    assert pictures(load(root, run), "train") == pictures(run, "train") != pictures(load(root), "train")


def strata(labels, units=None, seed=0, task="single_label"):
    lots = np.random.default_rng(seed).integers(2**63, size=len(labels)).astype(np.uint64)
    return Strata(np.arange(len(labels)) if units is None else units, lots, labels, task)


def test_each_class_gives_its_share_and_a_rare_one_an_image():
    labels = np.repeat(np.arange(5), [2000, 200, 4, 2, 1])
    first, second = (strata(labels, seed=seed).hold_out(0.1) for seed in (0, 1))
    assert np.bincount(labels[first], minlength=5).tolist() == [200, 20, 1, 1, 0]
    assert (first & second).sum() < 50
    assert np.bincount(labels[~strata(labels).hold_out(0.999)]).tolist() == [2, 1, 1, 1, 1]


@given(st.integers(0, 2**32), st.booleans())
def test_groups_stay_whole_and_every_class_that_can_is_in_both_splits(seed, several):
    random = np.random.default_rng(seed)
    units, classes = random.integers(0, 60, 300), random.choice(6, 300, p=[0.7, 0.2, 0.07, 0.01, 0.01, 0.01])
    marks = np.eye(6, dtype=bool)[classes] | (several & (random.random((300, 6)) < 0.01))
    drawn = strata(marks if several else classes, units, seed, "multi_label" if several else "single_label")
    held, folds = drawn.hold_out(0.2), drawn.folds(4)
    assert not set(units[held]) & set(units[~held]) and len(set(zip(units, folds, strict=True))) == len(set(units))
    assert 0.12 < held.mean() < 0.3 and np.ptp(np.bincount(folds)) < 25
    for having in marks.T:
        assert len(set(held[having])) == min(2, len(set(units[having])))


def test_folds_are_as_even_as_scikit_learns():
    selection = pytest.importorskip("sklearn.model_selection")
    random = np.random.default_rng(0)
    units = (random.random(1000) ** 2 * 150).astype(int)
    labels, theirs = random.choice(3, 150, p=[0.7, 0.2, 0.1])[units], np.empty(1000, int)
    for fold, (_, rows) in enumerate(selection.StratifiedGroupKFold(5).split(labels, labels, units)):
        theirs[rows] = fold
    spreads = [
        [np.ptp(np.bincount(each[labels == at])) for at in range(3)]
        for each in (strata(labels, units).folds(5), theirs)
    ]
    assert sum(spreads[0]) <= sum(spreads[1])


def test_numbers_are_stratified_by_their_rank():
    numbers = np.random.default_rng(0).lognormal(size=(500, 1))
    held = strata(numbers, task="regression").hold_out(0.1)
    assert held[np.argsort(numbers[:, 0])].reshape(10, 50).sum(axis=1).tolist() == [5] * 10


def test_folds_cover_the_training_and_validation_folders_once():
    numbered("pets/train", 10), numbered("pets/val", 5, first=10), numbered("pets/test", 2, first=15)
    folds = [load("pets", folds=3, fold=fold) for fold in range(3)]
    assert sorted(number for data in folds for number in pictures(data, "val")) == list(range(15))
    assert all(sorted(pictures(data, "train") + pictures(data, "val")) == list(range(15)) for data in folds)
    with pytest.raises(InputError, match="cannot fill 16 folds"):
        load("pets", folds=16, fold=0)


def test_training_images_that_are_moved_to_val_are_left_out():
    root = Path("pets")
    numbered(root / "train", 10), numbered(root / "val", 4, first=10)
    run = load(root)
    (root / "train/cat/0.png").rename(root / "val/cat/0.png")
    with notices.collected() as messages:
        assert sorted(pictures(load(root, run), "val")) == [10, 11, 12, 13]
    assert "leaves out 1 image(s) whose picture the weights were trained on" in messages[0]
    with pytest.raises(InputError, match="trained on every validation image"):
        load(root / "train", run)


def test_a_resumed_run_remembers_images_that_have_left_the_training_folder():
    root = Path("pets")
    numbered(root / "train", 10), numbered(root / "val", 4, first=10)
    run = load(root)
    (root / "train/cat/0.png").unlink()
    resumed = load(root, load(root, run))
    add(root / "val/cat/back.png", 0)
    assert sorted(pictures(load(root, resumed), "val")) == [10, 11, 12, 13]


def test_another_folder_validates_whole_but_for_what_was_trained_on():
    run = load(numbered("pets", 20))
    add(numbered("other", 10, first=100) / "cat/known.png", pictures(run, "train")[0])
    assert sorted(pictures(load("other", run), "val")) == list(range(100, 110))


def test_copies_across_splits_and_classes_are_named():
    numbered("pets/train", 10), numbered("pets/test", 4, first=8)
    add(Path("pets/train/dog/also.png"), 0)
    with notices.collected() as messages:
        kept = load("pets", val_fraction=0, keep_copies=True)
    assert "2 of the 4 test images are copies" in messages[0] and "dog/also.png" in messages[1]
    assert len(pictures(kept, "train")) == 11 == len(pictures(load("pets", val_fraction=0), "train")) + 2


def folder_fingerprint(root):
    return load(root).describe()["fingerprint"]


def test_the_fingerprint_follows_bytes_and_labels_but_not_names():
    root = numbered("pets", 8)
    first = load(root).describe()["fingerprint"]
    (root / "cat/0.png").rename(root / "cat/z.png")
    root = root.rename("moved")
    assert first == folder_fingerprint(root) == load(root, val_fraction=0, image_size=4).describe()["fingerprint"]
    (root / "cat/z.png").rename(root / "dog/0.png")
    second = folder_fingerprint(root)
    add(root / "dog/0.png", 99)
    assert len({first, second, folder_fingerprint(root)}) == 3


def test_with_random_crops_an_image_is_decoded_once_though_the_hold_out_has_another_frame(monkeypatch):
    paths, read = [], Frame.read
    monkeypatch.setattr(Frame, "read", lambda self, path: paths.append(path) or read(self, path))
    root = write_images("pets", count=30, side=24)
    splits = ImageData(str(root), image_size=8, random_crop=0.5, num_workers=0).dataset.splits
    assert (len(splits["train"]), len(splits["val"])) == (54, 6)
    assert len(paths) == len(set(paths)) == 60
