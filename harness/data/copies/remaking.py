"""Shrinking a larger picture in each usual way, to see whether one of them gives the smaller."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import adaptive_avg_pool2d

TINY_SIDE = 12  # under it, different pictures often come out alike
# What saving may change in the mean of a block: some levels, and a share of the range that falls with its side.
_LEVELS, _SHARES, _COLOUR_LEVELS = 3, {1: 0.4, 2: 0.12, 4: 0.04}, 10
_R = Image.Resampling
_SMOOTHING = (_R.BICUBIC, _R.BILINEAR, _R.LANCZOS, _R.BOX)


@dataclass(frozen=True)
class Pictures:
    """A picture is known by its place in the THUMBNAIL records.

    Attributes:
        read: Gives one in RGB.
        aliased: The originals whose copy `original_of` found to be shrunk without smoothing, by the copy's side.
    """

    thumbnails: np.ndarray
    read: Callable[[int], Image.Image]
    aliased: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))

    def original_of(self, place: int, candidates: np.ndarray, groups: np.ndarray) -> int | None:
        """The one whose remake agrees with the copy, and is far nearer than any other picture's that could."""
        copy = self.read(place)
        is_tiny, pixels, luma, tried = min(copy.size) < TINY_SIDE, _luma_and_chroma(copy), _lumas([copy]), []
        for candidate in dict.fromkeys(candidates.tolist()):
            image = self.read(candidate)
            made = [*(image.resize(copy.size, method) for method in _SMOOTHING), *unsmoothed(image, *copy.size)]
            errors = np.square(_lumas(made) - luma).sum(axis=1)
            nearest = _luma_and_chroma(made[errors.argmin()]) - pixels
            agrees = _is_lossy_error(nearest, np.ptp(pixels[0])) if nearest.any() else True
            is_aliased = bool(4 * errors.min() < errors[: len(_SMOOTHING)].min())
            tried.append((np.linalg.norm(nearest[0]), agrees, candidate, is_aliased))
            if not (is_tiny or nearest.any()):
                tried = tried[-1:]
                break
        (error, agrees, best, is_aliased), *others = sorted(tried)
        rivals = [each for each, could, other, _ in others if (could or is_tiny) and groups[other] != groups[best]]
        # Smoothing makes look-alikes agree, and dropping pixels does not.
        if not agrees or ((is_tiny or not is_aliased) and any(each <= 2 * error for each in rivals)):
            return None
        if is_aliased:
            self.aliased[min(copy.size)].add(best)
        return best


def unsmoothed(image: Image.Image, width: int, height: int) -> Iterator[Image.Image]:
    """As Pillow, OpenCV, torch and a slice such as [::2] shrink it by taking some of its pixels."""

    def sampled(across: float, down: float, within: float, method: _R) -> Image.Image:
        left, top = ((within - 0.5) * step + 1e-3 for step in (across, down))
        return image.transform((width, height), Image.Transform.AFFINE, (across, 0, left, 0, down, top), method)

    steps = (image.width / width, image.height / height)
    yield image.resize((width, height), _R.NEAREST)
    yield sampled(*steps, 0, _R.NEAREST)
    yield sampled(stride := math.ceil(max(steps)), stride, 0, _R.NEAREST)
    yield sampled(*steps, 0.5, _R.BILINEAR)


def _lumas(images: list[Image.Image]) -> np.ndarray:
    """A row for each."""
    levels = np.frombuffer(b"".join(image.convert("L").tobytes() for image in images), np.uint8)
    return levels.reshape(len(images), -1).astype(np.float32)


def _luma_and_chroma(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("YCbCr"), np.float32).transpose(2, 0, 1)


def _is_lossy_error(difference: np.ndarray, span: float) -> bool:
    """A lossy format's errors cancel over a few pixels, and what tells two pictures apart does not."""
    planes = torch.from_numpy(difference)

    def largest(values: torch.Tensor, block: int) -> float:
        rows, columns = (max(1, side // block) for side in values.shape[1:])
        return adaptive_avg_pool2d(values, (rows, columns)).abs().max().item()

    in_grey = all(largest(planes[:1], block) <= _LEVELS + share * span for block, share in _SHARES.items())
    return in_grey and largest(planes[1:], 16) <= _COLOUR_LEVELS
