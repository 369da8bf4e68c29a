"""From a study's cells to groups of rows, with what the intervals show about each row against its baseline."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from harness.report.results import Study
from harness.report.stats.intervals import ERROR_RATE, FIRST_LOOK, Interval, Method
from harness.report.stats.rows import Group, Row, varied_text

# Without a margin, no number of repeats would settle two equal speeds.
_NEGLIGIBLE_SPEEDUP = 1.02


def groups_of(study: Study) -> list[Group]:
    gathered: dict[tuple, dict[tuple[str, str], list]] = defaultdict(lambda: defaultdict(list))
    for result in study["cells"]:
        cell = result["cell"]
        subject = cell["model"], cell["batch_size"], cell["kind"]
        gathered[subject][varied_text(cell.get("varied", {})), cell["label"]].append(result)
    groups = []
    for (model, batch_size, kind), results in gathered.items():
        for rows, of_precisions, held in _arrange(study, results):
            used = next((each["batch_size"] for row in rows for each in row.results if "batch_size" in each), None)
            groups.append(Group(study, model, batch_size or used, kind, rows, of_precisions, held))
            _compare(groups[-1])
    return groups


def _arrange(study: Study, results: dict[tuple[str, str], list[Any]]) -> Iterator[tuple[list[Row], bool, str]]:
    """The varied options in the first precision, then the precisions under each choice of those options."""
    found = dict.fromkeys(variant for variant, _ in results)
    variants = [each for each in dict.fromkeys([*map(varied_text, study.get("variants", ())), *found]) if each in found]
    labels = [label for label in study["precisions"] if any((each, label) in results for each in variants)]
    if len(variants) > 1:
        rows = [Row(each, results[each, labels[0]]) for each in variants if (each, labels[0]) in results]
        yield rows, False, f"precision {labels[0]}"
    for variant in variants if len(labels) > 1 or len(variants) == 1 else ():
        rows = [Row(label, results[variant, label]) for label in labels if (variant, label) in results]
        yield rows, True, "" if variants == [varied_text({})] else variant


def _compare(group: Group) -> None:
    """A row with a failed run is not judged, and nor is any row if the baseline failed."""
    baseline, *others = group.rows
    time = "train_s" if group.study["command"] == "compare" else "step_ms"
    for row in others:
        row.changes = [ours - theirs for ours, theirs in _pairs(row, baseline, "metric")]
        if not row.emulated and not baseline.emulated:
            pairs = _pairs(row, baseline, time)
            row.log_speedups = [math.log(theirs / ours) for ours, theirs in pairs if min(ours, theirs) > 0]
    if group.study["judging"].get("sequential"):
        _share_error_rate(group)
    for row in others:
        row.difference = row.method.interval(row.changes)
        if logarithm := Method(row.method.sequential_rate).interval(row.log_speedups):
            mean, *ends = logarithm
            row.speedup = Interval(_ratio(mean), *(None if end is None else _ratio(end) for end in ends))
        _make_claims(group, row)
    group.judged = [row for row in others if not (row.failures or baseline.failures)]
    if baseline.is_constant:  # to match one that has learnt nothing shows nothing, but a setting can still beat it
        group.judged = [row for row in group.judged if not row.is_constant and row.better is not False]
        for row in group.judged:
            row.faster = False


def _pairs(row: Row, baseline: Row, figure: str) -> list[tuple[float, float]]:
    ours, theirs = row.values(figure), baseline.values(figure)
    return [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]


def _ratio(logarithm: float) -> float:
    return math.exp(min(logarithm, 50))


def _make_claims(group: Group, row: Row) -> None:
    worst, best = _worst_and_best(group, row.difference)
    tolerance, speedup = group.tolerance, row.speedup
    row.gain = group.sign * row.difference.mean if row.difference else 0.0
    row.safe = True if worst >= -tolerance else False if best < -tolerance else None
    low, high = (speedup.low, speedup.high) if speedup and speedup.low and speedup.high else (0, math.inf)
    if group.of_precisions:
        row.better, row.faster = False, True if low > 1 else False if high <= _NEGLIGIBLE_SPEEDUP else None
    else:
        row.better = True if worst > 0 and row.gain > tolerance else False if best <= tolerance else None
        row.faster = low > _NEGLIGIBLE_SPEEDUP  # most settings do not touch the speed, so it counts only once it shows


def _share_error_rate(group: Group) -> None:
    """Holm's method: the rows share one error rate, and a precision that is shown to be safe passes its share on."""
    others = group.rows[1:]
    sharing = sum(len(row.changes) >= FIRST_LOOK or not row.failures for row in others)
    least = _metric_step(group) / 2
    unproven = others
    while unproven:
        method = Method(ERROR_RATE / max(1, sharing), least)
        for row in unproven:
            row.method = method
        left = [row for row in unproven if _worst_and_best(group, method.interval(row.changes))[0] < -group.tolerance]
        if len(left) == len(unproven) or not group.of_precisions:
            return
        unproven, sharing = left, sharing - (len(unproven) - len(left))


def _worst_and_best(group: Group, difference: Interval | None) -> tuple[float, float]:
    """The ends of a difference's interval, as gains."""
    if difference is None or difference.low is None or difference.high is None:
        return -math.inf, math.inf
    worst, best = sorted((group.sign * difference.low, group.sign * difference.high))
    return worst, best


def _metric_step(group: Group) -> float:
    """What one sample is worth, if the metric is a count of samples."""
    samples = group.evaluated_samples
    if not samples or not group.is_accuracy:
        return 0.0
    counts = [samples * value for row in group.rows for value in row.values("metric").values()]
    return 1 / samples if all(abs(count - round(count)) < 0.01 for count in counts) else 0.0


def repeats_needed(group: Group, row: Row) -> int | None:
    """About how many in all would decide, if the means and deviations stay as they are."""
    edge, needs = group.sign * group.tolerance, []
    if row.better is None:
        needs.append(row.method.repeats_to_clear(row.changes, 0 if row.gain > group.tolerance else edge))
    elif row.safe is None:
        needs.append(row.method.repeats_to_clear(row.changes, -edge))
    if row.faster is None and row.speedup:
        timing = Method(row.method.sequential_rate)
        needs.append(timing.repeats_to_clear(row.log_speedups, 0, math.log(_NEGLIGIBLE_SPEEDUP)))
    # To rule a row out, either of its claims is enough; to recommend it takes both.
    losing = row.gain < -group.tolerance or (row.faster is None and row.speedup and row.speedup.mean < 1)
    return (min if losing else max)(filter(None, needs), default=None)
