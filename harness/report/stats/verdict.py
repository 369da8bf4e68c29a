"""Which precision or setting to use, in plain words. What is known comes first."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from harness.report.stats.findings import repeats_needed
from harness.report.stats.intervals import MOST_REPEATS, Interval
from harness.report.stats.rows import Group, Row

NO_SPEED = "No speed conclusion: a CPU emulates half precision. Run this on a GPU."
_FAILURES = {"out_of_memory": "ran out of memory", "unsupported": "is unsupported"}
_WINDOWS = 20
# Rounding alone sends paired runs apart in time, but not all in one direction, this far, for this long.
_LEAST_GAP_BY_PAIRS = {1: 0.25, 2: 0.1}
_LEAST_GAP, _LEAST_WINDOWS = 0.04, 4
# From fp16 to fp64, memory grows at most fourfold.
_MEMORY_RATIO = 5


@dataclass(frozen=True)
class Verdict:
    """`repeats_needed` is about how many in all would decide what is left open."""

    headline: str
    reasons: list[str]
    use: str | None = None
    safe: list[str] = field(default_factory=list)
    unsafe: list[str] = field(default_factory=list)
    repeats_needed: int | None = None


def judge(group: Group) -> Verdict:
    verdict = _judge_comparison(group) if group.study["command"] == "compare" else _judge_speed(group)
    failed = [_failure(row) for row in group.rows if row.failures]
    return replace(verdict, reasons=[*verdict.reasons, *failed, *small_evaluation_set(group), *untuned_outliers(group)])


def verdicts_of(groups: list[Group], title_of: Callable[[Group], str]) -> list[tuple[str, Verdict]]:
    """Each with its group's title. Those that only say that a CPU cannot tell become one."""
    judged = [(title_of(group), judge(group)) for group in groups]
    untimed = [(title, verdict) for title, verdict in judged if verdict.headline == NO_SPEED]
    reasons = [f"{title}: {reason}" for title, verdict in untimed for reason in verdict.reasons]
    return [each for each in judged if each not in untimed] + [("", Verdict(NO_SPEED, reasons))] * bool(untimed)


def _failure(row: Row) -> str:
    message = next(result["message"] for result in row.results if result["status"] != "finished")
    return f"{row.label} {failure_text(row)}. {message}"


def _judge_speed(group: Group) -> Verdict:
    sound = [row for row in group.rows if not row.failures]
    if not sound:
        return Verdict(f"No {group.noun} ran.", [])
    if any(row.emulated for row in group.rows):
        return Verdict(NO_SPEED, [])
    best = min(sound, key=lambda row: row.mean("step_ms") or 0)
    gain = f", {best.speedup.mean:.2f}× the speed of {group.rows[0].label}" if best.speedup else ""
    outcome = "was fastest:" if len(sound) > 1 else "took"
    return Verdict(f"{best.label} {outcome} {best.mean('step_ms'):.3g} ms a step{gain}.", [])


def _judge_comparison(group: Group) -> Verdict:
    baseline, *others = group.rows
    judged, winner, open_ = group.judged, group.winner, group.undecided
    bad = "unsafe" if group.of_precisions else "worse"
    unsafe = {row.label: f"it {failure_text(row)}" for row in group.rows if "diverged" in row.failures}
    unsafe |= {row.label: change_text(group, row) for row in judged if row.safe is False}
    safe = [row.label for row in judged if row.safe]
    drifts = {row.label: text for row in others if (text := drift_text(group, row))}
    use, said = None, []
    if winner:
        use, said = winner.label, [_recommendation(group, winner)]
    elif baseline.is_constant and not baseline.failures:
        said = [
            f"No verdict on {group.metric}: {baseline.label} is no better than a constant answer. Train for longer, or "
            "check the data and the learning rate.",
            *(f"{row.label} trains {_speed(group, row)}." for row in others if row.speedup and not row.failures),
        ]
    elif others and not baseline.failures and not any(row.could_win for row in judged):
        beats = "was faster and kept" if group.of_precisions else "was better, or faster with"
        cause = f"{beats} {group.metric} within the tolerance" if judged else "finished every run"
        use, said = baseline.label, [f"Use {baseline.label}: no other {group.noun} {cause}."]
    said += [f"{label} is {bad}: {cause}." for label, cause in unsafe.items() if label != baseline.label]
    if baseline.failures:
        said.append(f"The baseline, {baseline.label}, {failure_text(baseline)}, so nothing is judged against it.")
    elif not others:
        said.append(f"There is nothing to compare {baseline.label} with.")
    if safe and not use:
        verb = "are" if len(safe) > 1 else "is"
        said.append(f"{listed(safe)} {verb} safe: {group.metric} stays within {tolerance_text(group)}.")
    said += [f"{row.label} trains {_speed(group, row)}." for row in open_ if row.faster]
    said += [text for label, text in drifts.items() if label not in unsafe]
    needed = max(filter(None, (repeats_needed(group, row) for row in open_)), default=None)
    said += [_doubt(open_), _remedy(group, needed)] if open_ else []
    if not use and (untimed := [row for row in judged if row.could_win and not row.speedup]):
        emulated = baseline.emulated or any(row.emulated for row in untimed)
        said += ["Speed must be measured on a GPU."] if emulated else ["The runs are too short to time."]
    reasons = [_describe(group, row) for row in judged]
    reasons += [text for label, text in drifts.items() if label in unsafe]
    if drifts:
        reasons.append(
            f"Paired runs share their weights and batches, so {listed(drifts)} changes what training computes. "
            "`harness diagnose` shows where values overflow or underflow."
        )
    return Verdict(" ".join(said), reasons, use, safe, list(unsafe), needed)


