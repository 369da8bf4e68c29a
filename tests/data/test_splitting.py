"""No training image ever validates, whatever happens to the folder."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from harness import notices
from harness.data.interface import DataRequest
from harness.data.module import ImageData
from harness.data.sources.holdout import History, draw, unpack_members
from harness.errors import InputError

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
        needs = DataRequest(classes=CLASSES, sole_split="train" if same else "val", history=history)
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


@given(st.lists(st.sampled_from(CHANGES), min_size=1, max_size=5), st.integers(0, 2**32))
def test_no_image_crosses_from_training_to_validation(changes, seed):
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        root = numbered(Path(scratch, "pets"), 40)
        run = load(root, split_seed=seed)
        trained, held = set(pictures(run, "train")), set(pictures(run, "val"))
        ever_trained = set(trained)
        for serial, kind in enumerate(changes):
            root = change(root, kind, random, serial)
            validated = set(pictures(load(root, run), "val"))
            assert validated <= held and not validated & trained
            if not {"remove", "save anew"} & set(changes):
                assert validated == held
            if "save anew" not in changes:  # to a new run, other bytes are another image
                new_run = load(root, split_seed=seed)
                ever_trained |= set(pictures(new_run, "train"))
                assert not ever_trained & set(pictures(new_run, "val"))


def test_a_run_keeps_its_order_of_images_when_they_are_renamed():
    root = numbered("pets", 20)
    shutil.copy(root / "cat/0.png", root / "cat/twin.png")
    run = load(root)
    for path in list(root.rglob("*.png")):
        path.rename(path.with_stem(path.stem[::-1] + "_"))
    assert pictures(load(root, run), "train") == pictures(run, "train") != pictures(load(root), "train")


def test_the_share_is_as_asked_and_follows_the_seed():
    identities, labels = np.arange(1, 20_001, dtype=np.uint64), np.arange(20_000) % 4
    first, second = (draw(identities, labels, 0.1, seed)[1] for seed in (0, 1))
    assert np.bincount(labels[first]) == pytest.approx([500] * 4, abs=4 * 21)  # four binomial deviations
    assert len(np.intersect1d(first, second)) == pytest.approx(200, abs=4 * 14)


def test_a_tiny_folder_trains_on_every_class_and_validates():
    identities, labels = np.arange(1, 6, dtype=np.uint64), np.array([0, 1, 1, 1, 1])
    for seed in range(20):
        for fraction in (0.01, 0.99):
            train, val = draw(identities, labels, fraction, seed)
            assert set(labels[train]) == {0, 1} and len(val) >= 1


def test_training_images_that_are_moved_to_val_are_left_out():
    root = Path("pets")
    numbered(root / "train", 10), numbered(root / "val", 4, first=10)
    run = load(root)
    (root / "train/cat/0.png").rename(root / "val/cat/0.png")
    with notices.collected() as messages:
        assert sorted(pictures(load(root, run), "val")) == [10, 11, 12, 13]
    assert "leaves out 1 image(s) that the run trained on" in messages[0]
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
        load("pets", val_fraction=0)
    assert "2 of the 4 test images are copies" in messages[0] and "dog/also.png" in messages[1]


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
