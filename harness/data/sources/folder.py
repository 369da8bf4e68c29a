"""A folder of images: listed, identified, divided into splits, and cached if they fit."""

import hashlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from harness.data.cache.budget import CacheBudget, CacheFull
from harness.data.cache.decoding import FileImages
from harness.data.cache.identity import identify, scrambled
from harness.data.cache.frame import Frame
from harness.data.cache.reading import UnreadableImage, read_picture
from harness.data.cache.pixels import CachedImages
from harness.data.interface import DataRequest
from harness.data.samples import Dataset, Images, Split
from harness.data.sources.listing import Listing, list_everything, list_folder
from harness.data.sources.splitting import Files, Rows, divide, is_runs_own
from harness.errors import require
from harness.notices import notice

LARGEST_DEFAULT_SIDE = 224


@dataclass(frozen=True)
class Folder:
    """`ImageData` describes the arguments."""

    root: Path
    needs: DataRequest
    size: tuple[int, int] | None
    crops: bool
    val_fraction: float
    split_seed: int
    workers: int
    skip_corrupt: bool

    def load(self) -> Dataset:
        needs, budget = self.needs, CacheBudget(self.root)
        if needs.sole_split == "predict":
            classes = needs.classes or list_folder(self.root, None, "train")[0]
            listings = {"predict": list_everything(self.root, classes)}
        else:
            classes, listings = list_folder(self.root, needs.classes, needs.sole_split)
        files, rows = _identified(self.root, listings, budget)
        if list(rows) == ["val"] and needs.history and is_runs_own(files, needs.history):
            rows = {"train": rows["val"]}
        listed = rows
        unopened = np.flatnonzero(files.identities == 0)
        if len(unopened) and not self.skip_corrupt:
            raise UnreadableImage(files.paths[unopened[0]], "it is missing, not permitted, or not a regular file")
        rows = self._without(rows, unopened)
        size = self.size or usual_size([files.paths[row] for row in rows.get("train", next(iter(rows.values())))])
        cropping = self.crops and "train" in rows
        frame = Frame(size, interpolation=needs.interpolation)
        first = (rows["train"], frame.for_cropping()) if cropping else (_all(rows), frame)
        training, unreadable = self._decode(files, *first, budget)
        rows = self._without(rows, unreadable)
        rows, held_out = divide(files, rows, self.val_fraction, self.split_seed, needs.history)
        evaluation, skipped = training, [*unopened, *unreadable]
        if cropping and len(rows) > 1:
            rest = _all({name: chosen for name, chosen in rows.items() if name != "train"})
            evaluation, unreadable = self._decode(files, rest, frame, budget)
            rows, skipped = self._without(rows, unreadable), [*skipped, *unreadable]
        if skipped:
            some = ", ".join(files.paths[row] for row in skipped[:3]) + ", ..." * (len(skipped) > 3)
            notice(f"Skipped {len(skipped)} unreadable image(s): {some}")
        splits = {name: _split(files, rows[name], size, training if name == "train" else evaluation) for name in rows}
        identities = {name: files.identities[rows.get(name, [])] for name in ("train", "val")}
        if needs.history:
            identities["once"] = np.setdiff1d(needs.history.trained, identities["train"])
        return Dataset(classes, splits, _fingerprint(classes, files, listed), held_out, len(skipped), identities)

    def _decode(self, files: Files, wanted: np.ndarray, frame: Frame, budget: CacheBudget) -> tuple[Images, np.ndarray]:
        """The images, and which of those wanted are known to be unreadable."""
        streamed = FileImages(files.paths, frame, self.workers)
        try:
            cached = CachedImages(streamed, files.identities, wanted, budget, self.skip_corrupt)
            return cached, wanted[cached.slots[wanted] < 0]
        except (CacheFull, OSError) as error:
            reason = error if isinstance(error, CacheFull) else f"{error.strerror}. Set HARNESS_CACHE to another folder"
            notice(f"The images are decoded as they are needed, since {budget.folder} cannot hold them: {reason}.")
        sound = [rows for rows, _, _ in streamed.survey(wanted, True)] if self.skip_corrupt else [wanted]
        return streamed, np.setdiff1d(wanted, np.concatenate(sound))

    def _without(self, rows: Rows, unreadable: np.ndarray) -> Rows:
        rows = {name: listed[~np.isin(listed, unreadable)] for name, listed in rows.items()}
        for name, left in rows.items():
            require(len(left), f"None of the {name} images in {self.root} can be read.")
        return rows


def usual_size(paths: list[str]) -> tuple[int, int]:
    """The commonest size in a sample of the images, or 224×224 if that is smaller."""
    sizes: Counter[tuple[int, int]] = Counter()
    for path in paths[:: max(1, len(paths) // 32)]:
        with suppress(UnreadableImage):  # reported when the whole set is read
            picture = read_picture(path)
            sizes[picture.upright(picture.stored).size[::-1]] += 1
    largest = (LARGEST_DEFAULT_SIDE, LARGEST_DEFAULT_SIDE)
    size = sizes.most_common(1)[0][0] if sizes else largest
    return size if max(size) <= LARGEST_DEFAULT_SIDE else largest


def _identified(root: Path, listings: dict[str, Listing], budget: CacheBudget) -> tuple[Files, Rows]:
    paths: list[str] = []
    rows = {}
    for name, listing in listings.items():
        rows[name] = len(paths) + np.arange(len(listing.paths))
        paths += listing.paths
    labels = np.concatenate([listing.labels for listing in listings.values()], dtype=np.int64)
    return Files(root, paths, labels, identify(paths, budget.entry("files").with_suffix(".identities"))), rows


def _fingerprint(classes: list[str], files: Files, rows: Rows) -> str:
    digest = hashlib.sha256(ascii(classes).encode())
    for name, listed in sorted(rows.items()):
        digest.update(name.encode() + np.sort(scrambled(files.identities[listed], files.labels[listed])).tobytes())
    return digest.hexdigest()[:16]


def _all(rows: Rows) -> np.ndarray:
    return np.concatenate(list(rows.values()))


def _split(files: Files, chosen: np.ndarray, size: tuple[int, int], images: Images) -> Split:
    paths = [files.paths[row] for row in chosen]
    return Split(torch.from_numpy(files.labels[chosen]), torch.arange(len(chosen)), size, images, chosen, paths)