def _speed(group: Group, row: Row) -> str:
    assert row.speedup is not None
    return f"{row.speedup.mean:.2f}× as fast as {group.rows[0].label}"


def _recommendation(group: Group, row: Row) -> str:
    if row.better:
        return f"Use {row.label}: {change_text(group, row)} than with {group.rows[0].label}."
    return f"Use {row.label}: it trains {_speed(group, row)}, with {group.metric} within the tolerance."


def _doubt(open_: list[Row]) -> str:
    claims: dict[str, list[str]] = {}
    for row in open_:
        claim = "better" if row.better is None else "safe" if row.safe is None else "faster"
        claims.setdefault(claim, []).append(row.label)
    questions = [f"{listed(labels)} {'are' if len(labels) > 1 else 'is'} {claim}" for claim, labels in claims.items()]
    has_intervals = any(row.difference and row.difference.low is not None for row in open_)
    cause = "The intervals are too wide" if has_intervals else "There are too few repeats"
    return f"{cause} to tell whether {', or whether '.join(questions)}."


def _remedy(group: Group, needed: int | None) -> str:
    if needed is None:
        return "Pass more --repeats, or --repeats auto."
    if needed > MOST_REPEATS:
        return f"More than {MOST_REPEATS:,} repeats would be needed, so train for longer or change --tolerance."
    limited = group.study["judging"].get("sequential")
    return f"About {needed} repeats would decide." + (" Raise --max_repeats." if limited else "")


def _describe(group: Group, row: Row) -> str:
    relation = {True: "within", False: "worse than", None: "which may or may not be within"}[row.safe]
    relation = "a gain beyond" if row.better else relation
    if row.speedup:
        speed = f"Speed-up {speedup_text(row.speedup)}."
    else:
        speed = "Timings are emulated." if row.emulated or group.rows[0].emulated else "It ran too few steps to time."
    change = difference_text(group, row.difference, " points" if group.is_accuracy else "")
    return f"{row.label}: {group.metric} changes by {change}, {relation} {tolerance_text(group)}. {speed}"


def listed(names: Iterable[str]) -> str:
    *others, final = names
    comma, conjunction = ("; ", "; and ") if "," in final else (", ", " and ")
    return comma.join(others) + conjunction + final if others else final


def failure_text(row: Row) -> str:
    counts = " and ".join(f"{_FAILURES.get(status, status)} in {count}" for status, count in row.failures.items())
    return f"{counts} of {len(row.results)} run{'s' * (len(row.results) > 1)}"


def speedup_text(speedup: Interval | None) -> str:
    if speedup is None:
        return ""
    return f"{speedup.mean:.2f}×" + ("" if speedup.low is None else f" ({speedup.low:.2f} to {speedup.high:.2f})")


def difference_text(group: Group, difference: Interval | None, unit: str = "") -> str:
    if difference is None:
        return ""
    texts = [
        f"{100 * value:+.2f}" if group.is_accuracy else f"{value:+.3g}" for value in difference if value is not None
    ]
    return texts[0] + unit + (f" ({texts[1]} to {texts[2]})" if len(texts) > 1 else "")


def change_text(group: Group, row: Row) -> str:
    """As in "test/acc is 2.10 points lower"."""
    change = group.sign * row.gain
    size = f"{100 * abs(change):.2f} points" if group.is_accuracy else f"{abs(change):.3g}"
    return f"{group.metric} is {size} {'higher' if change > 0 else 'lower'}"


def tolerance_text(group: Group) -> str:
    if group.is_accuracy:
        return f"the {100 * group.tolerance:.3g}-point tolerance"
    return f"the tolerance of {group.tolerance:.3g}"


def drift_text(group: Group, row: Row) -> str | None:
    """The losses that it gives are means over the pairs, where the curves were last apart."""
    baseline = group.rows[0]
    ours, theirs = (
        {each["cell"]["seed"]: dict(each.get("curve", ())) for each in side.finished} for side in (row, baseline)
    )
    pairs = [(ours[seed], theirs[seed]) for seed in ours if ours[seed] and theirs.get(seed)]
    known = [{batch for batch, loss in curve.items() if loss is not None} for pair in pairs for curve in pair]
    batches = sorted(set.intersection(*known)) if pairs else []
    if len(batches) < 2 or not group.of_precisions:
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
    start = "from the first steps" if first <= len(batches) / 5 else f"after batch {batches[first]:,}"
    start += f", in all {len(pairs)} pairs" if len(pairs) > 1 else ""
    apart = f"{our_loss:#.3g} against {their_loss:#.3g} by batch {batches[final]:,}"
    return f"The training loss of {row.label} parts from that of {baseline.label} {start}: {apart}."


def small_evaluation_set(group: Group) -> list[str]:
    """Repeats average out the seeds, but every one of them is scored on the same samples."""
    samples, accuracy = group.evaluated_samples, group.rows[0].mean("metric")
    if not (samples and group.is_accuracy and group.tolerance) or accuracy is None or not group.judged:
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
