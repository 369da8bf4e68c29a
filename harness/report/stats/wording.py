"""Intervals and failures as text."""

from collections.abc import Iterable

from harness.report.stats.intervals import Interval
from harness.report.stats.rows import Group, Row

FAILURES = {
    "diverged": "diverged",
    "out_of_memory": "ran out of memory",
    "unsupported": "is unsupported",
    "crashed": "crashed",
}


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
