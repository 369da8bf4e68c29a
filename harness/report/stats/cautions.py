"""Reasons to doubt a verdict, which its intervals do not show."""

import math

from harness.report.stats.drift import parting_of
from harness.report.stats.groups import Group, Row
from harness.report.stats.wording import tolerance_text

# From fp16 to fp64, memory grows at most fourfold.
_MEMORY_RATIO = 5


def parting_text(group: Group, row: Row) -> str | None:
    baseline = group.rows[0]
    parting = parting_of(row, baseline) if group.of_precisions else None
    if parting is None:
        return None
    start = "from the first steps" if parting.early else f"after batch {parting.first_batch:,}"
    pairs = f", in all {parting.pairs} pairs" if parting.pairs > 1 else ""
    losses = f"{parting.ours:#.3g} against {parting.theirs:#.3g} by batch {parting.last_batch:,}"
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
