"""Comparing each picture with its nearest neighbours, which a k-d tree over the thumbnails' principal components gives.

A neighbour is a copy if no part of it differs by more than saving would explain. Among look-alikes, such as digits or
scanned forms, it must also be much nearer than they are.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from harness.data.cache.thumbnails import SIDE, chunks, shrunk

LEAST_RATIO = 1.2  # of an original's side to its copy's
CANDIDATES = 4
RIVAL, CHOSEN, CLEAR = range(3)  # another is more like it; none is; nor do its look-alikes come close
_COMPONENTS = 16
_NEIGHBOURS = 12
_THREADS = min(8, os.cpu_count() or 1)
# Between thumbnails of unit contrast. Those of one size differ by less, and by a few levels at most beyond that.
_RESIZED_RADIUS, _RADIUS, _RADIUS_LEVELS = 0.35, 0.04, 1.5
# Differences are in levels of 255, or shares of a picture's range of levels.
_SURE_LEVELS = 3.0
_MOST_LEVELS, _MOST_SHARE = 4.0, 0.12
_SHARE_OF_LOOK_ALIKES, _SHARE_IF_RESIZED = 0.3, 0.5
_MOST_TINT, _TINT_IF_TINY = 12, 3000  # lossy formats store colour at half the size, which tells on few pixels


class Suspects(NamedTuple):
    """
    Attributes:
        originals: The larger pictures that are most like each, filled up with -1.
        doubts: The distance of the first of those, as a share of that of pictures further off.
    """

    places: np.ndarray
    originals: np.ndarray
    doubts: np.ndarray

    def only(self, chosen: np.ndarray) -> "Suspects":
        return Suspects(*(each[chosen] for each in self))


class Neighbours(NamedTuple):
    """
    Attributes:
        alike: Rows of a picture, a neighbour that may be its original, and how that stands: RIVAL, CHOSEN or CLEAR.
        near_misses: Those that have a much larger neighbour, whether or not it is alike.
        spacings: Each place's distance from its furthest neighbour, at unit contrast. Infinite if none is near.
    """

    alike: np.ndarray
    near_misses: Suspects
    spacings: np.ndarray


def search(thumbnails: np.ndarray, rows: np.ndarray) -> Neighbours:
    """Tries each picture against those of its nearest neighbours that are no smaller."""
    (points, contrasts), sides = principal_components(thumbnails, rows), thumbnails["side"][rows]
    radii = np.minimum(_RADIUS + _RADIUS_LEVELS * np.maximum(1, 32 / sides) / contrasts, _RESIZED_RADIUS)
    widest = np.full_like(radii, _RESIZED_RADIUS) if np.ptp(sides) else radii
    # The more pictures, the less exact the searches, which keeps them near-linear. In a tree's order they are quicker.
    plain, nearest, slack = KDTree(points), np.empty(len(rows)), min(5, len(rows) / 5000)
    inexact = {"eps": min(3, slack), "distance_upper_bound": 4 * widest.max(), "workers": _THREADS}
    nearest[plain.indices] = plain.query(points[plain.indices], [2], **inexact)[0][:, 0]
    tree = KDTree(whitened(points))

    def copies_of(some: np.ndarray) -> np.ndarray:
        neighbours = tree.query(tree.data[some], min(_NEIGHBOURS + 1, len(rows)), eps=slack)[1]
        larger = sides[neighbours].astype(int) - sides[some, None]
        reach = np.select([larger > 0, larger == 0], [_RESIZED_RADIUS, radii[some, None]], -1)
        distances = np.linalg.norm(points[neighbours] - points[some, None], axis=2)
        spacings[rows[some]] = distances.max(axis=1)
        near = (distances <= reach) & (neighbours != some[:, None])
        shrunken = near & (sides[neighbours] >= LEAST_RATIO * sides[some, None])
        if (at := shrunken.any(axis=1)).any():
            best = np.where(shrunken, distances, np.inf)[at].argsort(axis=1)[:, :CANDIDATES]
            originals[some[at], : best.shape[1]] = np.take_along_axis(
                np.where(shrunken, rows[neighbours], -1)[at], best, 1
            )
            doubts[some[at]] = distances[at, best[:, 0]] / distances[at].max(axis=1).clip(1e-9)
        return _copies_among(thumbnails, rows[some], rows[neighbours], near)

    doubts, originals = np.full(len(rows), np.inf), np.full((len(rows), CANDIDATES), -1)
    spacings = np.full(len(thumbnails), np.inf)
    with ThreadPoolExecutor(_THREADS) as pool:
        found = list(pool.map(copies_of, chunks(tree.indices[(nearest < widest)[tree.indices]])))
    near_misses = Suspects(rows, originals, doubts).only(np.isfinite(doubts))
    return Neighbours(np.concatenate([np.empty((0, 3), np.int64), *found]), near_misses, spacings)


def principal_components(thumbnails: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each thumbnail at unit contrast, and its contrast in levels."""
    grid = min(16, int(_grid(np.quantile(thumbnails["side"][rows], 0.05))))

    def features(some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = shrunk(thumbnails["grey"][some], grid).reshape(len(some), -1)
        values -= values.mean(axis=1, keepdims=True)
        lengths = np.linalg.norm(values, axis=1).clip(1e-3)
        return values / lengths[:, None], lengths / grid

    axes = np.linalg.eigh(np.cov(features(rows[:: max(1, len(rows) // 4096)])[0].T))[1][:, -_COMPONENTS:]
    points, contrasts = zip(*((values @ axes, each) for values, each in map(features, chunks(rows))), strict=True)
    return np.concatenate(points), np.concatenate(contrasts)


def whitened(points: np.ndarray) -> np.ndarray:
    """Or what a format does to all look-alikes would outweigh what tells them apart."""
    spreads = points.std(axis=0)
    return points / np.maximum(spreads, spreads.max() / 10 + 1e-9)


def _copies_among(thumbnails: np.ndarray, rows: np.ndarray, neighbours: np.ndarray, near: np.ndarray) -> np.ndarray:
    """`Neighbours.alike`, of the `near` ones."""
    own, (difference, span) = np.broadcast_to(rows[:, None], near.shape), np.zeros((2, *near.shape))
    side, other = thumbnails["side"][own], thumbnails["side"][neighbours]
    tints = thumbnails["tint"][own[near]].astype(np.int16) - thumbnails["tint"][neighbours[near]]
    alike = near.copy()
    alike[near] = np.abs(tints).max(axis=(1, 2, 3), initial=0) <= _MOST_TINT + _TINT_IF_TINY / side[near] ** 2.0
    difference[alike], span[alike] = _differences(thumbnails, own[alike], neighbours[alike])
    alike &= difference <= np.minimum(_MOST_LEVELS + _MOST_SHARE * span, span / 2)
    look_alikes = np.full((len(rows), 1), np.inf)
    if near.shape[1] > _NEIGHBOURS:  # the last two neighbours show how far apart different pictures are here
        open_ = alike.any(axis=1)
        far = [_differences(thumbnails, rows[open_], neighbours[open_, at]) for at in (-2, -1)]
        look_alikes[open_, 0] = np.maximum(*(levels / spans.clip(1) for levels, spans in far))
    share = np.where(side == other, _SHARE_OF_LOOK_ALIKES, _SHARE_IF_RESIZED)
    clear = difference / span.clip(1) < share * look_alikes
    alike &= clear | (difference <= _SURE_LEVELS)
    # A small copy joins one larger picture only. Otherwise it would join look-alikes to each other.
    larger = np.where(alike & (other > side), difference, np.inf)
    chosen = alike & ((other == side) | (larger == larger.min(axis=1, keepdims=True)))
    return np.column_stack([own[alike], neighbours[alike], np.select([~chosen, clear], [RIVAL, CLEAR], CHOSEN)[alike]])


def _differences(thumbnails: np.ndarray, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's largest difference in grey, at the detail that its smaller picture has, and its range of levels."""
    sides = thumbnails["side"][np.stack([first, second])]
    resized, side = sides[0] != sides[1], sides.min(axis=0)
    grids = _grid(np.where(resized, side, 2 * side))  # resizing loses the finest
    largest, spans = np.empty((2, len(side)))
    for grid, is_resized in set(zip(grids.tolist(), resized.tolist(), strict=True)):
        at = np.flatnonzero((grids == grid) & (resized == is_resized))
        a, b = (shrunk(thumbnails["grey"][each[at]], grid) for each in (first, second))
        left = np.subtract(a, b, dtype=np.result_type(a, np.int16))
        shift = left.mean(axis=(1, 2), dtype=np.float32).clip(-2, 2)  # lossy formats move black and white a little
        if is_resized:
            left, shift = _unexplained(left - shift[:, None, None], a - left / np.float32(2), grid / side[at]), 0
        largest[at] = np.maximum(left.max(axis=(1, 2)) - shift, shift - left.min(axis=(1, 2)))
        spans[at] = np.ptp(a, axis=(1, 2))
    return largest, spans


def _unexplained(difference: np.ndarray, picture: np.ndarray, pixel: np.ndarray) -> np.ndarray:
    """Resizing blurs a picture, and may shift it by part of a `pixel`, whose size is given in cells."""
    padded = np.pad(picture, ((0, 0), (1, 1), (1, 1)), "edge")
    up, down, left, right = padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]
    effects = ((up + down + left + right - 4 * picture, pixel**2), (down - up, pixel / 5), (right - left, pixel / 5))
    for effect, most in effects:
        amount = (difference * effect).sum(axis=(1, 2)) / (effect * effect).sum(axis=(1, 2)).clip(1e-3)
        difference = difference - amount.clip(-most, most)[:, None, None] * effect
    return difference


def _grid(side: np.ndarray) -> np.ndarray:
    return np.array([4, 8, 16, SIDE])[np.searchsorted([12, 40, 96], side, "right")]
