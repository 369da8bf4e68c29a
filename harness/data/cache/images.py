"""Reading one image file as users really have them."""

import io
import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from harness.data.cache.identity import identity_of
from harness.errors import InputError

EXTENSIONS = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
MAX_PIXELS = 80_000_000
# What decoding finds out: the identity of the very bytes that were decoded, and the image's size in its frame.
FOUND = np.dtype([("identity", "<u8"), ("size", "<u4", 2)])


class UnreadableImage(InputError):
    def __init__(self, path: str, reason: object) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        path, reason = self.args
        return f"Cannot read the image {path}: {reason}. Replace it, or pass --data.skip_corrupt true."


@dataclass(frozen=True)
class Frame:
    """The space that each decoded image gets: `size` pixels of RGB.

    An image is scaled to cover it and cropped centrally, or else kept `whole` for random crops. A whole image keeps
    its proportions, shrinks until its pixels fit, and lies row after row from the start of the space.
    """

    size: tuple[int, int]
    whole: bool = False
    interpolation: str = "bilinear"

    def for_cropping(self) -> "Frame":
        """Twice the pixels, so that a crop of half the image needs no enlarging."""
        height, width = (round(side * math.sqrt(2)) for side in self.size)
        return Frame((height, width), True, self.interpolation)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, 3)

    @property
    def name(self) -> str:
        return f"{self.size[0]}x{self.size[1]}-{self.interpolation}{'-whole' * self.whole}"

    def fill(self, out: np.ndarray, path: str) -> tuple:
        """Decodes a file into `out`, and returns its FOUND record."""
        image, identity = open_image(path, math.prod(self.size) if self.whole else None)
        pixels, flat = np.asarray(self.fit(image)), out.reshape(-1)
        flat[: pixels.size], flat[pixels.size :] = pixels.reshape(-1), 0
        return identity, pixels.shape[:2]

    def fit(self, image: Image.Image) -> Image.Image:
        most, method = math.prod(self.size), Image.Resampling[self.interpolation.upper()]
        if not self.whole:
            return image if image.size == self.size[::-1] else ImageOps.fit(image, self.size[::-1], method)
        if (scale := math.sqrt(most / (image.width * image.height))) >= 1:
            return image
        height = min(max(1, int(image.height * scale)), most)
        return image.resize((max(1, min(round(image.width * scale), most // height)), height), method)


def open_image(path: str, enough_pixels: int | None = None) -> tuple[Image.Image, int]:
    """Upright RGB, and its identity. A JPEG with far more than `enough_pixels` is decoded at a fraction of its size."""
    try:
        content = Path(path).read_bytes()
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content)) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it is {file.width}×{file.height}, over the limit of {MAX_PIXELS:,} pixels")
            if enough_pixels:
                scale = math.sqrt(enough_pixels / (file.width * file.height))
                file.draft(None, (math.ceil(file.width * scale), math.ceil(file.height * scale)))
            return _to_rgb(ImageOps.exif_transpose(file), file.format), identity_of(content)
    except Image.UnidentifiedImageError:
        raise UnreadableImage(path, _why_unidentified(path)) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise UnreadableImage(path, str(error).rstrip(".")) from None


def _why_unidentified(path: str) -> str:
    extension = Path(path).suffix.lower()
    if extension in Image.registered_extensions():
        return "it is not an image, or is damaged"
    return f"Pillow {Image.__version__} has no reader for {extension} files (`pip install -U pillow` brings one)"


def _to_rgb(image: Image.Image, file_format: str | None) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PNG", "PPM")):
        # Pillow's own conversion would clip everything above 255 to white.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels do not say which value is white; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
