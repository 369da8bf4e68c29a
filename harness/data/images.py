"""Reading one image file as users really have them."""

import warnings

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


def read_image(path: str, size: tuple[int, int] | None) -> np.ndarray:
    """Upright uint8 RGB of shape (height, width, 3). With a size, it is scaled to cover it and cropped centrally."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it is {file.width}×{file.height}, over the limit of {MAX_PIXELS:,} pixels")
            image = _to_rgb(ImageOps.exif_transpose(file), file.format)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = "it is not an image, or is damaged" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UnreadableImage(path, str(reason).rstrip(".")) from None
    return fit_image(image, size)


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
