"""Which precision to use, in plain words."""

from dataclasses import dataclass, replace

from harness.report.analysis import Group, Interval, Row

ACCURACY_TOLERANCE = 0.01
RELATIVE_TOLERANCE = 0.01
# From fp16 to fp64, memory grows at most fourfold.
_MEMORY_RATIO = 5
FAILURES = {
    "diverged": "diverged",
    "out_of_memory": "ran out of memory",
    "unsupported": "is unsupported",
    "crashed": "crashed",
}


@dataclass(frozen=True)
class Verdict:
    headline: str
    reasons: list[str]
    use: str | None = None


@dataclass(frozen=True)
class _Finding:
    """True, False, or None where the interval cannot tell."""

    row: Row
    accurate: bool | None
    faster: bool | None


def judge(group: Group) -> Verdict:
    verdict = _judge_comparison(group) if group.study["command"] == "compare" else _judge_speed(group)
    return replace(verdict, reasons=[*verdict.reasons, *_untuned_outliers(group)])


def _untuned_outliers(group: Group) -> list[str]:
    peaks = [(row, peak) for row in group.rows if (peak := row.mean("allocated_mib"))]
    return [
        f"{row.label} took more memory than its precision explains. With autotuning off, cuDNN may have chosen a slow "
        "algorithm, which would distort the speed-ups. Try --trainer.benchmark true."
        for row, peak in peaks
        if peak > _MEMORY_RATIO * min(other for _, other in peaks)
        and not row.finished[0]["environment"]["cudnn_benchmark"]
    ]


def _judge_speed(group: Group) -> Verdict:
    failed = [_failure(row) for row in group.rows if row.failures]
    sound = [row for row in group.rows if not row.failures]
    if not sound:
        return Verdict("No precision ran.", failed)
    if any(row.emulated for row in group.rows):
        return Verdict("No speed conclusion: a CPU emulates half precision. Run this on a GPU.", failed)
    best = min(sound, key=lambda row: row.mean("step_ms") or 0)
    gain = f", {best.speedup.mean:.2f}× the speed of {group.rows[0].label}" if best.speedup else ""
    outcome = "was fastest:" if len(sound) > 1 else "took"
    return Verdict(f"{best.label} {outcome} {best.mean('step_ms'):.3g} ms a step{gain}.", failed)


def _judge_comparison(group: Group) -> Verdict:
    baseline, *others = group.rows
    failed = [_failure(row) for row in group.rows if row.failures]
    if baseline.failures:
        return Verdict(f"Inconclusive: the baseline, {baseline.label}, did not finish every run.", failed)
    if not others:
        return Verdict(f"Inconclusive: there is nothing to compare {baseline.label} with.", [])
    findings = [_examine(group, row) for row in others if not row.failures]
    reasons = [*(_describe(group, finding) for finding in findings), *failed]
    if winners := [finding.row for finding in findings if finding.accurate and finding.faster]:
        best = max(winners, key=lambda row: row.speedup.mean if row.speedup else 0)
        assert best.speedup is not None
        gain = f"it trains {best.speedup.mean:.2f}× as fast as {baseline.label}"
        return Verdict(f"Use {best.label}: {gain}, with {group.metric} within the tolerance.", reasons, best.label)
    undecided = [finding for finding in findings if finding.accurate is not False and finding.faster is not False]
    if not undecided:
        cause = "no other precision finished, was faster and kept" if findings else "no other precision finished with"
        headline = f"Use {baseline.label}: {cause} {group.metric} within the tolerance."
        return Verdict(headline, reasons, baseline.label)
    if baseline.emulated or all(finding.row.emulated for finding in undecided):
        return Verdict("Inconclusive: a CPU emulates half precision, so speed must be measured on a GPU.", reasons)
    return Verdict("Inconclusive: the intervals are too wide to tell. Pass more --repeats.", reasons)


def tolerance(group: Group) -> float:
    given = group.study["judging"]["tolerance"]
    if given is not None:
        return given
    return ACCURACY_TOLERANCE if group.is_accuracy else RELATIVE_TOLERANCE * abs(group.rows[0].mean("metric") or 0)


def _examine(group: Group, row: Row) -> _Finding:
    accurate = faster = None
    if row.difference and row.difference.low is not None and row.difference.high is not None:
        sign = 1 if group.study["judging"]["goal"] == "max" else -1
        worst, best = sorted((sign * row.difference.low, sign * row.difference.high))
        accurate = True if worst >= -tolerance(group) else False if best < -tolerance(group) else None
    if row.speedup and row.speedup.low is not None and row.speedup.high is not None:
        faster = True if row.speedup.low > 1 else False if row.speedup.high <= 1 else None
    return _Finding(row, accurate, faster)


def _describe(group: Group, finding: _Finding) -> str:
    row, unit = finding.row, " points" if group.is_accuracy else ""
    allowed = f"{100 * tolerance(group):.3g}-point" if group.is_accuracy else f"{tolerance(group):.3g}"
    relation = {True: "within", False: "worse than", None: "which may or may not be within"}[finding.accurate]
    if row.speedup:
        speed = f"Speed-up {speedup_text(row.speedup)}."
    else:
        speed = "Timings are emulated." if row.emulated or group.rows[0].emulated else "It ran too few steps to time."
    change = difference_text(group, row.difference, unit)
    return f"{row.label}: {group.metric} changes by {change}, {relation} the {allowed} tolerance. {speed}"


def _failure(row: Row) -> str:
    message = next(result["message"] for result in row.results if result["status"] != "finished")
    counts = " and ".join(f"{FAILURES[status]} in {count}" for status, count in row.failures.items())
    return f"{row.label} {counts} of {len(row.results)} run(s). {message}"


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
