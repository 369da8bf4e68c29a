"""The image cache: what it decodes, what it survives, and its room."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness import notices
from harness.data.cache import decoding, images
from harness.data.module import ImageData
from harness.errors import InputError
from tests.helpers import write_images

ROW_BYTES = 7 * 7 * 3  # not a whole number of the checksum's words


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that were decoded since it was last cleared."""
    names, fill = [], images.Frame.fill
    monkeypatch.setattr(images.Frame, "fill", lambda *given: names.append(Path(given[2]).name) or fill(*given))
    return names


def read(root):
    """Checks the pixels against Pillow's, and says where they came from."""
    split = ImageData(str(root), num_workers=0, val_fraction=0, image_size=7).dataset.splits["train"]
    np.testing.assert_array_equal(split.pixels, [np.asarray(Image.open(path).convert("RGB")) for path in split.paths])
    return split.images.kept_in


def folder(name="pets", seed=0):
    return write_images(name, side=7, seed=seed)


def test_only_what_changed_is_decoded(decoded):
    root = folder()
    assert (read(root), read(root), len(decoded)) == ("cache", "cache", 12)
    decoded.clear()
    (root / "cat/0.png").unlink()
    (root / "cat/1.png").rename(root / "dog/moved.png")
    Image.new("L", (7, 7), 7).save(root / "cat/new.bmp")
    read(root)
    before = (root / "cat/new.bmp").stat()
    Image.new("L", (7, 7), 9).save(root / "cat/new.bmp")
    os.utime(root / "cat/new.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    read(root)
    assert decoded == ["new.bmp", "new.bmp"]


def test_rows_of_departed_images_are_dropped(decoded):
    read(root := folder())
    for path in root.glob("*/[0-3].png"):
        path.unlink()
    read(root)
    assert (next(Path("cache").rglob("*.pixels")).stat().st_size, len(decoded)) == (4 * ROW_BYTES, 12)


def test_an_interrupted_decode_continues(decoded, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 4 * ROW_BYTES)
    content = (path := folder() / "dog/3.png").read_bytes()
    path.write_bytes(b"not yet")
    with pytest.raises(InputError, match=r"dog/3\.png"):
        read("pets")
    for file in (*Path("cache").rglob("*.pixels"), *Path("cache").rglob("*.index")):
        file.write_bytes(file.read_bytes() + b"torn")
    path.write_bytes(content)
    decoded.clear()
    read("pets")
    assert decoded == ["2.png", "3.png", "4.png", "5.png"]


@pytest.mark.parametrize("suffix", ["pixels", "index", "identities"])
def test_any_damage_is_mended(suffix, decoded):
    read(root := folder())
    (file,) = Path("cache").rglob(f"*.{suffix}")
    for place in (9, 17, 23, ROW_BYTES - 1, -1, 0):
        content = bytearray(file.read_bytes())
        content[place] ^= 0x10
        file.write_bytes(content)
        decoded.clear()
        assert (read(root), read(root), len(decoded)) == ("cache", "cache", suffix != "identities")
    file.write_bytes(file.read_bytes()[:100])
    read(root)
    file.unlink()
    assert read(root) == "cache"


def test_ranks_decode_once_between_them(decoded):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(read, [folder()] * 3)) == ["cache"] * 3
    assert len(decoded) == 12


def test_the_least_recently_used_folder_is_evicted(decoded, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE_GIB", str(5000 / 2**30))  # room for two
    first, second, third = (folder(name, seed) for seed, name in enumerate("abc"))
    for root in (first, second, first, third):
        read(root)
        for path in Path("cache").rglob("*.*"):
            os.utime(path, (0, path.stat().st_mtime - 10))
    decoded.clear()
    assert (read(first), read(third), len(decoded)) == ("cache", "cache", 0)
    assert (read(second), len(decoded)) == ("cache", 12)


@pytest.mark.parametrize(("short", "advice"), [("limit", "HARNESS_CACHE_GIB"), ("disk", "free"), ("path", "folder")])
def test_without_room_it_streams_and_evicts_nothing(short, advice, monkeypatch):
    read(folder("other", 1))
    kept = list(Path("cache").rglob("*.pixels"))
    if short == "limit":
        monkeypatch.setenv("HARNESS_CACHE_GIB", "1e-6")
    elif short == "disk":
        usage = shutil.disk_usage(".")._replace(free=100)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    else:
        monkeypatch.setenv("HARNESS_CACHE", "other/cat/0.png")
    with notices.collected() as messages:
        assert read(folder()) == "files"
    assert advice in messages[0] and kept[0].exists()
    Path("pets/cat/0.png").write_bytes(b"damaged")
    assert ImageData("pets", num_workers=0, skip_corrupt=True).dataset.skipped_files == 1
