"""Finding files that show one picture: saved anew, resized, converted or re-tagged.

A k-d tree over the thumbnails' principal components gives each picture's nearest neighbours. A neighbour is a copy if
no part of it differs by more than saving would explain. Among look-alikes, such as digits or scanned forms, it must
also be much nearer than they are. What is left in doubt goes to `remaking`.
"""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from harness.data.cache.decoding import FileImages
from harness.data.cache.identity import positions
from harness.data.cache.memos import load_memo, save_memo
from harness.data.cache.reading import read_picture
from harness.data.cache.thumbnails import SIDE, THUMBNAIL, chunks, shrunk
from harness.data.sources.remaking import CANDIDATES, LEAST_RATIO, Pictures, Suspects, remade_pairs
from harness.data.sources.sketches import SKETCH, sketches_of

CACHE_ENTRY = "copies-v4"  # a change to the thumbnails, the search or its results raises the number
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
_MOST_COPIES = 50  # more than this, all but equal, are look-alikes that differ in small print
_LEAST_RANGE = 8  # a blank picture has nothing to be known by


def same_pictures(
    files: FileImages, identities: np.ndarray, rows: np.ndarray, stem: Path, *others: Path
) -> tuple[np.ndarray, np.ndarray]:
    """A number for each file, which those of `rows` that show one picture share, and their SKETCH records.

    The cache keeps both under `stem`. The `others` may hold thumbnails of these files too.
    """
    distinct, first = np.unique(identities[rows], return_index=True)
    key, memo = hashlib.sha256(distinct.data).digest(), load_memo(stem.with_suffix(".pictures"))
    if memo[: len(key)] == key:
        numbers = np.frombuffer(memo, np.int32, len(distinct), len(key))
        sketches = np.frombuffer(memo, SKETCH, offset=len(key) + numbers.nbytes)
    else:
        memos = [each.with_suffix(".thumbnails") for each in (stem, *others)]
        thumbnails, order = _thumbnails(files, distinct, rows[first], memos)
        owners = positions(thumbnails["identity"], distinct)

        def read(place: int) -> Image.Image:
            picture, as_stored = read_picture(files.paths[rows[first[owners[place]]]]), thumbnails["view"][place]
            return picture.stored.convert("RGB") if as_stored else picture.srgb(picture.upright(picture.stored))

        numbers = joined(len(distinct), owners[copy_pairs(Pictures(thumbnails, read), order)])
        sketches = np.concatenate([sketches_of(thumbnails[some]) for some in chunks(order)])
        save_memo(stem.with_suffix(".pictures"), [key, numbers.astype(np.int32).tobytes(), sketches.tobytes()])
    pictures = len(distinct) + np.arange(len(identities))
    pictures[rows] = numbers[np.searchsorted(distinct, identities[rows])]
    return pictures, sketches


def keep_thumbnails(stem: Path, unsaved: bytearray | None) -> None:
    """Those of a decode that was interrupted, so that it can go on from there."""
    if unsaved:
        save_memo(memo := stem.with_suffix(".thumbnails"), [unsaved, load_memo(memo)])


def joined(count: int, pairs: np.ndarray) -> np.ndarray:
    """A number for each of `count` things, which those that the pairs connect share."""
    return connected_components(coo_array((np.ones(len(pairs)), pairs.T), shape=(count, count)), directed=False)[1]


def _thumbnails(
    files: FileImages, identities: np.ndarray, rows: np.ndarray, memos: list[Path]
) -> tuple[np.ndarray, ...]:
    """Records, and the places of those that have these identities, in an order that depends on nothing else.

    The first memo is left with just those.
    """
    made = files.thumbnails
    assert made is not None
    for memo in memos:
        made += load_memo(memo)
    missing = rows[~np.isin(identities, np.frombuffer(made, THUMBNAIL)["identity"])]
    for _ in files.survey(np.sort(missing), skip_corrupt=False) if len(missing) else ():
        pass
    records = np.frombuffer(made, THUMBNAIL)
    order = np.unique(records["identity"] ^ records["view"], return_index=True)[1]
    order = order[np.isin(records["identity"][order], identities)]
    save_memo(memos[0], (records[some].tobytes() for some in chunks(order)))
    return records, order


