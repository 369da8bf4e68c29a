"""What the intervals show about each row, in figures and words, and where more runs could change the choice."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from harness.report.stats.intervals import Interval, Method
from harness.report.stats.rows import Group, Row, worst_and_best

# Without a margin, no number of repeats would settle two equal speeds.
_NEGLIGIBLE_SPEEDUP = 1.02
FAILURES = {
    "diverged": "diverged",
    "out_of_memory": "ran out of memory",
    "unsupported": "is unsupported",
    "crashed": "crashed",
}


@dataclass(frozen=True)
class Finding:
    """Each claim is True, False, or None where the interval cannot tell.

    Attributes:
        safe: The metric is within the tolerance.
        better: The metric gains more than the tolerance. Only settings can win by that, not precisions.
    """

    row: Row
    safe: bool | None
    faster: bool | None
    better: bool | None

    @property
    def wins(self) -> bool:
        return bool(self.better or (self.safe and self.faster))

    @property
    def could_win(self) -> bool:
        return not self.wins and self.safe is not False and (self.faster is not False or self.better is None)

    @property
    def needs_runs(self) -> bool:
        """No number of runs times an emulated precision."""
        return self.could_win and (self.safe is None or self.better is None or self.row.speedup is not None)


def findings_of(group: Group) -> list[Finding]:
    """A row with a failed run has none, and nor has any row if the baseline failed.

    To match a baseline that has learnt nothing shows nothing. A setting can still beat it.
    """
    baseline, *others = group.rows
    found = [] if baseline.failures else [_examine(group, row) for row in others if not row.failures]
    if baseline.is_constant:
        return [replace(each, faster=False) for each in found if not each.row.is_constant and each.better is not False]
    return found


def _examine(group: Group, row: Row) -> Finding:
    worst, best = worst_and_best(group, row.difference)
    tolerance, speedup = group.tolerance, row.speedup
    safe = True if worst >= -tolerance else False if best < -tolerance else None
    low, high = (speedup.low, speedup.high) if speedup and speedup.low and speedup.high else (0, math.inf)
    if group.of_precisions:
        return Finding(row, safe, True if low > 1 else False if high <= _NEGLIGIBLE_SPEEDUP else None, False)
    # Most settings do not touch the speed, so it counts only once it shows.
    better = True if worst > 0 and _gain(group, row) > tolerance else False if best <= tolerance else None
    return Finding(row, safe, low > _NEGLIGIBLE_SPEEDUP, better)


def _gain(group: Group, row: Row) -> float:
    return group.sign * row.difference.mean if row.difference else 0.0


def _merit(group: Group, finding: Finding) -> tuple[float, float]:
    gain = _gain(group, finding.row) if finding.better is not False else 0.0
    return gain if gain > group.tolerance else 0.0, finding.row.speedup.mean if finding.row.speedup else 0.0


def winner_of(group: Group, findings: list[Finding]) -> Finding | None:
    return max((each for each in findings if each.wins), key=lambda each: _merit(group, each), default=None)


def undecided(group: Group, findings: list[Finding]) -> list[Finding]:
    """Those that more runs could make the recommendation, or on a CPU show to be safe."""
    winner = winner_of(group, findings)
    open_ = [finding for finding in findings if finding.needs_runs]
    return [finding for finding in open_ if not winner or _merit(group, finding) > _merit(group, winner)]


def repeats_needed(group: Group, finding: Finding) -> int | None:
    """About how many in all would decide, if the means and deviations stay as they are."""
    row, edge = finding.row, group.sign * group.tolerance
    needs = []
    if finding.better is None:
        limit = 0 if _gain(group, row) > group.tolerance else edge
        needs.append(row.method.repeats_to_clear(row.changes, limit))
    elif finding.safe is None:
        needs.append(row.method.repeats_to_clear(row.changes, -edge))
    if finding.faster is None and row.speedup:
        timing = Method(row.method.sequential_rate)
        needs.append(timing.repeats_to_clear(row.log_speedups, 0, math.log(_NEGLIGIBLE_SPEEDUP)))
    # To rule a row out, either of its claims is enough; to recommend it takes both.
    losing = _gain(group, row) < -group.tolerance or (finding.faster is None and row.speedup and row.speedup.mean < 1)
    return (min if losing else max)(filter(None, needs), default=None)


def listed(names: Iterable[str]) -> str:
    *others, final = names
    comma, conjunction = ("; ", "; and ") if "," in final else (", ", " and ")
    return comma.join(others) + conjunction + final if others else final


def failure_text(row: Row) -> str:
    counts = " and ".join(f"{FAILURES[status]} in {count}" for status, count in row.failures.items())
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
    change = row.difference.mean if row.difference else 0.0
    size = f"{100 * abs(change):.2f} points" if group.is_accuracy else f"{abs(change):.3g}"
    return f"{group.metric} is {size} {'higher' if change > 0 else 'lower'}"


def tolerance_text(group: Group) -> str:
    if group.is_accuracy:
        return f"the {100 * group.tolerance:.3g}-point tolerance"
    return f"the tolerance of {group.tolerance:.3g}"
