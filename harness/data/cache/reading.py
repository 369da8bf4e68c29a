"""Reading an image file as a viewer shows it: upright, in sRGB, and with any transparency over white.

Neither library can do it alone. Pillow misreads PNGs and TIFFs whose pixels are not plain bytes, so libvips gets those.
libvips has no reader for BMP, PNM or JPEG 2000, and takes about twice Pillow's time on a small file.
"""

import io
import math
import os
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from harness.data.cache.identity import identity_of
from harness.errors import InputError

EXTENSIONS = set(
    """.apng .avif .bmp .dib .gif .j2k .jfif .jif .jp2 .jpe .jpeg .jpf .jpg .jpx .mpo .pbm .pcx .pgm .pjpeg .png .pnm
    .ppm .qoi .tga .tif .tiff .webp""".split()  # noqa: SIM905
)
MAX_PIXELS = 80_000_000
MAX_BYTES = 2**30

_TOO_DEEP = "32-bit and signed pixels do not say which value is white; save it with 8 or 16 bits"
_ODD_DEPTH = "its samples are not whole bytes, as with 10, 12 or 14 bits; save it with 8 or 16 bits"
# The other readers of libvips start threads, after which a forked worker would hang in it.
_VIPS_READERS = ("pngload_buffer", "tiffload_buffer")
_T = Image.Transpose
_TURNS = dict(
    enumerate((_T.FLIP_LEFT_RIGHT, _T.ROTATE_180, _T.FLIP_TOP_BOTTOM, _T.TRANSPOSE, _T.ROTATE_270, _T.TRANSVERSE), 2)
) | {8: _T.ROTATE_90}


class UnreadableImage(InputError):
    def __init__(self, path: str, reason: object) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        path, reason = self.args
        return f"Cannot read the image {path}: {reason}. Replace it, or pass --data.skip_corrupt true."


class Picture(NamedTuple):
    """Grey or RGB pixels as they are stored, and what shows them rightly. Colours are converted last.

    Attributes:
        box: The part of `stored` that the picture fills. A JPEG that is decoded at a fraction of its size overhangs.
        identity: Of the very bytes that were decoded.
    """

    stored: Image.Image
    turn: Image.Transpose | None
    colours: ImageCms.ImageCmsTransform | None = None
    box: tuple[float, float, float, float] | None = None
    identity: int = 0

    def upright(self, image: Image.Image) -> Image.Image:
        return image if self.turn is None else image.transpose(self.turn)

    def srgb(self, image: Image.Image) -> Image.Image:
        return self.colours.apply(image) if self.colours else _as(image, "RGB")


def read_picture(path: str, enough_pixels: int | None = None) -> Picture:
    """A JPEG with far more than `enough_pixels` is decoded at a half, a quarter or an eighth of its size."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - a Path for each of a million files is slow
            if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES:
                raise ValueError(f"it is over the limit of {MAX_BYTES // 2**30} GiB")
            content = file.read(size)
        with warnings.catch_warnings(action="ignore"):
            try:
                picture = _with_pillow(content, enough_pixels)
            except Exception as refusal:  # its readers raise all kinds
                picture = _with_libvips(content, refusal)
    except (OSError, ValueError) as error:
        raise UnreadableImage(path, getattr(error, "strerror", None) or str(error).rstrip(".")) from None
    return picture._replace(identity=identity_of(content))


def _with_pillow(content: bytes, enough_pixels: int | None) -> Picture:
    image: Any = Image.open(io.BytesIO(content))
    _check_size(*image.size)
    if image.format in ("PNG", "TIFF") and not _has_plain_bytes(image):
        raise ValueError("its pixels are of an unusual kind")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip everything above 255 to white
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError(_TOO_DEEP)
    drafted, orientation = None, 1
    if enough_pixels:
        scale = math.sqrt(enough_pixels / (image.width * image.height))
        drafted = image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    image.load()
    with suppress(Exception):  # viewers pass over EXIF that is junk
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    profile, mode = image.info.get("icc_profile"), "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "CMYK" and (inks := _to_srgb(profile, "CMYK")):
        image = inks.apply(image)
    return Picture(_as(image, mode), _TURNS.get(orientation), _to_srgb(profile, mode), drafted and drafted[1])


def _has_plain_bytes(image: Any) -> bool:
    """Not deep or signed, without one colour that stands for transparent, and not in a plane for each."""
    keyed = "transparency" in image.info and image.mode != "P"
    planes = {tile.args[0] for tile in image.tile}
    signed = 2 in getattr(image, "tag_v2", {}).get(ExifTags.Base.SampleFormat, ())
    return image.mode[0] not in "IF" and not keyed and not signed and len(planes) == 1


def _with_libvips(content: bytes, refusal: Exception) -> Picture:
    import pyvips  # most folders never need it

    unknown = isinstance(refusal, Image.UnidentifiedImageError)
    if not pyvips.vips_lib.vips_foreign_find_load_buffer(content, len(content)):
        pyvips.vips_lib.vips_error_clear()
        raise ValueError("it is not an image, or is damaged" if unknown else refusal)
    try:
        image = pyvips.Image.new_from_buffer(content, "", access="sequential", fail_on="error")
        if (reader := image.get("vips-loader")) not in _VIPS_READERS:
            kind = _tag(image, "heif-compression", reader.partition("load")[0]).replace("hevc", "heic").upper()
            raise ValueError(f"it is {kind}, which cannot be read; save it as PNG or JPEG" if unknown else refusal)
        _check_size(image.width, image.height)
        if image.format not in ("uchar", "ushort"):
            raise ValueError(_TOO_DEEP)
        turn = _TURNS.get(_tag(image, "orientation", 1))
        image = image.icc_transform("srgb", depth=8) if _tag(image, "icc-profile-data", None) else image
        image = image.colourspace("srgb")
        image = image.flatten(background=255) if image.hasalpha() else image
        # A region is computed on this thread.
        pixels = pyvips.Region.new(image[:3]).fetch(0, 0, image.width, image.height)
        return Picture(Image.frombytes("RGB", (image.width, image.height), bytes(pixels)), turn)
    except pyvips.Error as error:
        reason = (error.detail.strip() or error.message).splitlines()[-1]
        raise ValueError(_ODD_DEPTH if "not a whole number of bytes" in reason else reason) from None


def _tag(image: Any, name: str, default: Any) -> Any:
    return image.get(name) if image.get_typeof(name) else default


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it is {width}×{height}, over the limit of {MAX_PIXELS:,} pixels")


def _as(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


@lru_cache(64)
def _to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that changes nothing, or that does not fit the pixels, which viewers pass over too."""
    if profile:
        with suppress(ImageCms.PyCMSError, TypeError):
            transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
            probe = Image.frombytes(mode, (32, 32), np.random.default_rng(0).bytes(4096))
            changes = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
            return transform if np.abs(changes).max() > 2 else None
    return None
