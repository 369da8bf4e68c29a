"""The images that weights trained on and that today's data lacks, so that their copies and groups are not scored.

A checkpoint may be shared, so it holds only their identities: any likeness that found copies would show the pictures.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np

from harness.data.cache.budget import CacheBudget
from harness.data.cache.identity import identify, positions
from harness.data.interface import DataRequest, Source
from harness.data.sources.copies import CACHE_ENTRY, UNKNOWN
from harness.data.sources.listing import folder_files
from harness.data.sources.locating import find_images
from harness.data.sources.sheet import read_sheet
from harness.data.sources.table import read_groups
from harness.errors import InputError
from harness.notices import notice, silenced


class Earlier:
    """
    Attributes:
        paths: Where the run's data has them now. That of one that has gone is empty.
        stems: Of their thumbnails in the cache, unless that is today's own.
    """

    def __init__(self, needs: DataRequest, root: Path, present: np.ndarray) -> None:
        self.identities = np.setdiff1d(needs.trained_on, present) if needs.scored else present[:0]
        self.paths, self.stems, self._groups = [""] * len(self.identities), list[Path](), set[str]()
        self._root, self._source = root, needs.trained_in or Source(str(root), {})
        if self.paths and (place := Path(self._source.path)) != root:
            (paths, groups), budget = _listed(self._source), CacheBudget(place)
            rows = positions(self.identities, identify(paths, budget.entry("files").with_suffix(".identities")))
            self.paths, self.stems = [paths[row] if row >= 0 else "" for row in rows], [budget.entry(CACHE_ENTRY)]
            self._groups = {groups[row] for row in rows if row >= 0 and groups}

    def copies(self, pictures: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Marks today's images that show one of these. Both are numbered by `same_pictures`."""
        if unknown := (own == UNKNOWN).sum():
            notice(
                f"{unknown:,} image(s) that the weights trained on are neither in {self._source.path} nor in the "
                "cache, so only their exact copies can be kept out of the score."
            )
        return np.isin(pictures, own)

    def fellows(self, groups: list[str]) -> np.ndarray | bool:
        """Marks today's images that share a group with one of these."""
        source = self._source
        if not (groups and source.columns.get("group_column")):
            return False
        if gone := self.paths.count(""):
            notice(f"The groups of {gone:,} image(s) that the weights trained on are not in {source.path} to check.")
        shared = np.array([group in self._groups for group in groups])
        if Path(source.path).parent == self._root.parent or not shared.any():
            return shared
        notice(
            f"{shared.sum():,} row(s) name a group that the weights trained on in {source.path}. They are taken for "
            "other groups, since that table is in another folder. If they are the same, put this one beside it."
        )
        return False


def _listed(source: Source) -> tuple[list[str], list[str]]:
    """Its images, and the group of each if it has groups. Empty if it has gone."""
    root, columns = Path(source.path), source.columns
    with silenced(), suppress(InputError, OSError, LookupError):
        if columns:
            sheet, column = read_sheet(root), columns["image_column"]
            locator = find_images(sheet, [column], columns["image_folder"])[1]
            found = [(at, path) for at, cell in enumerate(sheet.columns[column]) for path in locator.find(cell)]
            groups = read_groups(sheet, columns["group_column"]) if columns["group_column"] else []
            return [path for _, path in found], [groups[at] for at, _ in found if groups]
        if root.is_absolute():  # which the name of a built-in set is not
            return folder_files(root, None, "train", None).paths, []
    return [], []
