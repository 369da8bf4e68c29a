"""Tables and verdicts in the terminal."""

import shutil
import textwrap
from collections.abc import Sequence

from harness.report.render.tables import Table, table_of, text_table
from harness.report.results import Study
from harness.report.stats.findings import groups_of
from harness.report.stats.verdict import NO_SPEED, Verdict, judge


def print_studies(studies: Sequence[Study]) -> None:
    """A column for each precision, so that the table fits a terminal."""
    untimed = False
    for group in (group for study in studies for group in groups_of(study)):
        table, verdict = table_of(group), judge(group)
        headers, *rows = zip(table.headers, *table.rows, strict=True)
        print(f"\n{group.title}\n\n{text_table(['', *headers[1:]], rows)}")
        untimed |= verdict.headline == NO_SPEED
        if verdict.headline != NO_SPEED:
            print(f"\n{verdict.headline}")
        saved = {each["about"]: each["headline"] for each in group.study.get("verdicts", ())}
        if saved.get(group.title, verdict.headline) != verdict.headline:
            print(f"  - As saved, the verdict read: {saved[group.title]}")
        for line in (*verdict.reasons, *table.notes):
            print_wrapped(line, "  - ")
    if untimed:
        print(f"\n{NO_SPEED}")


def print_table(table: Table, most: int | None = None) -> None:
    print(f"\n{text_table(table.headers, table.rows[:most], table.last_is_text)}" + "\n" * bool(table.notes))
    for note in table.notes:
        print_wrapped(note, "  - ")


def print_verdict(verdict: Verdict) -> None:
    print()
    print_wrapped(verdict.headline)
    for reason in verdict.reasons:
        print_wrapped(reason, "  - ")


def print_wrapped(text: str, prefix: str = "") -> None:
    width = max(60, shutil.get_terminal_size((120, 0)).columns - 1)
    indent = " " * len(prefix)
    print(
        textwrap.fill(
            text, width, initial_indent=prefix, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
    )
