"""Fitting a picture into a row of pixels."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from harness.data.cache.reading import Picture, read_picture

# What decoding finds out: the identity of the very bytes that were decoded, and the image's size in its frame.
FOUND = np.dtype([("identity", "<u8"), ("size", "<u4", 2)])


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

    def read(self, path: str) -> Picture:
        return read_picture(path, math.prod(self.size) if self.whole else None)

    def fill(self, out: np.ndarray, picture: Picture) -> tuple:
        """Writes the picture into `out`, and returns its FOUND record."""
        image, flat = picture.srgb(self.fit(picture.upright(picture.stored))), out.reshape(-1)
        pixels = np.frombuffer(image.tobytes(), np.uint8)
        flat[: pixels.size], flat[pixels.size :] = pixels, 0
        return picture.identity, image.size[::-1]

    def fit(self, image: Image.Image) -> Image.Image:
        most, method = math.prod(self.size), Image.Resampling[self.interpolation.upper()]
        if not self.whole:
            return image if image.size == self.size[::-1] else ImageOps.fit(image, self.size[::-1], method)
        if (scale := math.sqrt(most / (image.width * image.height))) >= 1:
            return image
        height = min(max(1, int(image.height * scale)), most)
        return image.resize((max(1, min(round(image.width * scale), most // height)), height), method)
