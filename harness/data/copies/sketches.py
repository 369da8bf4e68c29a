"""Forty bytes of each training image, which a checkpoint keeps for when the image is no longer there to compare with.

They are too few to show a picture, name a group or tell look-alikes from copies. So a match errs towards a copy.
"""

import numpy as np
from scipy.spatial import KDTree

from harness.data.cache.thumbnails import chunks, shrunk

_GRID = 5
SKETCH = np.dtype(
    [
        ("identity", "<u8"),
        ("group", "<u2"),  # 0 for none
        ("side", "<u2"),
        ("contrast", "u1"),
        ("tint", "i1", 2),
        ("grey", "u1", _GRID**2),
    ]
)
_NEIGHBOURS = 12
_SHARE_OF_LOOK_ALIKES = 0.25


def sketches_of(thumbnails: np.ndarray) -> np.ndarray:
    sketches, grey = np.zeros(len(thumbnails), SKETCH), thumbnails["grey"].astype(np.float32)
    sketches["identity"], sketches["side"] = thumbnails["identity"], thumbnails["side"]
    sketches["contrast"] = grey.std(axis=(1, 2))
    sketches["tint"] = np.rint(thumbnails["tint"][..., ::2].mean(axis=(1, 2)))
    sketches["grey"] = np.rint(shrunk(grey, _GRID)).reshape(len(grey), -1)
    return sketches


def group_marks(hashes: np.ndarray) -> np.ndarray:
    """So short that every 65,535th name has the same."""
    return (hashes % 65_535 + 1).astype(np.uint16)


def matches(sketches: np.ndarray, gone: np.ndarray, trained: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The identities of the sketches that may be copies of one that has gone, and of those that surely are.

    Those are far nearer to it than they are to other `trained` pictures.
    """
    sketches, gone = (each[each["contrast"] > 0] for each in (sketches, gone))  # blank pictures are all alike
    if not (len(sketches) and len(gone)):
        return sketches["identity"][:0], sketches["identity"][:0]
    # A tree is quick along the axes in which pictures differ most, and near-linear if it may be inexact.
    known, slack = _points(trained), min(3, len(trained) / 5000)
    axes = np.linalg.eigh(known.T @ known)[1]
    tree, crowd = KDTree(_points(gone) @ axes), KDTree(known @ axes)
    possible, sure = [], []
    for some in chunks(sketches):
        points = _points(some) @ axes
        distances, nearest = tree.query(points, range(1, min(_NEIGHBOURS, len(gone)) + 1), slack)
        distance = np.where(distances <= _reach(some[:, None], gone[nearest]), distances, np.inf).min(axis=1)
        near = np.flatnonzero(distance < np.inf)
        look_alikes = crowd.query(points[near], [min(_NEIGHBOURS, len(trained))], slack)[0][:, 0]
        possible.append(some["identity"][near])
        sure.append(possible[-1][distance[near] < _SHARE_OF_LOOK_ALIKES * look_alikes])
    return np.concatenate(possible), np.concatenate(sure)


def _points(sketches: np.ndarray) -> np.ndarray:
    """Their distances are in levels. Brightness and colour count less, since lossy formats move them most."""
    grey = sketches["grey"].astype(float)
    return np.hstack([grey - 0.75 * grey.mean(axis=1, keepdims=True), sketches["tint"] / 2]) / _GRID


def _reach(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How far saving can move a sketch, and shrinking too, which without smoothing may drop whole lines."""
    side = np.minimum(first["side"], second["side"])
    shrinkage = 1 - side / np.maximum(first["side"], second["side"])
    return 0.9 + np.maximum(first["contrast"], second["contrast"]) * (0.6 / side + shrinkage * (0.2 + 6 / side))
