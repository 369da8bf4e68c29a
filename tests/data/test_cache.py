"""The image cache: what it decodes, what it survives, and its budget."""

import errno
import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness import notices
from harness.data.cache import decoding, identity
from harness.data.cache.frame import Frame
from harness.data.interface import DataRequest
from harness.data.module import ImageData
from harness.data.sources import collection
from harness.errors import InputError
from tests.helpers import write_images

ROW_BYTES = 7 * 7 * 3  # not a whole number of the checksum's words


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that were decoded since it was last cleared."""
    names, read = [], Frame.read
    monkeypatch.setattr(Frame, "read", lambda frame, path: names.append(Path(path).name) or read(frame, path))
    return names


def read(root):
    """Checks the pixels against Pillow's, and says where they came from."""
    split = ImageData(str(root), num_workers=0, val_fraction=0, image_size=7).dataset.splits["train"]
    np.testing.assert_array_equal(split.pixels, [np.asarray(Image.open(path).convert("RGB")) for path in split.paths])
    return split.images.kept_in


def folder(name="pets", seed=0):
    return write_images(name, side=7, seed=seed)


@pytest.mark.parametrize("quick_s", [0, 1e9], ids=["in threads", "in turn"])
def test_an_identity_is_the_start_of_the_files_hash(quick_s, monkeypatch):
    monkeypatch.setattr(identity, "_QUICK_CHUNK_S", quick_s), monkeypatch.setattr(identity, "_CHUNK", 5)
    paths = sorted(folder().rglob("*.png"))
    expected = b"".join(hashlib.sha256(path.read_bytes()).digest()[:8] for path in paths)
    assert identity.identify(list(map(str, paths)), Path("memo")).tobytes() == expected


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


def test_an_image_that_is_rewritten_after_its_hashing_is_filed_under_its_new_identity(monkeypatch):
    first, twin, identify = folder() / "cat/0.png", Path("pets/cat/twin.png"), collection.identify
    content = shutil.copy(first, twin).read_bytes()

    def identify_then_rewrite(*given):
        identities = identify(*given)
        Image.new("RGB", (7, 7), "red").save(first)
        return identities

    with monkeypatch.context() as patch:
        patch.setattr(collection, "identify", identify_then_rewrite)
        read("pets")
    first.write_bytes(content)
    assert read("pets") == "cache"


def test_a_lost_row_is_not_mended_from_a_file_that_has_changed():
    split = ImageData(str(folder()), num_workers=0, val_fraction=0).dataset.splits["train"]
    content = (path := Path(split.paths[0])).read_bytes()
    with next(Path("cache").rglob("*.pixels")).open("r+b") as file:
        file.write(bytes(20))
    Image.new("RGB", (7, 7), "red").save(path)
    with notices.collected() as messages:
        assert split.pixels[0, 0, 0].tolist() == [255, 0, 0]
    path.write_bytes(content)
    assert read("pets") == "cache" and "0.png has changed" in messages[0]


@pytest.mark.parametrize("fate", ["shortened", "refilled", "stale"])
def test_a_run_goes_on_when_another_host_takes_its_cache_file(fate, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    split = ImageData(str(folder()), num_workers=0, val_fraction=0).dataset.splits["train"]
    before, file = split.pixels, next(Path("cache").rglob("*.pixels"))
    file.write_bytes(file.read_bytes()[ROW_BYTES:] if fate == "refilled" else b"")
    for name in ("preadv", "pwrite") * (fate == "stale"):
        monkeypatch.setattr(os, name, stale)
    np.testing.assert_array_equal(split.pixels, before)


def test_images_are_scaled_as_the_network_was_trained():
    for method in ("bilinear", "bicubic"):
        data = ImageData(str(folder(method).rename("pets")), DataRequest(interpolation=method), image_size=4)
        split = data.dataset.splits["train"]
        expected = Image.open(split.paths[0]).resize((4, 4), Image.Resampling[method.upper()])
        np.testing.assert_array_equal(split.pixels[0], expected)
        shutil.rmtree("pets")


def test_ranks_decode_once_between_them(decoded):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(read, [folder()] * 3)) == ["cache"] * 3
    assert len(decoded) == 12


def test_the_least_recently_used_folder_is_evicted(decoded, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE_GIB", str((5000 + 2 * 13_220) / 2**30))  # room for two, with their thumbnails
    first, second, third = (folder(name, seed) for seed, name in enumerate("abc"))
    for root in (first, second, first, third):
        read(root)
        for path in Path("cache").rglob("*.*"):
            os.utime(path, (0, path.stat().st_mtime - 10))
    decoded.clear()
    assert (read(first), read(third), len(decoded)) == ("cache", "cache", 0)
    assert (read(second), len(decoded)) == ("cache", 12)


@pytest.mark.parametrize(("short", "advice"), [("limit", "HARNESS_CACHE_GIB"), ("disk", "free"), ("path", "folder")])
def test_without_space_it_streams_and_evicts_nothing(short, advice, monkeypatch):
    read(write_images("other", count=1, side=7, seed=1))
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
