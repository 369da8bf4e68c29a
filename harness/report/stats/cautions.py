"""Reasons to doubt a verdict, which its intervals do not show."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from harness.report.stats.rows import Group, Row
from harness.report.stats.wording import tolerance_text

_WINDOWS = 20
# Rounding alone sends paired runs apart in time, but not all in one direction, this far, for this long.
_LEAST_GAP_BY_PAIRS = {1: 0.25, 2: 0.1}
_LEAST_GAP, _LEAST_WINDOWS = 0.04, 4
# From fp16 to fp64, memory grows at most fourfold.
_MEMORY_RATIO = 5


@dataclass(frozen=True)
class Drift:
    """The losses are means over the pairs, where the curves were last apart."""

    early: bool
    first_batch: int
    last_batch: int
    ours: float
    theirs: float
    pairs: int


def drift_of(row: Row, baseline: Row) -> Drift | None:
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
    return Drift(first <= len(batches) / 5, batches[first], batches[final], our_loss, their_loss, len(pairs))


def drift_text(group: Group, row: Row) -> str | None:
    baseline = group.rows[0]
    drift = drift_of(row, baseline) if group.of_precisions else None
    if drift is None:
        return None
    start = "from the first steps" if drift.early else f"after batch {drift.first_batch:,}"
    pairs = f", in all {drift.pairs} pairs" if drift.pairs > 1 else ""
    losses = f"{drift.ours:#.3g} against {drift.theirs:#.3g} by batch {drift.last_batch:,}"
    return f"The training loss of {row.label} parts from that of {baseline.label} {start}{pairs}: {losses}."


def small_evaluation_set(group: Group) -> list[str]:
    """Repeats average out the seeds, but every one of them is scored on the same samples."""
    samples, accuracy = group.evaluated_samples, group.rows[0].mean("metric")
    if not (samples and group.is_accuracy and group.tolerance) or accuracy is None or len(group.rows) < 2:
        return []
    if any(word in group.metric.lower() for word in ("token", "pixel")):  # each sample has many predictions
        return []
    share = (accuracy * samples + 2) / (samples + 4)  # never 0 or 1, where the error would seem to vanish
    margin = 1.96 * math.sqrt(share * (1 - share) / samples)
    if margin <= group.tolerance:
        return []
    enough = float(f"{samples * (margin / group.tolerance) ** 2:.2g}")
    return [
        f"The evaluation set is too small for {tolerance_text(group)}: {samples:,} samples give {group.metric} to "
        f"±{100 * margin:.1f} points, however many repeats there are. Use about {enough:,.0f}, or a larger --tolerance."
    ]


def untuned_outliers(group: Group) -> list[str]:
    peaks = [(row, peak) for row in group.rows if group.of_precisions and (peak := row.mean("allocated_mib"))]
    return [
        f"{row.label} took more memory than its precision explains. With autotuning off, cuDNN may have chosen a slow "
        "algorithm, which would distort the speed-ups. Try --trainer.benchmark true."
        for row, peak in peaks
        if peak > _MEMORY_RATIO * min(other for _, other in peaks)
        and not row.finished[0].get("environment", {}).get("cudnn_benchmark")
    ]
