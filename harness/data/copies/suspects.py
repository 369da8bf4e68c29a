"""Finding copies that thumbnails cannot vouch for: tiny ones, and those that were shrunk without smoothing.

To remake one from its original is dear. So that is done for every likely suspect, but for the others only while they
turn out to be copies.
"""

from functools import reduce

import numpy as np

from harness.data.cache.thumbnails import SIDE, chunks, shrunk
from harness.data.copies.neighbours import CANDIDATES, LEAST_RATIO, Suspects
from harness.data.copies.remaking import TINY_SIDE, Pictures

_LEAST_SIDE, _MOST_SIDE = 3, 512  # beyond that, thumbnails average out what shrinking did
_MOST_DOUBT = 0.5  # of a likely suspect
_PATIENCE = 32  # other suspects in a row that are no copies
SMALL_SET, _MOST_AT_ONCE, _COMMON = 10_000, 4096, 0.01


def remade_pairs(
    pictures: Pictures, places: np.ndarray, groups: np.ndarray, near_misses: Suspects, contested: np.ndarray
) -> np.ndarray:
    """Pairs of a copy and its original, for `places` that are tiny, `contested`, or grouped with no larger picture."""
    thumbnails = pictures.thumbnails
    sides, largest = thumbnails["side"][places], np.zeros(len(groups))
    np.maximum.at(largest, groups[places], sides)
    unsettled = (largest[groups[places]] < LEAST_RATIO * sides) | (sides < TINY_SIDE) | np.isin(places, contested)
    suspects = places[unsettled & (sides >= _LEAST_SIDE) & (sides <= min(_MOST_SIDE, sides.max() / LEAST_RATIO))]
    pairs = confirmed(pictures, near_misses.only(np.isin(near_misses.places, suspects)), groups)
    suspects = suspects[~np.isin(suspects, [copy for copy, _ in pairs])]
    suspects = suspects[np.argsort(thumbnails["side"][suspects], kind="stable")]
    sides, is_small = thumbnails["side"][suspects].astype(int), len(places) <= SMALL_SET
    # A copy's own grid tells most, but each grid takes a pass over the set.
    grids = np.select([sides < (SIDE if is_small else 8), sides < 16, sides < 64], [sides, 8, 16], SIDE)
    # Comparing with every larger picture takes quadratic time. A large set's smallest come first, and the rest follow
    # while copies are common among them. Most copies of 16 pixels or more are near misses, so those need one as a sign.
    for grid in np.unique(grids[(grids < 16) | is_small | bool(pairs)]).tolist():
        left, count = suspects[grids == grid], _MOST_AT_ONCE if is_small else 1024 if grid < 16 else 128
        while len(left):
            some, left = np.split(left, [min(count, _MOST_AT_ONCE)])
            pairs += (found := confirmed(pictures, _nearest_larger(thumbnails, some, places, grid), groups))
            left, count = left if is_small or len(found) >= _COMMON * len(some) else left[:0], 2 * count
    return np.array(pairs, np.int64).reshape(-1, 2)


def _nearest_larger(thumbnails: np.ndarray, suspects: np.ndarray, places: np.ndarray, grid: int) -> Suspects:
    """Each suspect's possible originals, out of all `places`."""
    sides, own = thumbnails["side"], _features(thumbnails[suspects], grid)[-1]
    squares, nearest = np.full((len(own), CANDIDATES), 1e18, np.float32), np.full((len(own), CANDIDATES), -1)
    for some in chunks(places[sides[places] >= LEAST_RATIO * sides[suspects].min()]):
        # Less the suspect's own square. It is not torch's product, which a user may have set to be rounded.
        ways = [own @ (-2 * way.T) + np.square(way).sum(axis=1) for way in _features(thumbnails[some], grid)]
        found = np.where(sides[some] < LEAST_RATIO * sides[suspects, None], np.inf, reduce(np.minimum, ways))
        nearer = np.flatnonzero(found.min(axis=1) < squares[:, -1])
        both = np.hstack([squares[nearer], found[nearer]])
        at = both.argsort(axis=1)[:, :CANDIDATES]
        squares[nearer] = np.take_along_axis(both, at, 1)
        nearest[nearer] = np.take_along_axis(np.hstack([nearest[nearer], np.tile(some, (len(nearer), 1))]), at, 1)
    first, last = np.sqrt((squares[:, [0, -1]].T + np.square(own).sum(axis=1)).clip(1e-9))
    # In levels. The more pixels a cell has, the less it matters which of them were kept.
    return Suspects(suspects, nearest, first / last).only(first <= 6 + 160 * grid / sides[suspects])


def _features(records: np.ndarray, grid: int) -> np.ndarray:
    """A row for each record in each way of shrinking: smoothly, to each cell's first pixel, and to its middle one."""
    grey, tint = records["grey"], records["tint"].reshape(len(records), -1) / np.float32(4)
    pixels = (((np.arange(grid) + within) * SIDE / grid).astype(int) for within in (0, 0.5) if grid < SIDE)
    ways = (shrunk(grey, grid), *(grey[:, at[:, None], at] for at in pixels))
    return np.stack([np.hstack([way.reshape(len(way), -1) / np.float32(grid), tint]) for way in ways])


def confirmed(pictures: Pictures, suspects: Suspects, groups: np.ndarray) -> list[tuple[int, int]]:
    likely, pairs, failures = _are_likely(pictures.thumbnails, suspects), [], 0
    for at in np.lexsort([suspects.doubts, ~likely]):
        place, candidates = suspects.places[at], suspects.originals[at]
        original = pictures.original_of(place, candidates[candidates >= 0], groups)
        pairs += [] if original is None else [(place, original)]
        if (failures := failures + 1 if original is None and not likely[at] else 0) == _PATIENCE:
            break
    return pairs


def _are_likely(thumbnails: np.ndarray, suspects: Suspects) -> np.ndarray:
    """Marks those whose first original stands out from the rest, and has their colours in 4×4 cells."""
    likely = suspects.doubts < _MOST_DOUBT
    for some in chunks(np.flatnonzero(likely)):
        places = (suspects.places[some], suspects.originals[some, 0])
        own, other = (_features(thumbnails[each], 4)[0] for each in places)
        # In levels. Shrinking may shift a picture by part of a pixel, which tells more where its contrast is high.
        contrast = np.hypot(4 * own[:, :16].std(axis=1), np.linalg.norm(own[:, 16:], axis=1))
        likely[some] = np.linalg.norm(own - other, axis=1) < 2 + (100 + 4 * contrast) / thumbnails["side"][places[0]]
    return likely
