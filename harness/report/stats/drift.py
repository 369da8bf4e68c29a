"""Noticing that a precision's training loss leaves the baseline's, though both saw the same weights and batches."""

import itertools
from dataclasses import dataclass

import numpy as np

from harness.report.stats.groups import Row

_WINDOWS = 20
# Rounding alone sends paired runs apart in time, but not all in one direction, this far, for this long.
_LEAST_GAP_BY_PAIRS = {1: 0.25, 2: 0.1}
_LEAST_GAP, _LEAST_WINDOWS = 0.04, 4


@dataclass(frozen=True)
class Parting:
    """The losses are means over the pairs, where the curves were last apart."""

    early: bool
    first_batch: int
    last_batch: int
    ours: float
    theirs: float
    pairs: int


def parting_of(row: Row, baseline: Row) -> Parting | None:
    ours, theirs = (
        {each["cell"]["seed"]: dict(each.get("curve", ())) for each in side.finished} for side in (row, baseline)
    )
    pairs = [(ours[seed], theirs[seed]) for seed in ours if ours[seed] and theirs.get(seed)]
    known = [{batch for batch, loss in curve.items() if loss is not None} for pair in pairs for curve in pair]
    batches = sorted(set.intersection(*known)) if pairs else []
    if len(batches) < 2:
        return None
    losses = np.array([[[curve[batch] for batch in batches] for curve in pair] for pair in pairs], dtype=float)
    windows = np.array_split(np.arange(len(batches)), min(_WINDOWS, len(batches)))
    means = np.stack([losses[..., window].mean(axis=-1) for window in windows], axis=-1)  # pair, side, window
    # A loss near zero is measured against where it began.
    scale = np.maximum(np.abs(means[:, 1]), 0.05 * np.abs(means[:, 1, :1]) + 1e-12)
    gaps, least = (means[:, 0] - means[:, 1]) / scale, _LEAST_GAP_BY_PAIRS.get(len(pairs), _LEAST_GAP)
    sides = (gaps > least).all(axis=0).astype(int) - (gaps < -least).all(axis=0)
    stretches = [list(run) for side, run in itertools.groupby(range(len(windows)), sides.__getitem__) if side]
    stretch = max(stretches, key=len, default=[])
    if len(stretch) < min(_LEAST_WINDOWS, len(windows)):
        return None
    first, final = windows[stretch[0]][0], windows[stretch[-1]][-1]
    our_loss, their_loss = map(float, means[:, :, stretch[-1]].mean(axis=0))
    return Parting(first <= len(batches) / 5, batches[first], batches[final], our_loss, their_loss, len(pairs))
