"""Copies of a picture stay together, and pictures that merely look alike stay apart."""

import csv
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from harness import notices
from harness.data.cache.frame import Frame
from harness.data.copies import crowds, pictures, suspects
from harness.data.module import ImageData
from harness.errors import InputError
from tests.helpers import RUN, SUBJECTS, run

FIT = f"fit --model {SUBJECTS}:Tiny --data.image_size 8 --batch_size 4 --trainer.max_steps 1 --data.val_fraction 0"
SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6


def blotches(random):
    return Image.fromarray(random.integers(0, 256, (6, 7, 3), np.uint8)).resize((70, 60), Image.Resampling.BICUBIC)


def form(random):
    """A page that differs from its kind in one line of print."""
    draw = ImageDraw.Draw(page := Image.new("L", (200, 260), 250))
    draw.rectangle((8, 8, 192, 30), 70)
    for line in range(8):
        text = "".join(random.choice(list("aeimnorsw  "), 30)) if line == 2 else "Name, date and place of issue"
        draw.text((10, 40 + 26 * line), text, 10)
    return page


def stroke(random):
    """Like a handwritten 7."""
    corners = np.array([(30, 28), (84, 28), (50, 90)]) + random.integers(-12, 13, (3, 2))
    ImageDraw.Draw(image := Image.new("L", (112, 112))).line(corners.ravel().tolist(), 255, 9)
    return image.resize((28, 28), Image.Resampling.BILINEAR)


def speckles(random):
    """All detail, so that its thumbnail says little of a copy's."""
    return Image.fromarray(random.integers(0, 256, (45, 64, 3), np.uint8))


