"""Copies of a picture stay together, and pictures that merely look alike stay apart."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from harness.data.cache.frame import Frame
from harness.data.module import ImageData
from harness.data.sources import copies
from harness.errors import InputError
from tests.helpers import RUN, SUBJECTS, run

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


def write(root, make, count, ways, first=0):
    for number in range(first, first + count):
        image, folder = make(np.random.default_rng(number)), Path(root, "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        for way in ways:
            path = folder / f"{number}_{way}"
            if way == "half.png":
                image.resize((image.width // 2, image.height // 2)).save(path)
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
    assert list(shown(load(), "val").values()) == [len(ways)] * 4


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
        patch.delattr(copies, "copy_pairs")
        assert shown(load(), "val") == first and not decoded
    write("set", blotches, 1, ["half.png"], first=int(min(first)))
    assert set(shown(load(), "val").values()) <= {2, 3} and len(decoded) == 1
    expected = shown(load(), "val")
    for path in (*Path("cache").rglob("*.pictures"), *Path("cache").rglob("*.thumbnails")):
        path.write_bytes(b"x" + path.read_bytes()[1:])
    assert shown(load(), "val") == expected
