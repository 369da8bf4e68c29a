"""Reading one image file as users really have them."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from harness.errors import InputError

EXTENSIONS = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
MAX_PIXELS = 80_000_000


class UnreadableImage(InputError):
    def __init__(self, path: str, reason: object) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        path, reason = self.args
        return f"Cannot read the image {path}: {reason}. Replace it, or pass --data.skip_corrupt true."


@dataclass(frozen=True)
class Frame:
    """The room that each decoded image gets: `size` pixels of RGB.

    An image is scaled to cover it and cropped centrally, or else kept `whole` for random crops. A whole image keeps
    its proportions, shrinks until its pixels fit, and lies row after row from the start of the room.
    """

    size: tuple[int, int]
    whole: bool = False

    @classmethod
    def for_cropping(cls, size: tuple[int, int]) -> "Frame":
        """Twice the pixels, so that a crop of half the image needs no enlarging."""
        return cls((round(size[0] * math.sqrt(2)), round(size[1] * math.sqrt(2))), whole=True)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, 3)

    def fill(self, room: np.ndarray, path: str) -> tuple[int, int]:
        """Decodes a file into `room`, and returns the height and width that it has there."""
        most = math.prod(self.size)
        pixels = _shrunk(open_image(path, most), most) if self.whole else read_image(path, self.size)
        flat = room.reshape(-1)
        flat[: pixels.size], flat[pixels.size :] = pixels.reshape(-1), 0
        return pixels.shape[0], pixels.shape[1]


def read_image(path: str, size: tuple[int, int] | None) -> np.ndarray:
    """Upright uint8 RGB of shape (height, width, 3). With a size, it is scaled to cover it and cropped centrally."""
    return fit_image(open_image(path), size)


def open_image(path: str, enough_pixels: int | None = None) -> Image.Image:
    """A JPEG with far more than `enough_pixels` is decoded at a half, a quarter or an eighth of its size."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it is {file.width}×{file.height}, over the limit of {MAX_PIXELS:,} pixels")
            if enough_pixels:
                scale = math.sqrt(enough_pixels / (file.width * file.height))
                file.draft(None, (math.ceil(file.width * scale), math.ceil(file.height * scale)))
            return _to_rgb(ImageOps.exif_transpose(file), file.format)
    except Image.UnidentifiedImageError:
        raise UnreadableImage(path, _why_unidentified(path)) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise UnreadableImage(path, str(error).rstrip(".")) from None


def _why_unidentified(path: str) -> str:
    extension = Path(path).suffix.lower()
    if extension in Image.registered_extensions():
        return "it is not an image, or is damaged"
    return f"Pillow {Image.__version__} has no reader for {extension} files (`pip install -U pillow` brings one)"


def _shrunk(image: Image.Image, most_pixels: int) -> np.ndarray:
    if (scale := math.sqrt(most_pixels / (image.width * image.height))) < 1:
        height = min(max(1, int(image.height * scale)), most_pixels)
        width = max(1, min(round(image.width * scale), most_pixels // height))
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image)


def fit_image(image: Image.Image, size: tuple[int, int] | None) -> np.ndarray:
    if size is not None and (image.height, image.width) != size:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image)


def _to_rgb(image: Image.Image, file_format: str | None) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PNG", "PPM")):
        # Pillow's own conversion would clip everything above 255 to white.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels do not say which value is white; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
