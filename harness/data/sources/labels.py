"""A table's labels: a class, several labels, or numbers."""

import re
from unicodedata import normalize

import numpy as np

from harness.data.samples import UNLABELLED, Task
from harness.data.sources.sheet import Sheet, is_empty, key
from harness.errors import require

_YES, _NO = ("1", "true", "yes", "y", "t", "x"), ("0", "false", "no", "n", "f")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def plain(cell: str) -> str:
    """pandas writes 1.0 for a column's 1 once any cell is empty, and Excel writes TRUE for True."""
    if cell.lower() in ("true", "false"):
        return cell.capitalize()
    return re.sub(r"\A([+-]?\d+)[.,]0+\Z", r"\1", " ".join(cell.split()))


def truth(cell: str) -> bool | None:
    word = plain(cell).lower()
    return word in _YES if word in (*_YES, *_NO) else None


def find_task(sheet: Sheet, columns: list[str]) -> Task:
    """Only where the cells leave no doubt."""
    cells = {plain(cell) for column in columns for cell in set(sheet.columns[column]) if not is_empty(cell)}
    which, marks = f"{', '.join(columns)} of {sheet.path}", all(truth(cell) is not None for cell in cells)
    if len(columns) > 1:
        require(marks, f"The columns {which} hold more than 0 and 1. For numbers, pass --data.task regression.")
        return "multi_label"
    numbers = sum(bool(_NUMBER.fullmatch(cell.replace(",", "."))) for cell in cells)
    require(
        marks or 2 * numbers <= len(cells),
        f"The column {which} holds numbers. Pass --data.task single_label if they are classes, or regression.",
    )
    lists = [cell for cell, parts in _listed(cells).items() if len(parts) > 1 and (set(parts) <= cells or "[" in cell)]
    require(
        not lists,
        f"The column {which} may list several labels, as in '{min(lists, default='')}'. Pass --data.task multi_label "
        "if it does, or single_label.",
    )
    return "single_label"


def read_labels(
    sheet: Sheet, columns: list[str], task: Task, classes: list[str] | None, optional: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """The names, and the labels as `Split.labels`.

    Args:
        classes: A trained model's. By default the cells make them.
        optional: Marks the rows that may lack a label, or have one that the model does not know.
    """
    if task == "single_label":
        require(len(columns) == 1, "single_label takes one label column. For several, pass --data.task multi_label.")
        return _one_class(sheet, columns[0], classes, optional)
    if task == "multi_label" and len(columns) == 1 and classes != columns:
        cells = set(sheet.columns[columns[0]])
        if classes or not all(truth(cell) is not None or is_empty(cell) for cell in cells):
            return _listed_labels(sheet, columns[0], classes, optional)
    require(
        classes is None or len(classes) == len(columns),
        f"The model predicts {', '.join(classes or [])}, not {', '.join(columns)}. Set --data.label_column.",
    )
    if classes and sorted(map(str, map(sheet.find, classes))) == sorted(columns):
        columns = [sheet.named(name) for name in classes]
    read = _numbers if task == "regression" else _marks
    labels = np.column_stack([read(sheet, column) for column in columns]).astype(np.float32)
    for index, at in np.argwhere(np.isnan(labels) & ~optional[:, None])[:1]:
        raise sheet.fault(index, f"has no value under {columns[at]}. Fill it in, or remove the row.")
    return classes or columns, labels


def _one_class(
    sheet: Sheet, column: str, classes: list[str] | None, optional: np.ndarray
) -> tuple[list[str], np.ndarray]:
    cells = sheet.columns[column]
    names = {cell: plain(cell) for cell in set(cells) if not is_empty(cell) or cell in (classes or ())}
    if classes is None:
        classes = _in_order(sheet, column, set(names.values()))
        require(len(classes) > 1, f"The column {column} of {sheet.path} needs at least two classes.")
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers.get(names.get(cell, ""), UNLABELLED) for cell in cells], np.int64)
    for index in np.flatnonzero((labels == UNLABELLED) & ~optional)[:1]:
        if cells[index] in names:
            raise sheet.fault(
                index, f"has the class '{cells[index]}', which the training set lacks. Mend or remove it."
            )
        raise sheet.fault(index, f"has no label under {column} ('{cells[index]}'). Fill it in, or remove the row.")
    return classes, labels


