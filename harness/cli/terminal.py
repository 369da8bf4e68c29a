"""Tables and option lists in the terminal."""

import shutil
import textwrap
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.report.render.tables import table_of
from harness.report.results import Study
from harness.report.stats.rows import groups_of
from harness.report.stats.verdict import judge


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Figures are never cut to fit: a table wider than the terminal runs on."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if index else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=10_000).print(table)


def print_studies(studies: Sequence[Study]) -> None:
    """A column for each precision, so that the table fits a terminal."""
    for group in (group for study in studies for group in groups_of(study)):
        table, verdict = table_of(group), judge(group)
        headers, *rows = zip(table.headers, *table.rows, strict=True)
        print(f"\n{group.title}\n")
        print_table(["", *headers[1:]], rows)
        print(f"\n{verdict.headline}")
        saved = {each["about"]: each["headline"] for each in group.study.get("verdicts", ())}
        if saved.get(group.title, verdict.headline) != verdict.headline:
            print(f"  - As saved, the verdict read: {saved[group.title]}")
        for line in (*verdict.reasons, *table.notes):
            print_wrapped(line, "  - ")


def print_wrapped(text: str, prefix: str = "") -> None:
    width = max(60, shutil.get_terminal_size((120, 0)).columns - 1)
    indent = " " * len(prefix)
    print(
        textwrap.fill(
            text, width, initial_indent=prefix, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
    )


def print_help(usage: str, options: Mapping[str, str], closing: str) -> None:
    print(f"usage: harness {usage}\n")
    for name, description in options.items():
        print_wrapped(description, f"  --{name:<12}")
    print(f"\n{closing}")
