"""A group's figures as text, for the terminal and the page, and as rows for a spreadsheet."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from harness.report.results import Study
from harness.report.stats.rows import Group, Row
from harness.report.stats.verdict import difference_text, speedup_text

BURN_IN_POINTS = 4


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    last_is_text: bool = False

    @classmethod
    def of(cls, records: Sequence[dict[str, str]], notes: list[str]) -> "Table":
        """A line for each record. A column in which none has any text is left out."""
        headers = [header for header in records[0] if any(record[header] for record in records)]
        return cls(headers, [[record[header] for header in headers] for record in records], notes)


def text_table(headers: Sequence[str], rows: Sequence[Sequence[str]], last_is_text: bool = False) -> str:
    """Figures are never cut to fit: a table wider than the terminal runs on."""
    lines = [headers, *([*row, *[""] * (len(headers) - len(row))] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = ["<", *">" * (len(widths) - 2), "<" if last_is_text else ">"]
    texts = ["  ".join(map("{:{}{}}".format, line, sides, widths)).rstrip() for line in lines]
    return "\n".join([texts[0], "─" * (sum(widths) + 2 * len(widths) - 2), *texts[1:]])


def table_of(group: Group) -> Table:
    failed, uneven = any(row.failures for row in group.rows), len({len(row.results) for row in group.rows}) > 1
    records = [
        {group.noun.capitalize(): row.title, "Outcome": _outcome(row) * failed, "Runs": str(len(row.results)) * uneven}
        | (_compare_columns(group, row) if group.study["command"] == "compare" else _bench_columns(row))
        for row in group.rows
    ]
    return Table.of(records, _notes(group))


def _bench_columns(row: Row) -> dict[str, str]:
    mean = partial(_figure, row, with_spread=False)
    return {
        "Median ms": _figure(row, "step_ms"),
        "p95 ms": mean("step_p95_ms"),
        "IQR ms": mean("step_iqr_ms"),
        "Wait ms": mean("data_wait_ms"),
        "Loop ms": mean("loop_ms"),
        "Samples/s": mean("samples_per_s"),
        "Speed-up": speedup_text(row.speedup),
        "Allocated MiB": mean("allocated_mib"),
        "Reserved MiB": mean("reserved_mib"),
        "Host MiB": mean("host_rss_mib"),
        "TFLOP/s": mean("tflops"),
        "Ceiling TFLOP/s": mean("ceiling_tflops"),
        "J/1000 samples": mean("joules_per_1000"),
        "Warm-up s": mean("warmup_s"),
    }


def _compare_columns(group: Group, row: Row) -> dict[str, str]:
    level = "anytime" if group.study["judging"].get("sequential") else "95%"
    return {
        group.metric + " %" * group.is_accuracy: _figure(row, "metric", 100 if group.is_accuracy else 1),
        f"Difference ({level})": difference_text(group, row.difference),
        "Train s": _figure(row, "train_s"),
        f"Speed-up ({level})": speedup_text(row.speedup),
        "GPU MiB": _figure(row, "allocated_mib"),
        "Host MiB": _figure(row, "host_rss_mib"),
        "Train loss": _figure(row, "train_loss"),
        "Test s": _figure(row, "test_s"),
        "Test loss": _figure(row, "test_loss"),
        "test/acc %": _figure(row, "test_acc", 100),
        "Skipped steps": _figure(row, "skipped_steps"),
    }


def _outcome(row: Row) -> str:
    return ", ".join(f"{status.replace('_', ' ')} ×{count}" for status, count in row.failures.items()) or "finished"


def _figure(row: Row, figure: str, factor: float = 1, with_spread: bool = True) -> str:
    mean, deviation = row.mean(figure), row.deviation(figure) if with_spread else None
    if mean is None:
        return ""
    for_three_digits = min(4, max(0, 2 - math.floor(math.log10(abs(factor * mean))))) if mean else 0
    decimals = (1 if deviation else 0) if figure == "skipped_steps" else for_three_digits
    spread = "" if deviation is None else f" ± {factor * deviation:,.{decimals}f}"
    return f"{factor * mean:,.{decimals}f}{spread}"


def _notes(group: Group) -> list[str]:
    about: dict[str, list[str]] = {}
    for row in group.rows:
        texts = [text for result in row.results for text in (result.get("bottleneck"), *result.get("notices", ()))]
        # Repeats say the same with other figures.
        texts = list({re.sub(r"[\d,]+", "", text): text for text in texts if text}.values())
        texts += [burn_in_text(result) for result in row.finished]
        overflowed = (row.mean("skipped_steps") or 0) > 0.05 * (row.mean("timed_steps") or 0) + 10
        if overflowed and group.study["command"] == "bench":
            texts.append("Many steps overflowed and skipped their update, which makes them look faster.")
        for text in dict.fromkeys(filter(None, texts)):
            about.setdefault(text, []).append(row.label)
    return [f"{', '.join(labels)}: {text}" for text, labels in about.items()]


def burn_in_text(result: dict[str, Any]) -> str | None:
    points = result.get("timeline", [])
    if len(points) < BURN_IN_POINTS:
        return None
    quarter = len(points) // 4
    early, late = (
        statistics.fmean(point["step_ms"] for point in part) for part in (points[:quarter], points[-quarter:])
    )
    drift = late / early - 1 if early else 0
    text = f"Over {points[-1]['seconds']:,.0f} s, step time drifted {drift:+.1%} from first quarter to last."
    if temperatures := [point["temperature_c"] for point in points if point["temperature_c"] is not None]:
        text += f" Temperature went from {temperatures[0]} °C to a peak of {max(temperatures)} °C."
    if readings := [point["throttling"] for point in points if point["throttling"] is not None]:
        reasons = ", ".join(sorted(set().union(*readings)))
        share = sum(map(bool, readings)) / len(readings)
        text += f" Throttled in {share:.0%} of readings ({reasons})." if reasons else " No throttling was seen."
    return text


def cell_records(studies: list[Study]) -> Iterator[dict[str, Any]]:
    """One for each run, for the spreadsheet."""
    for study in studies:
        for result in study["cells"]:
            environment, cell = result.get("environment", {}), result["cell"]
            yield (
                {"command": study["command"], "device": study["machine"]["device"]}
                | {"model": cell["model"], "batch_size": result.get("batch_size", cell["batch_size"])}
                | {"kind": cell["kind"], "precision": cell["label"], **cell.get("varied", {}), "seed": cell["seed"]}
                | {"status": result["status"], "message": result["message"], "metric_name": result.get("metric")}
                | {key: environment.get(key) for key in ("emulated", "cuda_graph", "compile")}
                | result.get("figures", {})
            )