SHRINKING = {
    "half.png": lambda image: image.resize((image.width // 2, image.height // 2)),
    "nearest.png": lambda image: image.resize((image.width // 2, image.height // 2), Image.Resampling.NEAREST),
    "sliced.jpg": lambda image: Image.fromarray(np.asarray(image)[::2, ::2]),
    "third.png": lambda image: Image.fromarray(np.asarray(image)[::3, ::3]),
    "five.png": lambda image: image.resize((5, 5), Image.Resampling.NEAREST),
    "three.png": lambda image: image.resize((3, 3), Image.Resampling.BILINEAR),
}


def write(root, make, count, ways, first=0):
    for number in range(first, first + count):
        image, folder = make(np.random.default_rng(number)), Path(root, "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        for way in ways:
            path = folder / f"{number}_{way}"
            if way in SHRINKING:
                SHRINKING[way](image).save(path)
            elif way == "tagged.png":
                image.rotate(90, expand=True).save(path, exif=SIDEWAYS)
            elif way == "untagged.png":
                image.rotate(90, expand=True).save(path)
            else:
                image.save(path, quality=70)


def shown(data, name):
    return Counter(Path(path).name.partition("_")[0] for path in data.dataset.splits[name].paths)


def load(root="set", **options):
    return ImageData(root, num_workers=0, image_size=8, **options)


@pytest.mark.parametrize(
    ("make", "ways"),
    [
        (blotches, ("first.png", "lossy.jpg", "half.png", "other.webp", "tagged.png", "untagged.png")),
        (form, ("first.png", "lossy.jpg", "half.png")),
        (stroke, ("first.png", "lossy.jpg", "half.png")),
    ],
)
def test_the_hold_out_is_a_share_of_the_pictures_with_all_their_copies(make, ways):
    write("set", make, 40, ways)
    for fold, crop in enumerate((0, 0, 0.5, 0.5)):
        assert list(shown(load(folds=4, fold=fold, random_crop=crop), "val").values()) == [len(ways)] * 10
    assert list(shown(load(), "val").values()) == [len(ways)] * 4 and load().describe()["copies"] == 40 * len(ways)


@pytest.mark.parametrize(
    ("make", "way"),
    [
        *((make, "nearest.png") for make in (speckles, form, stroke)),
        (speckles, "sliced.jpg"),
        (blotches, "five.png"),
        (blotches, "three.png"),
    ],
)
def test_unsmoothed_and_tiny_copies_are_found_and_other_pictures_shrunk_alike_are_not(make, way):
    write("set/train", make, 20, [way]), write("set/val", make, 10, ["first.png"])
    found = [(Path(copy).name, Path(original).name) for copy, _, _, original in load().dataset.left_out]
    assert sorted(found) == [(f"{number}_{way}", f"{number}_first.png") for number in range(10)]


@pytest.mark.parametrize(("make", "count"), [(form, 40), (stroke, 300)])
@pytest.mark.parametrize("way", ["nearest.png", "sliced.jpg", "third.png"])
def test_every_unsmoothed_copy_in_a_crowd_of_look_alikes_stays_with_its_original(make, count, way):
    write("set", make, count, ["first.png", way])
    held = shown(load(val_fraction=0.5), "val")
    assert set(held.values()) == {2} and abs(len(held) - count / 2) <= 2


def test_a_large_crowd_is_read_again_only_while_it_has_unsmoothed_copies(monkeypatch):
    paths, read = [], pictures.read_picture
    monkeypatch.setattr(pictures, "read_picture", lambda path: paths.append(path) or read(path))
    monkeypatch.setattr(crowds, "_ALLOWANCE", 50)
    write("set", form, 60, ["first.png"]), write("set", form, 2, ["half.png"])
    assert load().dataset and len(paths) < 60
    write("set", form, 60, ["third.png"])
    assert min(shown(load(val_fraction=0.5), "val").values()) == 2


def test_few_files_are_read_again_where_sizes_differ_but_none_is_a_copy(monkeypatch):
    write("set", speckles, 150, ["first.png"]), write("set", speckles, 150, ["nearest.png"], first=150)
    paths, read = [], pictures.read_picture
    monkeypatch.setattr(pictures, "read_picture", lambda path: paths.append(path) or read(path))
    assert shown(load(), "val").total() == 30 and len(paths) <= 160


def test_a_likely_copy_is_tried_however_many_edited_pictures_are_likelier(monkeypatch):
    def darkened(random):
        return blotches(random).resize((35, 30)).point(lambda level: level // 2)

    def grainy(random):
        smooth = np.asarray(blotches(random)) * 0.5
        return Image.fromarray((smooth + 127 * random.integers(0, 2, (60, 70, 1))).astype(np.uint8))

    monkeypatch.setattr(suspects, "SMALL_SET", 0)
    write("set/val", blotches, 50, ["first.png"]), write("set/train", darkened, 50, ["dark.png"])
    write("set/val", grainy, 1, ["first.png"], first=50), write("set/train", grainy, 1, ["nearest.png"], first=50)
    assert [Path(row[0]).name for row in load().dataset.left_out] == ["50_nearest.png"]


@pytest.mark.parametrize("gone", [None, "cache", "set/train"])
@pytest.mark.parametrize("place", ["set", "elsewhere", "a table's"])
def test_copies_of_training_images_that_come_after_the_run_are_not_scored(place, gone):
    write("set/train", blotches, 8, ["a.png"])
    rows = [f"{path.relative_to('set')},{path.parent.name}" for path in Path("set").rglob("*.png")]
    Path("set/labels.csv").write_text("\n".join(["image,label", *rows]))
    run(f"{FIT} --data {'set' if place in ('set', 'elsewhere') else 'set/labels.csv'}")
    if gone:
        shutil.rmtree(gone)
    later = "set" if place == "set" else "later"
    write(f"{later}/test", blotches, 4, ["lossy.jpg"], first=4)
    with pytest.raises(InputError, match="trained on every test image"):
        run(test := f"test --resume {RUN} --data {later}")
    write(f"{later}/test", blotches, 2, ["lossy.jpg"], first=8)
    assert sorted(shown(run(test).data, "test")) == ["8", "9"]
    assert len(shown(run(f"{test} --data.keep_copies true").data, "test")) == 6
    if place == "set":
        assert len(shown(run(f"predict --resume {RUN}").data, "test")) == 6


def test_deleted_training_images_are_known_by_the_checkpoint_alone():
    write("old", blotches, 8, ["a.png"]), write("new", blotches, 8, ["a.png"], first=8)
    run(f"{FIT} --data old")
    for path in Path("old").glob("*/[0-3]_*"):
        path.unlink()
    test = f"test --resume {run(f'{FIT} --data new --init_from {RUN}').folder} --data later"
    write("later", blotches, 18, ["lossy.jpg", "nearest.png"])
    for gone in ("new", "old", "cache"):
        shutil.rmtree(gone)
        assert sorted(shown(run(test).data, "test")) == ["16", "17"]


def test_a_copy_of_a_deleted_training_image_is_known_without_its_orientation():
    write("old", blotches, 8, ["tagged.png"]), write("later", blotches, 4, ["untagged.png"], first=6)
    run(f"{FIT} --data old")
    shutil.rmtree("old")
    assert sorted(shown(run(f"test --resume {RUN} --data later").data, "test")) == ["8", "9"]


@pytest.mark.parametrize("way", ["lossy.jpg", "nearest.png"])
def test_look_alikes_are_scored_only_if_they_can_be_told_from_the_training_images(way):
    write("set/train", form, 20, ["a.png"]), write("set/test", form, 6, ["a.png"], first=20)
    write("next", blotches, 4, ["a.png"]), write("later", form, 4, [way], first=18)
    run(f"{FIT} --data set")
    test = f"test --resume {run(f'{FIT} --data next --init_from {RUN}').folder} --data later"
    assert sorted(shown(run(test).data, "test")) == ["20", "21"]
    shutil.rmtree("set/train")
    for command in (test, f"{FIT} --data later --init_from {RUN} --data.val_fraction 0.5"):
        with pytest.raises(InputError, match=r"4 of 4 images may be copies.*set"):
            run(command)
    assert len(shown(run(f"{test} --data.keep_copies true").data, "test")) == 4
    assert len(shown(run(f"test --resume {RUN}").data, "test")) == 6  # the run has compared those


def test_a_tuned_run_keeps_its_sides_when_the_first_runs_images_have_gone():
    write("old", form, 8, ["a.png"]), write("new/train", form, 4, ["a.png"], first=20)
    write("new/val", form, 4, ["lossy.jpg"], first=6)
    run(f"{FIT} --data old")
    tuned = run(f"{FIT} --data new --init_from {RUN}")
    shutil.rmtree("old")
    resumed = run(f"fit --resume {tuned.folder} --trainer.max_steps 2")
    assert sorted(shown(tuned.data, "val")) == sorted(shown(resumed.data, "val")) == ["8", "9"]


def test_a_checkpoint_without_sketches_says_what_cannot_be_checked():
    write("old", blotches, 8, ["a.png"]), write("later", blotches, 4, ["a.png"], first=6)
    run(f"{FIT} --data old")
    checkpoint = torch.load(path := RUN / "checkpoints/last.ckpt", weights_only=False)
    del checkpoint["ImageData"]["sketches"], checkpoint["ImageData"]["earlier_sources"]
    torch.save(checkpoint, path), shutil.rmtree("old")
    with notices.collected() as messages:
        assert sorted(shown(run(f"test --ckpt_path {path} --data later").data, "test")) == ["8", "9"]
    assert any("6 image(s)" in each and "no sketch" in each for each in messages)


def test_a_group_that_the_weights_trained_on_is_not_scored_in_any_table():
    def table(path, numbers):
        rows = [f"{Path.cwd()}/set/{'ab'[at % 2]}/{at}_a.png,{'ab'[at % 2]},name{at % 20 // 2}" for at in numbers]
        Path(path).write_text("\n".join(["image,label,patient", *rows]))

    write("set", blotches, 32, ["a.png"])
    table("set/train.csv", range(8)), table("set/test.csv", range(24, 32)), table("other.csv", range(24, 32))
    run(f"{FIT} --data set/train.csv")
    assert b"name2" not in (RUN / "checkpoints/last.ckpt").read_bytes()
    for change in (lambda: None, lambda: table("set/train.csv", range(6)), Path("set/train.csv").unlink):
        change(), shutil.rmtree("cache")
        for name in ("set/test.csv", "other.csv"):
            with notices.collected() as messages:
                assert sorted(shown(run(f"test --resume {RUN} --data {name}").data, "test")) == ["28", "29", "30", "31"]
            assert any("4 row(s) name a group that the weights trained on" in each for each in messages)


def test_a_missing_file_does_not_link_groups_after_a_resume():
    write("set", blotches, 8, ["a.png"])
    rows = [f"{'ab'[at % 2]}/{at}_a.png,{'ab'[at % 2]},{at // 4},{('train', 'test')[at // 4]}" for at in range(8)]
    missing = ["a/lost.png,a,0,train", "a/mislaid.png,a,1,test"]
    Path("set/labels.csv").write_text("\n".join(["image,label,patient,split", *rows, *missing]))
    run(f"{FIT} --data set/labels.csv --data.skip_corrupt true")
    run(f"fit --resume {RUN} --trainer.max_steps 2")
    assert sorted(shown(run(f"test --resume {RUN}").data, "test")) == ["4", "5", "6", "7"]


def test_what_the_initial_weights_trained_on_is_never_scored():
    write("old", blotches, 12, ["a.png"])
    write("new/train", blotches, 14, ["half.png"], first=2), write("new/test", blotches, 2, ["lossy.jpg"])
    write("new/test", blotches, 2, ["lossy.jpg"], first=20)
    fit = f"fit --model {SUBJECTS}:Tiny --data.image_size 8 --batch_size 4 --trainer.max_steps 1"
    run(f"{fit} --data old --data.val_fraction 0")
    tuned = run(f"{fit} --data new --init_from {RUN} --data.val_fraction 0.5")
    assert sorted(shown(tuned.data, "val")) == ["12", "13", "14", "15"]
    assert sorted(shown(run(f"test --resume {tuned.folder}").data, "test")) == ["20", "21"]
    with pytest.raises(InputError, match="every image that could be held out"):
        run(f"{fit} --data old --init_from {RUN}")


def test_look_alikes_in_a_given_split_cost_no_training_image():
    for make in (form, stroke):
        write(f"{make.__name__}/train", make, 60, ["a.png"]), write(f"{make.__name__}/val", make, 20, ["a.png"], 60)
        assert load(make.__name__).dataset.left_out == []


def test_a_crowd_that_differs_in_a_dot_is_no_picture():
    def dotted(random):
        (page := form(np.random.default_rng(0))).putpixel(random.integers(40, 190, 2).tolist(), 128)
        return page

    write("set", dotted, 120, ["a.png"])
    assert shown(load(), "val").total() == 12


def test_copies_of_given_splits_do_not_train_and_are_listed():
    write("set/train", blotches, 12, ["a.png"])
    write("set/val", blotches, 4, ["lossy.jpg"], first=10), write("set/test", blotches, 2, ["half.png"])
    done = run(f"fit --model {SUBJECTS}:Tiny --data set --data.image_size 8 --batch_size 4 --trainer.max_steps 1")
    assert sorted(map(int, shown(done.data, "train"))) == list(range(2, 10))
    with (RUN / "left_out.csv").open(encoding="utf-8-sig") as file:
        rows = {(Path(row["image"]).name, row["split"], Path(row["with"]).name) for row in csv.DictReader(file)}
    assert len(rows) == done.summary["data"]["left_out"] == 4
    assert {("0_a.png", "test", "0_half.png"), ("11_a.png", "val", "11_lossy.jpg")} < rows
    Path("set/test").rename("elsewhere")
    assert shown(run(f"fit --resume {RUN} --trainer.max_steps 2").data, "train") == shown(done.data, "train")
    write("set/val", blotches, 10, ["half.png"])
    with pytest.raises(InputError, match="Every training image"):
        load().describe()


def test_a_cached_run_compares_nothing_and_a_new_file_is_decoded_alone(monkeypatch):
    write("set", blotches, 10, ["a.png", "lossy.jpg"])
    first, decoded, read = shown(load(), "val"), [], Frame.read
    monkeypatch.setattr(Frame, "read", lambda frame, path: decoded.append(path) or read(frame, path))
    with monkeypatch.context() as patch:
        patch.delattr(pictures, "copy_pairs")
        assert shown(load(), "val") == first and not decoded
    write("set", blotches, 1, ["half.png"], first=int(min(first)))
    assert set(shown(load(), "val").values()) <= {2, 3} and len(decoded) == 1
    expected = shown(load(), "val")
    for path in (*Path("cache").rglob("*.pictures"), *Path("cache").rglob("*.thumbnails")):
        path.write_bytes(b"x" + path.read_bytes()[1:])
    assert shown(load(), "val") == expected