def copy_pairs(pictures: Pictures, places: np.ndarray) -> np.ndarray:
    """Pairs of these places, of shape (count, 2)."""
    thumbnails = pictures.thumbnails
    ranges = [np.ptp(thumbnails["grey"][some], axis=(1, 2)) for some in chunks(places)]
    marked = places[np.concatenate(ranges or [[]]) >= _LEAST_RANGE]
    if len(marked) < 2:
        return np.empty((0, 2), np.int64)
    found, near_misses = _search(thumbnails, marked)
    groups = joined(len(thumbnails), found[:, :2])
    pairs = found[(np.bincount(groups)[groups[found[:, 0]]] <= _MOST_COPIES) | (found[:, 2] == 1), :2]
    remade = remade_pairs(pictures, marked, joined(len(thumbnails), pairs), near_misses)
    small, large = thumbnails["side"][pairs].T
    superseded = np.isin(pairs[:, 0], remade[:, 0]) & (large >= LEAST_RATIO * small)
    return np.concatenate([pairs[~superseded], remade])


def _search(thumbnails: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, Suspects]:
    """Tries each picture against those of its nearest neighbours that are no smaller.

    It returns `_copies_among` them, and the near misses for `remade_pairs`.
    """
    (points, contrasts), sides = _principal_components(thumbnails, rows), thumbnails["side"][rows]
    radii = np.minimum(_RADIUS + _RADIUS_LEVELS * np.maximum(1, 32 / sides) / contrasts, _RESIZED_RADIUS)
    widest = np.full_like(radii, _RESIZED_RADIUS) if np.ptp(sides) else radii
    # The more pictures, the less exact the searches, which keeps them near-linear. In a tree's order they are quicker.
    plain, nearest, slack = KDTree(points), np.empty(len(rows)), min(5, len(rows) / 5000)
    inexact = {"eps": min(3, slack), "distance_upper_bound": 4 * widest.max(), "workers": _THREADS}
    nearest[plain.indices] = plain.query(points[plain.indices], [2], **inexact)[0][:, 0]
    # Whitened, or what a format does to all look-alikes would outweigh what tells them apart.
    spreads = points.std(axis=0)
    tree = KDTree(points / np.maximum(spreads, spreads.max() / 10 + 1e-9))

    def copies_of(some: np.ndarray) -> np.ndarray:
        neighbours = tree.query(tree.data[some], min(_NEIGHBOURS + 1, len(rows)), eps=slack)[1]
        larger = sides[neighbours].astype(int) - sides[some, None]
        reach = np.select([larger > 0, larger == 0], [_RESIZED_RADIUS, radii[some, None]], -1)
        distances = np.linalg.norm(points[neighbours] - points[some, None], axis=2)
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
    with ThreadPoolExecutor(_THREADS) as pool:
        found = list(pool.map(copies_of, chunks(tree.indices[(nearest < widest)[tree.indices]])))
    near_misses = Suspects(rows, originals, doubts).only(np.isfinite(doubts))
    return np.concatenate([np.empty((0, 3), np.int64), *found]), near_misses


def _principal_components(thumbnails: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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


def _copies_among(thumbnails: np.ndarray, rows: np.ndarray, neighbours: np.ndarray, near: np.ndarray) -> np.ndarray:
    """Each pair of copies among the `near` neighbours, and whether it stands clear of the look-alikes."""
    own, (difference, span) = np.broadcast_to(rows[:, None], near.shape), np.zeros((2, *near.shape))
    side, other = thumbnails["side"][own], thumbnails["side"][neighbours]
    difference[near], span[near] = _differences(thumbnails, own[near], neighbours[near])
    alike = near & (difference <= np.minimum(_MOST_LEVELS + _MOST_SHARE * span, span / 2))
    tints = thumbnails["tint"][own[alike]].astype(np.int16) - thumbnails["tint"][neighbours[alike]]
    alike[alike] = np.abs(tints).max(axis=(1, 2, 3), initial=0) <= _MOST_TINT + _TINT_IF_TINY / side[alike] ** 2.0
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
    return np.column_stack([own[chosen], neighbours[chosen], clear[chosen]])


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
