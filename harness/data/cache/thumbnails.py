"""A kilobyte of each picture, by which its copies are known. It is made while the image is decoded anyway."""

import numpy as np
from PIL import Image

from harness.data.cache.reading import Picture

SIDE = 32
# `side` is the shorter side of the picture that it was made from. `tint` is the colour less its grey, in 4×4 cells.
THUMBNAIL = np.dtype(
    [("identity", "<u8"), ("view", "u1"), ("side", "<u4"), ("grey", "u1", (SIDE, SIDE)), ("tint", "i1", (4, 4, 3))]
)

_CHUNK = 512
_BOX = Image.Resampling.BOX
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def views_of(picture: Picture) -> list[tuple]:
    """As it is shown, and as it is stored if that differs, since a copy may have lost its orientation and profile."""
    small, side = picture.stored, min(picture.stored.size)
    has_two = picture.turn is not None or picture.colours
    if has_two or picture.box not in (None, (0, 0, *small.size)) or side > 3 * SIDE:
        small = _resized(small, picture.box)  # otherwise it is quicker to resize the grey alone
    views = [picture.srgb(picture.upright(small)), *([small.convert("RGB")] if has_two else [])]
    return [
        (picture.identity, view, side, _resized(image.convert("L")).tobytes(), image.resize((4, 4), _BOX).tobytes())
        for view, image in enumerate(views)
    ]


def _resized(image: Image.Image, box: tuple[float, float, float, float] | None = None) -> Image.Image:
    method = Image.Resampling.LANCZOS if min(image.size) < SIDE else Image.Resampling.BICUBIC
    return image.resize((SIDE, SIDE), method, box, reducing_gap=3)


def thumbnail_records(views: list[tuple]) -> np.ndarray:
    records = np.zeros(len(views), THUMBNAIL)
    if views:
        records["identity"], records["view"], records["side"], greys, colours = zip(*views, strict=True)
        records["grey"] = np.frombuffer(b"".join(greys), np.uint8).reshape(-1, SIDE, SIDE)
        cells = np.frombuffer(b"".join(colours), np.uint8).reshape(-1, 4, 4, 3)
        records["tint"] = np.rint(cells - cells @ _LUMA[:, None]).clip(-127, 127)
    return records


def shrunk(grey: np.ndarray, grid: int) -> np.ndarray:
    """To `grid` cells a side, bilinearly."""
    if grid == SIDE:
        return grey
    cell = SIDE / grid
    weights = np.maximum(0, 1 - np.abs(np.arange(SIDE) + 0.5 - (np.arange(grid)[:, None] + 0.5) * cell) / cell)
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    # A small product for each. For one large one BLAS would start threads, which fight with the search's own.
    return weights @ grey.astype(np.float32) @ weights.T.copy()


def chunks(values: np.ndarray) -> list[np.ndarray]:
    return np.split(values, range(_CHUNK, len(values), _CHUNK)) if len(values) else []
