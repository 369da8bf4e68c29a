"""The images that weights trained on and that today's data lacks, so that their copies and groups are not scored.

They are looked for where they were. One that has gone from there is known by its sketch.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np

from harness.data.cache.budget import CacheBudget
from harness.data.cache.identity import identify
from harness.data.copies.pictures import CACHE_ENTRY
from harness.data.copies.sketches import group_marks, matches
from harness.data.sources.listing import Files, folder_files
from harness.data.sources.locating import find_images
from harness.data.sources.sheet import read_sheet
from harness.data.sources.table import read_groups
from harness.data.sources.trained import Source, Trained
from harness.errors import InputError, require
from harness.notices import notice, silenced

_MOST_IN_DOUBT = 0.05  # of a split. To leave out more of its typical pictures would bend the score


class Earlier:
    """
    Attributes:
        identities: Of those that were found, with their `paths`.
        stems: Of their thumbnails in the cache.
        has_any: Whether there are such images at all, found or not.
    """

    def __init__(self, trained: Trained, root: Path, present: np.ndarray) -> None:
        self._trained, self._gone, self._groups = trained, np.setdiff1d(trained.identities, present), set[str]()
        self.identities, self.paths, self.stems = present[:0], list[str](), list[Path]()
        self.has_any = bool(len(self._gone))
        for source in trained.sources:
            if len(self._gone) and (place := Path(source.path)) != root:
                (paths, groups), budget = _listed(source), CacheBudget(place)
                identities = identify(paths, budget.entry("files").with_suffix(".identities"))
                rows = np.flatnonzero(np.isin(identities, self._gone))
                self.identities = np.concatenate([self.identities, identities[rows]])
                self._gone = np.setdiff1d(self._gone, identities)
                self.paths += [paths[row] for row in rows]
                self._groups |= {groups[row] for row in rows if groups}
                self.stems.append(budget.entry(CACHE_ENTRY))
        self._sketches = trained.sketches[np.isin(trained.sketches["identity"], self._gone)]

    def fellows(self, files: Files, identities: np.ndarray) -> np.ndarray:
        """Today's identities that share a group with one of these. A name means one group in every table."""
        if not ((groups := files.groups) and self.has_any):
            return identities[:0]
        marked = np.isin(group_marks(files.group_hashes), self._sketches["group"])
        marked &= ~np.isin(identities, self._trained.cleared)
        shared = (marked | [group in self._groups for group in groups]) & ~np.isin(identities, self._trained.identities)
        if shared.any():
            notice(
                f"{shared.sum():,} row(s) name a group that the weights trained on in {self._places}, such as "
                f"'{groups[shared.argmax()]}'. If those are other groups, give them other names."
            )
        return identities[shared]

    def likenesses(self, sketches: np.ndarray, splits: list[np.ndarray], keep_copies: bool) -> np.ndarray:
        """Those identities of the splits that are taken for copies of an image that has gone."""
        trained, gone = self._trained, self._gone
        if not (len(gone) and splits):
            return gone[:0]
        unknown = np.setdiff1d(np.concatenate(splits), np.append(trained.identities, trained.cleared))
        if len(unknown) and (bare := len(np.setdiff1d(gone, trained.sketches["identity"]))):
            notice(
                f"{bare:,} image(s) that the weights trained on are no longer in {self._places}, and an earlier "
                "release kept no sketch of them. Only their exact copies can be kept out of the score."
            )
        possible, sure = matches(sketches[np.isin(sketches["identity"], unknown)], self._sketches, trained.sketches)
        if keep_copies:
            return sure
        unsure = np.setdiff1d(possible, sure)
        for split in splits:
            doubtful = np.isin(split, unsure).sum()
            require(
                doubtful <= _MOST_IN_DOUBT * len(split),
                f"{doubtful:,} of {len(split):,} images may be copies of ones that the weights trained on, which are "
                f"no longer in {self._places} to compare with. Put those back, or pass --data.keep_copies true.",
            )
        return possible

    @property
    def _places(self) -> str:
        return " or ".join(source.path for source in self._trained.sources)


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
