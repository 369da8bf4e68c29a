"""Finding files that show one picture: saved anew, resized, converted or re-tagged."""

import hashlib
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from harness.data.cache.decoding import FileImages
from harness.data.cache.identity import positions
from harness.data.cache.memos import load_memo, save_memo
from harness.data.cache.reading import read_picture
from harness.data.cache.thumbnails import THUMBNAIL, chunks
from harness.data.copies.crowds import crowded_pairs
from harness.data.copies.neighbours import CLEAR, LEAST_RATIO, RIVAL, search
from harness.data.copies.remaking import Pictures
from harness.data.copies.sketches import SKETCH, sketches_of
from harness.data.copies.suspects import remade_pairs

CACHE_ENTRY = "copies-v4"  # a change to the thumbnails, the search or its results raises the number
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
    alike, near_misses, spacings = search(thumbnails, marked)
    found, rivals = alike[alike[:, 2] != RIVAL], alike[alike[:, 2] == RIVAL]
    groups = joined(len(thumbnails), found[:, :2])
    pairs = found[(np.bincount(groups)[groups[found[:, 0]]] <= _MOST_COPIES) | (found[:, 2] == CLEAR), :2]
    groups = joined(len(thumbnails), pairs)
    contested = rivals[groups[rivals[:, 0]] != groups[rivals[:, 1]], 0]
    remade = remade_pairs(pictures, marked, groups, near_misses, contested)
    small, large = thumbnails["side"][pairs].T
    superseded = np.isin(pairs[:, 0], remade[:, 0]) & (large >= LEAST_RATIO * small)
    pairs = np.concatenate([pairs[~superseded], remade])
    return np.concatenate([pairs, crowded_pairs(pictures, marked, spacings, joined(len(thumbnails), pairs))])
