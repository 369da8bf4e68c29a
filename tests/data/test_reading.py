"""Pictures are read as a viewer shows them, or refused for the true reason."""

import io
import multiprocessing
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin, TiffImagePlugin

from harness import notices
from harness.data.cache.frame import Frame
from harness.data.sources.listing import list_folder
from harness.errors import InputError
from tests.helpers import write_images

GREY = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
RGB = np.stack([GREY] * 3, axis=-1)
DEEP = Image.fromarray(GREY.astype(np.uint16) * 257)


def read(path, size=(6, 8)):
    (frame := Frame(size)).fill(pixels := np.empty((*size, 3), np.uint8), frame.read(path))
    return pixels


def oriented(number):
    (exif := Image.Exif())[0x0112] = number
    return {"exif": exif}


def long_text():
    (text := PngImagePlugin.PngInfo()).add_text("history", "edited " * 200_000, zip=True)
    return {"pnginfo": text}


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        *((f"{mode}.png", Image.fromarray(GREY).convert(mode), {}) for mode in ("L", "LA", "P", "RGBA")),
        *((f"other.{kind}", Image.fromarray(RGB), {}) for kind in ("jp2", "pnm", "apng", "tga", "bmp")),
        *((f"deep.{kind}", DEEP, {}) for kind in ("png", "tif", "pgm", "jp2")),
        *((f"{mode}.tif", Image.fromarray(GREY).convert(mode), {}) for mode in ("CMYK", "YCbCr")),
        ("deep turned.png", DEEP.rotate(90, expand=True), oriented(6)),
        ("turned.tif", Image.fromarray(RGB).rotate(90, expand=True), oriented(6)),
        ("white is zero.tif", Image.fromarray(65535 - np.asarray(DEEP)), {"tiffinfo": {262: 0}}),
        ("really a png.jpg", Image.fromarray(RGB), {"format": "PNG"}),
        ("junk.webp", Image.fromarray(RGB), {"lossless": True, "exif": b"Exif\0\0not TIFF at all"}),
        ("junk.png", Image.fromarray(RGB), {"exif": b"Exif\0\0not TIFF at all", "icc_profile": b"nor a profile"}),
        ("talkative.png", Image.fromarray(RGB), long_text()),
    ],
)
def test_pixel_formats_give_the_same_picture(name, image, options):
    image.save(name, **options)
    np.testing.assert_array_equal(read(name), RGB)


@pytest.mark.parametrize("number", range(1, 9))
def test_every_orientation_is_shown_as_libvips_shows_it(number):
    import pyvips

    Image.fromarray(RGB).save("turned.png", **oriented(number))
    shown = pyvips.Image.new_from_buffer(Path("turned.png").read_bytes(), "").autorot()
    expected = np.frombuffer(pyvips.Region.new(shown).fetch(0, 0, shown.width, shown.height), np.uint8)
    np.testing.assert_array_equal(read("turned.png", (shown.height, shown.width)).ravel(), expected)


def test_a_colour_profile_is_followed_and_srgbs_changes_nothing():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")  # red is blue
    pixels = np.random.default_rng(0).integers(20, 236, (6, 8, 3), np.uint8)
    for options in ({}, long_text()):  # by either library
        Image.fromarray(pixels).save("swapped.png", icc_profile=swapped, **options)
        np.testing.assert_allclose(read("swapped.png").astype(int), pixels[..., ::-1], atol=2)
    Image.fromarray(pixels).save("plain.png", icc_profile=srgb)
    np.testing.assert_array_equal(read("plain.png"), pixels)


def test_transparency_is_white_and_other_sizes_are_scaled_and_cropped():
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save("clear.png")
    DEEP.save("deep.png", transparency=5 * 257)
    assert read("clear.png", (4, 4)).min() == 255
    np.testing.assert_array_equal(read("deep.png"), np.where(RGB == 5, 255, RGB))
    wide = Image.new("RGB", (48, 16), "red")
    wide.paste("blue", (12, 0, 36, 16))
    wide.save("wide.png")
    np.testing.assert_array_equal(read("wide.png", (8, 8)), np.broadcast_to([0, 0, 255], (8, 8, 3)))


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def with_bits(bits):
    return saved(DEEP, "TIFF").replace(struct.pack("<HHIH", 258, 3, 1, 16), struct.pack("<HHIH", 258, 3, 1, bits))


def test_a_deep_tiff_with_a_plane_for_each_colour():
    planes, tags = np.stack([GREY, 255 - GREY, GREY // 2]), TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 8, 257: 6, 258: (16,) * 3, 262: 2, 273: (0, 96, 192), 277: 3, 278: 6, 279: (96,) * 3, 284: 2})
    with Path("planes.tif").open("wb") as file:
        tags.save(file), file.write((planes.astype("<u2") * 257).tobytes())
    np.testing.assert_array_equal(read("planes.tif"), planes.transpose(1, 2, 0))


def huge_png():
    content = bytearray(saved(DEEP, "PNG"))
    content[16:24] = struct.pack(">II", 9000, 9000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return content


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (saved(Image.fromarray(GREY.astype(np.float32)), "TIFF"), "8 or 16 bits"),
        (saved(Image.fromarray(GREY.astype(np.uint8)), "TIFF", tiffinfo={339: 2}), "signed"),
        *((with_bits(bits), "10, 12 or 14 bits") for bits in (10, 12, 14)),
        (saved(Image.effect_noise((99, 99), 50), "JPEG")[:900], "truncated"),
        (b"<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9'/>", "it is SVG"),
        (b"<html>Not found</html>", "not an image"),
        (huge_png(), "9000×9000, over the limit"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_what_cannot_be_read_is_named_with_its_reason(content, reason):
    Path("odd.jpg").write_bytes(content)
    with pytest.raises(InputError, match=rf"odd\.jpg: .*{reason}"):
        read("odd.jpg")


def test_a_forked_worker_reads_what_its_parent_has_read():
    DEEP.save("deep.png"), DEEP.save("deep.tif")

    def read_both():
        assert [read(name).tolist() for name in ("deep.png", "deep.tif")] == [RGB.tolist()] * 2

    read_both()
    (worker := multiprocessing.get_context("fork").Process(target=read_both, daemon=True)).start()
    worker.join(20)
    worker.kill()
    assert worker.exitcode == 0


def test_no_picture_is_passed_over_in_silence():
    root = write_images("pets", count=1)
    for name in ("cat/photo.HEIC", "dog/no extension", "dog/1.txt", "dog/Thumbs.db", "dog/more.jpe"):
        (root / name).touch()
    with notices.collected() as messages:
        assert len(list_folder(root, None, "train")[1]["train"].paths) == 3
    assert all(part in messages[0] for part in ("2 file(s)", "photo.HEIC", "no extension"))
