"""A folder is understood or questioned."""

import re
import shutil
from pathlib import Path

import pytest

from harness import notices
from harness.data.sources.listing import list_everything, list_folder
from harness.errors import InputError


def tree(*folders):
    for folder in folders:
        Path("data", folder).mkdir(parents=True)
        Path("data", folder, "1.png").touch()
    return Path("data")


def pets(*splits):
    return tree(*(f"{split}/{name}" for split in splits for name in ("cat", "dog")))


def listed(root, classes=None):
    with notices.collected() as messages:
        classes, listings = list_folder(root, classes, "train")
    tops = {split: {Path(path).parts[1] for path in listing.paths} for split, listing in listings.items()}
    return classes, tops, " ".join(messages)


@pytest.mark.parametrize(
    "names",
    [
        {"train": "Training", "test": "Testing"},
        {"train": "training_set", "test": "test_set"},
        {"train": "train2017", "val": "val2017"},
        {"train": "TrainImages", "val": "Validation Data", "test": "testset"},
        {"train": "train", "val": "dev", "test": "3-TESTING"},
        {"train": "pets_train", "val": "pets_eval"},
        {"train": "Training"},
    ],
)
@pytest.mark.parametrize("beside", [False, True])
def test_splits_under_the_names_that_people_give_them(names, beside):
    root = pets(*names.values())
    if beside:
        tree("drafts")
    classes, tops, said = listed(root)
    assert (classes, tops) == (["cat", "dog"], {split: {name} for split, name in names.items()})
    assert ("not drafts" in said) == beside


def test_a_split_unpacked_into_a_folder_of_its_own_name():
    assert listed(pets("seg_train/seg_train", "seg_test/seg_test"))[0] == ["cat", "dog"]


@pytest.mark.parametrize(
    "folders",
    [
        ("bullet_train", "test_tube"),
        ("bus", "train", "training_shoe"),
        ("freight_train/a", "steam_train/b"),
        ("bullet_train/a", "cat/b", "test_tube/c"),
    ],
)
def test_classes_that_sound_like_splits_stay_classes(folders):
    assert listed(tree(*folders))[::2] == ([folder.partition("/")[0] for folder in folders], "")


def test_a_trained_models_classes_stay_classes():
    assert listed(pets("Training", "Testing"), ["Testing", "Training"])[1] == {"train": {"Training", "Testing"}}


@pytest.mark.parametrize(
    ("folders", "question"),
    [
        (("Lernen/cat", "Lernen/dog", "Probe/cat", "Probe/dog"), "taken to be Lernen, Probe, each with .* cat, dog"),
        (("cat/train", "cat/test", "dog/train", "dog/test"), "put the splits outside the classes"),
    ],
)
def test_a_doubtful_layout_is_named(folders, question):
    assert re.search(question, listed(tree(*folders))[2])


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (("Training", "Testing"), "have no classes"),
        (("train/cat", "train/dog", "val/cat", "valid/cat"), "two val folders, val and valid"),
    ],
)
def test_an_impossible_layout_is_refused(folders, message):
    with pytest.raises(InputError, match=message):
        listed(tree(*folders))


@pytest.mark.parametrize("target", [".", "..", "../..", "../../.."])
def test_a_link_back_up_is_named_and_changes_no_label(target):
    root = pets("train", "test")
    clean = list_folder(root, None, "train")
    (root / "train/cat/all").symlink_to(target)
    assert list_folder(root, None, "train") == clean
    assert "link data/train/cat/all" in listed(root)[2]


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("val", "/unmounted/val"),
        ("train/emu", "../../gone"),
        ("train/cat/more", "gone"),
        ("train/self", "self"),
        ("train/cat/self.png", "self.png"),
        ("train/cat/more", "../dog"),
        ("train/kitten", "cat"),
        ("train/cat/more", "../../test"),
    ],
)
def test_a_link_that_would_change_the_labels_is_refused(link, target):
    root = pets("train", "test")
    (root / link).symlink_to(target)
    with pytest.raises(InputError, match=f"data/{link}"):
        listed(root)


def test_sound_links_are_followed():
    root = pets("train", "test")
    shutil.move(root / "train/dog", "elsewhere")
    (root / "train/dog").symlink_to(Path("elsewhere").resolve())
    (root / "val").symlink_to("test")
    assert listed(root) == (["cat", "dog"], {"train": {"train"}, "val": {"val"}, "test": {"test"}}, "")


def test_prediction_lists_every_image_and_labels_those_that_it_can():
    root = tree("", "train/cat/deep", "train/train", "test/cat", "test/emu", "unsorted")
    listing = list_everything(root, ["cat", "train"])
    labels = {str(Path(path).parent): label for path, label in zip(listing.paths, listing.labels, strict=True)}
    known = {"data/train/cat/deep": 0, "data/train/train": 1, "data/test/cat": 0}
    assert labels == known | {"data": -1, "data/test/emu": -1, "data/unsorted": -1}