def _listed_labels(
    sheet: Sheet, column: str, classes: list[str] | None, optional: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """An empty cell is an image with none of the labels."""
    cells = sheet.columns[column]
    lists = _listed(set(cells), spaces=not any(" " in name for name in classes or ()))
    classes = classes or _in_order(sheet, column, {name for names in lists.values() for name in names})
    require(classes, f"The column {column} of {sheet.path} lists no labels.")
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.zeros((len(cells), len(classes)), np.float32)
    for index, cell in enumerate(cells):
        strange = [name for name in lists[cell] if name not in numbers]
        if strange and not optional[index]:
            raise sheet.fault(index, f"has the label '{strange[0]}', which the training set lacks. Mend or remove it.")
        labels[index, [numbers[name] for name in lists[cell] if name in numbers]] = 1
    if not labels[optional].any():
        labels[optional] = np.nan
    return classes, labels


def _listed(cells: set[str], spaces: bool = True) -> dict[str, list[str]]:
    """Spaces part the labels only where nothing else does. Python's lists, as pandas saves them, are read too."""
    between = r"[;|,]" if not spaces or any(re.search(r"[;|,\[]", cell) for cell in cells) else r"\s"
    parts = {cell: re.split(between + r"|' '", cell.strip("[]{}")) for cell in cells}
    stripped = {cell: [part.strip(" '\"") for part in each] for cell, each in parts.items()}
    return {cell: [plain(part) for part in each if not is_empty(part)] for cell, each in stripped.items()}


def _in_order(sheet: Sheet, column: str, names: set[str]) -> list[str]:
    spellings: dict[str, str] = {}
    for name in sorted(names):
        if (first := spellings.setdefault(_spelling(name), name)) != name and len(name) > 2:  # a and A may be letters
            rarer = min((first, name), key=lambda each: sum(each in cell for cell in sheet.columns[column]))
            index = next((at for at, cell in enumerate(sheet.columns[column]) if rarer in cell), 0)
            raise sheet.fault(
                index, f"has '{rarer}', but {column} holds both '{first}' and '{name}'. Spell them alike."
            )
    return sorted(sorted(names), key=float) if all(map(_NUMBER.fullmatch, names)) else sorted(names)


def _spelling(name: str) -> str:
    """What is left of a name, however it was typed."""
    return key("".join(letter for letter in normalize("NFKC", name) if letter.isprintable())).rstrip(".")


def _marks(sheet: Sheet, column: str) -> list[float]:
    cells = sheet.columns[column]
    values = {cell: np.nan if is_empty(cell) else truth(cell) for cell in dict.fromkeys(cells)}
    for cell in (cell for cell, value in values.items() if value is None):
        raise sheet.fault(cells.index(cell), f"has '{cell}' under {column}, where 0 or 1 belongs.")
    return [float(values[cell] or 0) for cell in cells]


def _numbers(sheet: Sheet, column: str) -> list[float]:
    cells = sheet.columns[column]
    commas = [index for index, cell in enumerate(cells) if "," in cell]
    if commas and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cells[index]) for index in commas):
        advice = "whose comma may part thousands or decimals. Save the numbers with points, and without separators."
        raise sheet.fault(commas[0], f"has '{cells[commas[0]]}' under {column}, {advice}")
    numbers = []
    for index, cell in enumerate(cells):
        text = cell.replace("\N{MINUS SIGN}", "-")
        text = text.replace(",", ".") if not commas or "." not in text else ""  # 1.234 beside 5,6 is in doubt
        if not is_empty(cell) and not (_NUMBER.fullmatch(text) and abs(float(text)) < 1e18):
            raise sheet.fault(index, f"has '{cell}' under {column}. Write a plain number there, as in the other rows.")
        numbers.append(np.nan if is_empty(cell) else float(text))
    return numbers
