"""Finding unsmoothed copies among look-alikes, where shrinking changes a thumbnail more than another picture would.

The look-alikes are all shrunk to each smaller size in the set, and the thumbnails of those remakes are searched. That
means reading them again, so beyond an allowance it goes on only for sizes at which such copies turn up.
"""

from collections import Counter

import numpy as np
from scipy.spatial import KDTree

from harness.data.cache.reading import Picture
from harness.data.cache.thumbnails import thumbnail_records, views_of
from harness.data.copies.neighbours import CANDIDATES, LEAST_RATIO, Suspects, principal_components, whitened
from harness.data.copies.remaking import Pictures, unsmoothed
from harness.data.copies.suspects import SMALL_SET, confirmed

_ALLOWANCE = 5000  # in reads of a tiny picture. That of one of 100×100 pixels counts twice
_READS_FOR_A_COPY, _AT_ONCE = 512, 4096
_LEAST_SIDE = 8  # under it, look-alikes shrink to the same pixels
_SHAPES = 8  # pictures of one shorter side that are read for their sizes
_PROBES = 8  # the likeliest are tried even if they are known copies, to learn how they were shrunk
_NEIGHBOURS = 24


def crowded_pairs(pictures: Pictures, places: np.ndarray, spacings: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Pairs of a copy and its original, to add to the `groups`."""
    sides, pairs = pictures.thumbnails["side"][places], list[tuple[int, int]]()
    allowance = _ALLOWANCE / (1 if len(places) <= SMALL_SET else 5)  # of a large set it can only be a sample
    for side, _ in Counter(sides[sides >= _LEAST_SIDE].tolist()).most_common():
        crowd, suspects, done = _crowd(places[sides >= LEAST_RATIO * side], spacings, side), places[sides == side], 0
        costs = 1 + (pictures.thumbnails["side"][crowd] / 100) ** 2
        while done < len(crowd):
            earned = _READS_FOR_A_COPY * int(np.isin(list(pictures.aliased[side]), crowd).sum()) - done
            count = min(_AT_ONCE, earned if earned > 0 else int((costs[done:].cumsum() <= allowance).sum()))
            if not len(some := crowd[done : done + count]):
                break
            if earned <= 0:
                allowance -= costs[done : done + count].sum()
            nearest, done = _nearest_remakes(pictures, suspects, some), done + len(some)
            tried = groups[suspects] != groups[nearest.originals[:, 0]]
            tried[nearest.doubts.argsort()[:_PROBES]] = True
            pairs += confirmed(pictures, nearest.only(tried), groups)
    return np.array(pairs, np.int64).reshape(-1, 2)


def _crowd(larger: np.ndarray, spacings: np.ndarray, side: int) -> np.ndarray:
    """Those that shrinking to this side may move past all their neighbours. If most are so, the rest count too."""
    crowded = spacings[larger] < 0.15 + 6 / side
    return larger if 2 * crowded.sum() > len(larger) else larger[crowded]


def _nearest_remakes(pictures: Pictures, suspects: np.ndarray, originals: np.ndarray) -> Suspects:
    sizes = sorted({pictures.read(place).size for place in suspects[:_SHAPES]})
    made = [
        thumbnail_records([views_of(Picture(each, None))[0] for size in sizes for each in unsmoothed(image, *size)])
        for image in map(pictures.read, originals)
    ]
    records = np.concatenate([pictures.thumbnails[suspects], *made])
    own, others = np.split(whitened(principal_components(records, np.arange(len(records)))[0]), [len(suspects)])
    distances, nearest = KDTree(others).query(own, min(_NEIGHBOURS, len(others)), eps=1)
    doubts = distances[:, 0] / distances[:, -1].clip(1e-9)
    return Suspects(suspects, originals[nearest[:, : 2 * CANDIDATES] // len(made[0])], doubts)
