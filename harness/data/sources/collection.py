"""The images of a folder or a table: identified, decoded into the cache if they fit, and divided into splits."""

import hashlib
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from harness.data.cache.budget import CacheBudget, CacheFull
from harness.data.cache.decoding import FileImages
from harness.data.cache.frame import Frame
from harness.data.cache.identity import identify, positions, scrambled
from harness.data.cache.pixels import CachedImages
from harness.data.cache.reading import UnreadableImage, read_picture
from harness.data.copies.pictures import CACHE_ENTRY, keep_thumbnails, same_pictures
from harness.data.copies.sketches import SKETCH, group_marks
from harness.data.interface import DataRequest
from harness.data.samples import Dataset, Images, Split
from harness.data.sources.earlier import Earlier
from harness.data.sources.holdout import Strata
from harness.data.sources.listing import Files
from harness.data.sources.splitting import Division, Rows, SplitOptions, is_runs_own
from harness.data.sources.trained import Trained
from harness.errors import require
from harness.notices import notice

LARGEST_DEFAULT_SIDE = 224


@dataclass
class Collection:
    """`ImageData` describes the arguments."""

    root: Path
    files: Files
    needs: DataRequest
    options: SplitOptions
    workers: int
    skip_corrupt: bool

    def __post_init__(self) -> None:
        self.budget, self.rows, self.skipped = CacheBudget(self.root), dict(self.files.rows), list[int]()
        self.identities = identify(self.files.paths, self.budget.entry("files").with_suffix(".identities"))

    def load(self, size: tuple[int, int] | None, crops: bool) -> Dataset:
        files, history, identities = self.files, self.needs.history, self.identities
        if list(self.rows) == ["val"] and history and is_runs_own(identities, history):
            self.rows = {"train": self.rows["val"]}
        listed = dict(self.rows)
        if self.options.folds and {"train", "val"} <= self.rows.keys():
            notice("The folds are drawn from the training and validation images together.")
            self.rows["train"] = np.concatenate([self.rows["train"], self.rows.pop("val")])
        if len(unopened := np.flatnonzero(identities == 0)) and not self.skip_corrupt:
            raise UnreadableImage(files.paths[unopened[0]], "it is missing, not permitted, or not a regular file")
        self._skip(unopened)
        size = size or usual_size([files.paths[row] for row in self.rows.get("train", _all(self.rows))])
        frame = Frame(size, interpolation=self.needs.interpolation)
        parts = self.rows | self._likely_split() if crops else self.rows
        frames = {name: frame.for_cropping() if crops and name == "train" else frame for name in parts}
        earlier = Earlier(self.needs.trained if self.needs.scored else Trained(), self.root, identities)
        images, pictures, sketches = self._decode_and_compare(parts, frames, earlier)
        division = self._divide(pictures, sketches, earlier)
        was_guessed, self.rows = parts.keys() - self.rows.keys(), division.rows
        if was_guessed:
            images["train"] = self._decode(self.rows["train"], frames["train"])
        if division.held_out:
            images["val"] = self._decode(self.rows["val"], frame) if crops else images["train"]
        if self.skipped:
            some = ", ".join(files.paths[row] for row in self.skipped[:3]) + ", ..." * (len(self.skipped) > 3)
            notice(f"Skipped {len(self.skipped)} unreadable image(s): {some}")
        splits = {name: self._split(rows, size, images[name], division.units) for name, rows in self.rows.items()}
        return Dataset(
            files.classes,
            splits,
            self._fingerprint(listed),
            val_held_out=division.held_out,
            skipped_files=len(self.skipped),
            record=self._record(division, sketches),
            task=files.task,
            left_out=division.left_out_table(),
            columns=files.columns,
            copies=int((np.bincount(division.pictures)[division.pictures] > 1).sum()),
        )

    def _likely_split(self) -> Rows:
        """As it will be if there are no copies, so that few images need decoding for both frames."""
        options, pool = self.options, self.rows.get("train")
        if pool is None or "val" in self.rows or self.files.groups or options.folds or not options.val_fraction:
            return {}
        identities = self.identities[pool]
        held = options.held(Strata(identities, options.lots(identities), self.files.labels[pool], self.files.task))
        return {"train": pool[~held], "val": pool[held]} if held.any() else {}

    def _divide(self, numbers: np.ndarray, sketches: np.ndarray, earlier: Earlier) -> Division:
        identities, options = self.identities, self.options
        pictures, theirs = np.split(numbers, [len(identities)])
        draws = not self.needs.history and "val" not in self.rows and (options.folds or options.val_fraction)
        scorable = [identities[rows] for name, rows in self.rows.items() if name != "train" or draws]
        copies, fellows = identities[np.isin(pictures, theirs)], earlier.fellows(self.files, identities)
        likenesses = earlier.likenesses(sketches, scorable, options.keep_copies)
        seen = np.concatenate([self.needs.trained.identities, copies, fellows, likenesses])
        return Division(self.root, self.files, identities, pictures, seen, self.rows, options, self.needs)

    def _record(self, division: Division, sketches: np.ndarray) -> dict[str, Any]:
        identities, groups = self.identities, self.files.group_hashes
        members = {name: identities[self.rows.get(name, [])] for name in ("train", "val")}
        if len(groups):
            sketches = sketches.copy()
            sketches["group"] = np.append(group_marks(groups), 0)[positions(sketches["identity"], identities)]
        # So that no later command has to ask again. Skipped files have no sketch, and missing ones share one identity.
        found = np.intersect1d(identities[division.trained], sketches["identity"])
        trained = self.needs.trained.after(np.append(members["train"], found), sketches, division.cleared())
        return trained.pack(members | {"left_out": identities[division.left_out]})

    def _decode_and_compare(
        self, parts: Rows, frames: dict[str, Frame], earlier: Earlier
    ) -> tuple[dict[str, Images], np.ndarray, np.ndarray]:
        """Each split's images, and `same_pictures` of today's files followed by the earlier ones."""
        thumbnails = bytearray() if earlier.has_any or "train" in self.rows else None
        stem, decoded = self.budget.entry(CACHE_ENTRY), {}
        with ExitStack() as held:
            with suppress(OSError):  # other ranks wait here, then find the work done
                held.enter_context(FileLock(stem.with_suffix(".lock")))
            held.callback(keep_thumbnails, stem, thumbnails)
            for frame in dict.fromkeys(frames.values()):
                wanted = _all({name: rows for name, rows in parts.items() if frames[name] == frame})
                decoded[frame] = self._decode(wanted, frame, thumbnails)
            if thumbnails is None:
                pictures, sketches = np.unique(self.identities, return_inverse=True)[1], np.empty(0, SKETCH)
            else:
                paths, count = [*self.files.paths, *earlier.paths], len(self.identities)
                files = FileImages(paths, frames.get("train", frame), self.workers, thumbnails)
                identities = np.concatenate([self.identities, earlier.identities])
                rows = np.concatenate([_all(self.rows), np.arange(count, len(identities))])
                pictures, sketches = same_pictures(files, identities, rows, stem, *earlier.stems)
                thumbnails.clear()
        return {name: decoded[frame] for name, frame in frames.items()}, pictures, sketches

    def _decode(self, wanted: np.ndarray, frame: Frame, thumbnails: bytearray | None = None) -> Images:
        """Images to predict are read once, so they are not cached."""
        streamed = FileImages(self.files.paths, frame, self.workers, thumbnails)
        try:
            if "predict" not in self.rows:
                cached = CachedImages(streamed, self.identities, wanted, self.budget, self.skip_corrupt)
                self._skip(wanted[cached.slots[wanted] < 0])
                return cached
        except (CacheFull, OSError) as error:
            why = error if isinstance(error, CacheFull) else f"{error.strerror}. Set HARNESS_CACHE to another folder"
            notice(f"The images are decoded as they are needed, since {self.budget.folder} cannot hold them: {why}.")
        if self.skip_corrupt:
            self._skip(np.setdiff1d(wanted, np.concatenate([rows for rows, _, _ in streamed.survey(wanted, True)])))
        return streamed

    def _skip(self, unreadable: np.ndarray) -> None:
        self.skipped += unreadable.tolist()
        self.rows = {name: rows[~np.isin(rows, unreadable)] for name, rows in self.rows.items()}
        for name, left in self.rows.items():
            require(len(left), f"None of the {name} images in {self.root} can be read.")

    def _fingerprint(self, rows: Rows) -> str:
        files, marks = self.files, self.identities
        for column in [files.labels] if files.labels.ndim == 1 else files.labels.view(np.uint32).T:
            marks = scrambled(marks, column)
        if files.groups:
            marks = scrambled(marks, files.group_hashes)
        digest = hashlib.sha256(ascii(files.classes).encode())
        for name, listed in sorted(rows.items()):
            digest.update(name.encode() + np.sort(marks[listed]).tobytes())
        return digest.hexdigest()[:16]

    def _split(self, rows: np.ndarray, size: tuple[int, int], images: Images, units: np.ndarray) -> Split:
        paths, names = ([each[row] for row in rows] if each else [] for each in (self.files.paths, self.files.names))
        labels = torch.from_numpy(self.files.labels[rows])
        return Split(labels, torch.arange(len(rows)), size, images, rows, paths, names, units[rows])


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


def _all(rows: Rows) -> np.ndarray:
    return np.concatenate(list(rows.values()))
