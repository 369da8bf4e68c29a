"""Finding the files that a table's cells name."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from unicodedata import normalize

from harness.data.cache.reading import EXTENSIONS
from harness.data.sources.sheet import Sheet
from harness.data.sources.walking import Walk
from harness.errors import InputError, require

_SAMPLE = 100


class Locator:
    """Takes a path from `folder`, with or without its extension, or else with `deep` a name at any depth."""

    def __init__(self, folder: Path, deep: bool = False) -> None:
        self.folder, self.deep = folder, deep
        self._indexes: dict[str | None, dict[str, list[str]]] = {}

    def find(self, cell: str) -> list[str]:
        """More than one file if the cell is ambiguous."""
        parent, slash, name = cell.replace("\\", "/").rpartition("/")
        for place in [parent + slash, *[None] * (self.deep and not slash)]:
            index = self._index(place)
            if found := index.get(f"/{name}") or index.get(name) or index.get(_loosely(name)):
                return found
        return []

    def _index(self, place: str | None) -> dict[str, list[str]]:
        if place not in self._indexes:
            index, paths = defaultdict(list), []
            if place is None:
                paths = Walk().images(self.folder, "")
            else:
                for form in ("NFC", "NFD"):  # macOS stores accents decomposed
                    folder = os.path.normpath(self.folder / normalize(form, place))
                    with suppress(OSError, ValueError), os.scandir(folder) as found:
                        paths = sorted(entry.path for entry in found if not entry.is_dir())
            for path in paths:
                name = normalize("NFC", path.rpartition(os.sep)[2])
                stem, dot, extension = name.rpartition(".")
                index[f"/{name}"].append(path)
                if dot + extension.lower() in EXTENSIONS:
                    for alias in {stem, _loosely(stem), _loosely(name)}:
                        index[alias].append(path)
            self._indexes[place] = dict(index)
        return self._indexes[place]


def _loosely(name: str) -> str:
    """Windows ignores letter case, and spreadsheets turn 007 into 7 or 7.0."""
    digits = name.removesuffix(".0")
    return "//" + (digits.lstrip("0") if digits.isdecimal() else name.casefold())


def find_images(sheet: Sheet, columns: list[str], folder: str | None) -> tuple[str, Locator]:
    """The one of these columns, and the one folder, that give the most images."""
    home = sheet.path.parent
    if folder:
        given = next((each for each in (Path(folder).expanduser(), home / folder) if each.is_dir()), None)
        require(given, f"There is no folder {folder}. Check --data.image_folder.")
        locators = [Locator(Path(given or "").resolve(), deep=True)]
    else:
        beside = sorted(each for each in home.iterdir() if not each.name.startswith(".") and os.path.isdir(each))  # noqa: PTH112
        locators = [Locator(each) for each in (home, *beside)]
    step = max(1, len(sheet.rows) // _SAMPLE)
    scores: dict[tuple[str, frozenset[str]], tuple[tuple[int, ...], Locator]] = {}
    for column in columns:
        cells = set(sheet.columns[column][::step])
        for locator in locators:
            hits = {cell: paths[0] for cell in cells if (paths := locator.find(cell))}
            # A whole name counts for more than a row's number or a label that happens to be a file's.
            rank = (len(hits), sum(path.endswith(cell[-4:]) for cell, path in hits.items()))
            own = locator.folder == home or locator.folder.name.lower() == sheet.path.stem.lower()
            scores.setdefault((column, frozenset(hits.values())), ((*rank, own), locator))
    best = max(score for score, _ in scores.values())
    winners = [(column, locator) for (column, _), (score, locator) in scores.items() if score == best]
    names, places = ({*each} for each in zip(*((name, each.folder.name) for name, each in winners), strict=True))
    if not best[0]:
        examples = ", ".join(f"{column} ('{sheet.columns[column][0]}')" for column in columns[:12])
        raise InputError(
            f"{sheet.path} names no image in {locators[0].folder}{'' if folder else ' or a folder there'}. Its columns "
            f"are {examples}. Check --data.image_column and --data.image_folder."
        )
    require(len(names) == 1, f"{', '.join(sorted(names))} of {sheet.path} all name images. Set --data.image_column.")
    require(len(places) == 1, f"{', '.join(sorted(places))} all hold the table's images. Set --data.image_folder.")
    return winners[0]
