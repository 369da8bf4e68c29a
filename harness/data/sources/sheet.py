"""The cells of a .csv or .tsv file, as spreadsheets and pandas save them."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from harness.errors import InputError, require, unknown

SUFFIXES = (".csv", ".tsv")
MAX_BYTES = 2**30
_NOTHING = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "-", "?")


@dataclass(frozen=True)
class Sheet:
    """
    Attributes:
        columns: Each named column's cells, without the spaces around them.
        rows: Each line's number, as a spreadsheet shows it.
    """

    path: Path
    columns: dict[str, list[str]]
    rows: list[int]

    def find(self, name: str) -> str | None:
        """The column that a name means, in any letter case."""
        return name if name in self.columns else next((own for own in self.columns if key(own) == key(name)), None)

    def named(self, name: str) -> str:
        if found := self.find(name):
            return found
        raise unknown(f"column of {self.path.name}:", name, self.columns)

    def fault(self, index: int, problem: str) -> InputError:
        return InputError(f"Row {self.rows[index]} of {self.path} {problem}")


def key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", normalize("NFC", name).strip().casefold())


def is_empty(cell: str) -> bool:
    return cell.lower() in _NOTHING


def read_sheet(path: Path) -> Sheet:
    from bs4 import UnicodeDammit  # most runs have no table

    try:
        require(path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of 1 GiB for a table.")
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"])  # or as a byte-order mark says
        require(not text.contains_replacement_characters, f"{path} is not text. Save it as CSV in UTF-8.")
        lines = _lines(re.sub(r"\Asep=.(?=[\r\n])", "", normalize("NFC", text.unicode_markup or "")))
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    require(len(lines) > 1, f"{path} needs a row of column names, and a row for each image.")
    # A title above the header fills fewer cells than the rows do. pandas leaves its index unnamed.
    usual = Counter(sum(map(bool, cells)) for _, cells in lines[:200]).most_common(1)[0][0]
    widest = max(sum(map(bool, cells)) for _, cells in lines[:200])
    start = next(at for at, (_, cells) in enumerate(lines) if _span(cells) >= max(usual, min(2, widest)))
    (_, header), body = lines[start], lines[start + 1 :]
    require(body, f"{path} needs a row of column names, and a row for each image.")
    width = _span(header)
    for number, cells in body:
        if any(cells[width:]):
            raise InputError(
                f"Row {number} of {path} has more cells than there are column names. Quote or remove some."
            )
    names = {at: name for at, name in enumerate(header) if name and not re.fullmatch(r"Unnamed: \d+", name)}
    for name, times in Counter(names.values()).items():
        require(times == 1, f"{path} has two columns called '{name}'. Rename one.")
    columns = {name: [cells[at] if at < len(cells) else "" for _, cells in body] for at, name in names.items()}
    return Sheet(path, columns, [number for number, _ in body])


def _span(cells: list[str]) -> int:
    """How far a line's cells reach."""
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def _lines(text: str) -> list[tuple[int, list[str]]]:
    """Those that are not empty, parted by the delimiter that gives the most of them one width."""

    def reader(delimiter: str, part: str) -> enumerate[list[str]]:
        return enumerate(csv.reader(io.StringIO(part, newline=""), delimiter=delimiter, skipinitialspace=True), 1)

    def agreement(delimiter: str) -> int:
        widths = Counter(len(cells) for _, cells in islice(reader(delimiter, text[: 2**16]), 200) if len(cells) > 1)
        return max(widths.values(), default=0)

    best = max(",\t;|", key=agreement)
    delimiter = best if agreement(best) > 1 else ","
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in reader(delimiter, text))
    return [(number, cells) for number, cells in stripped if any(cells)]
