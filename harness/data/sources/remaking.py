"""Finding copies that thumbnails cannot vouch for: tiny ones, and those that were shrunk without smoothing.

The larger file is read again and shrunk in each usual way, to see whether one of them gives the smaller. That is dear,
so the likeliest suspects come first, and a search ends once it has stopped finding any.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import adaptive_avg_pool2d

from harness.data.cache.thumbnails import SIDE, chunks, shrunk

# Gives the picture of a place in the THUMBNAIL records, in RGB.
Reader = Callable[[int], Image.Image]

LEAST_RATIO = 1.2  # of an original's side to its copy's
_LEAST_SIDE, _MOST_SIDE = 3, 512  # beyond that, thumbnails average out what shrinking did
_TINY_SIDE = 12  # under it, different pictures often come out alike
CANDIDATES = 4
_PATIENCE = 32  # suspects in a row that are no copies
# What saving may change in the mean of a block: some levels, and a share of the range that falls with its side.
_LEVELS, _SHARES, _COLOUR_LEVELS = 3, {1: 0.4, 2: 0.12, 4: 0.04}, 10
_SMALL_SET, _PAIRS_AT_FIRST, _FEWEST_AT_ONCE, _MOST_AT_ONCE = 10_000, 2**22, 64, 4096
_R = Image.Resampling


def remade_pairs(
    thumbnails: np.ndarray, places: np.ndarray, groups: np.ndarray, near_misses: np.ndarray, read: Reader
) -> np.ndarray:
    """Pairs of a copy and its original, for those `places` that are tiny, or whose group has no larger picture.

    Args:
        near_misses: Rows of a picture and the larger ones that resemble it, filled up with -1. The likeliest are first.
    """
    sides, largest = thumbnails["side"][places], np.zeros(len(groups))
    np.maximum.at(largest, groups[places], sides)
    unsettled = (largest[groups[places]] < LEAST_RATIO * sides) | (sides < _TINY_SIDE)
    suspects = places[unsettled & (sides >= _LEAST_SIDE) & (sides <= min(_MOST_SIDE, sides.max() / LEAST_RATIO))]
    pairs = _confirmed(near_misses[np.isin(near_misses[:, 0], suspects)], groups, read)
    suspects = suspects[~np.isin(suspects, [copy for copy, _ in pairs])]
    suspects = suspects[np.argsort(thumbnails["side"][suspects], kind="stable")]
    sides = thumbnails["side"][suspects].astype(int)
    grids = np.select([sides < 8, sides < 16, sides < 64], [sides, 8, 16], SIDE)
    worth_it = (grids < 16) | bool(pairs) | (len(places) <= _SMALL_SET)  # most larger copies are near misses
    for grid in np.unique(grids[worth_it]).tolist():
        left, count = suspects[grids == grid], max(_FEWEST_AT_ONCE, _PAIRS_AT_FIRST // len(places))
        while len(left):
            some, left = np.split(left, [min(count, _MOST_AT_ONCE)])
            pairs += (found := _confirmed(_nearest_larger(thumbnails, some, places, grid), groups, read))
            left, count = left if found else left[:0], 2 * count
    return np.array(pairs, np.int64).reshape(-1, 2)


def _nearest_larger(thumbnails: np.ndarray, suspects: np.ndarray, places: np.ndarray, grid: int) -> Iterator[list[int]]:
    """Each suspect and its possible originals, out of all `places`. Those whose nearest stands out most come first."""
    sides = thumbnails["side"]
    own, least_side = _features(thumbnails[suspects], grid)[-1], torch.from_numpy(LEAST_RATIO * sides[suspects, None])
    distances, nearest = torch.full((len(own), CANDIDATES), 1e9), torch.full((len(own), CANDIDATES), -1)
    for some in chunks(places[sides[places] >= LEAST_RATIO * sides[suspects].min()]):
        found = torch.cdist(own[None], _features(thumbnails[some], grid)).amin(dim=0)
        found[torch.from_numpy(sides[some].astype(float)) < least_side] = math.inf
        distances, at = torch.cat([distances, found], dim=1).topk(CANDIDATES, largest=False)
        nearest = torch.cat([nearest, torch.from_numpy(some).expand_as(found)], dim=1).gather(1, at)
    for row in (distances[:, 0] / distances[:, -1]).argsort(stable=True).tolist():
        # In levels. The more pixels a cell has, the less it matters which of them were kept.
        if distances[row, 0] <= 6 + 160 * grid / sides[suspects[row]]:
            yield [suspects[row], *nearest[row].tolist()]


def _features(records: np.ndarray, grid: int) -> torch.Tensor:
    """A row for each record in each way of shrinking: smoothly, to each cell's first pixel, and to its middle one."""
    grey, tint = records["grey"], records["tint"].reshape(len(records), -1) / np.float32(4)
    pixels = (((np.arange(grid) + within) * SIDE / grid).astype(int) for within in (0, 0.5) if grid < SIDE)
    ways = (shrunk(grey, grid), *(grey[:, at[:, None], at] for at in pixels))
    return torch.from_numpy(np.stack([np.hstack([way.reshape(len(way), -1) / np.float32(grid), tint]) for way in ways]))


def _confirmed(suspects: Iterable[Sequence[int]], groups: np.ndarray, read: Reader) -> list[tuple[int, int]]:
    pairs, failures = [], 0
    for place, *candidates in suspects:
        original = _original(read(place), [each for each in candidates if each >= 0], groups, read)
        pairs += [] if original is None else [(place, original)]
        if (failures := failures + 1 if original is None else 0) == _PATIENCE:
            break
    return pairs


def _original(copy: Image.Image, candidates: list[int], groups: np.ndarray, read: Reader) -> int | None:
    """The one whose remake agrees with the copy, and is far nearer than any other picture's that could."""
    is_tiny, pixels, tried = min(copy.size) < _TINY_SIDE, _luma_and_chroma(copy), []
    for candidate in candidates:
        differences = (_luma_and_chroma(remake) - pixels for remake in _remakes(read(candidate), *copy.size))
        nearest = min(differences, key=lambda each: np.linalg.norm(each[0]))
        if not is_tiny and not nearest.any():
            return candidate
        tried.append((np.linalg.norm(nearest[0]), _is_lossy_error(nearest, np.ptp(pixels[0])), candidate))
    (error, agrees, best), *others = sorted(tried)
    rivals = [each for each, could, other in others if (could or is_tiny) and groups[other] != groups[best]]
    return best if agrees and all(2 * error < each for each in rivals) else None


def _remakes(image: Image.Image, width: int, height: int) -> Iterator[Image.Image]:
    """As Pillow, OpenCV, torch and a slice such as [::2] shrink it."""

    def sampled(across: float, down: float, within: float, method: _R) -> Image.Image:
        left, top = ((within - 0.5) * step + 1e-3 for step in (across, down))
        return image.transform((width, height), Image.Transform.AFFINE, (across, 0, left, 0, down, top), method)

    steps = (image.width / width, image.height / height)
    yield image.resize((width, height), _R.NEAREST)
    yield sampled(*steps, 0, _R.NEAREST)
    yield sampled(stride := math.ceil(max(steps)), stride, 0, _R.NEAREST)
    yield sampled(*steps, 0.5, _R.BILINEAR)
    for method in (_R.BICUBIC, _R.BILINEAR, _R.LANCZOS, _R.BOX):
        yield image.resize((width, height), method)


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
