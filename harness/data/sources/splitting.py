"""Dividing images among the splits, so that no picture and no group both trains and is scored."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.checkpoint import migrations
from harness.data.cache.identity import positions, scrambled
from harness.data.copies.pictures import joined
from harness.data.interface import DataRequest
from harness.data.samples import share_by_position
from harness.data.sources.holdout import History, Strata, recall
from harness.data.sources.listing import Files
from harness.errors import require
from harness.notices import notice

LEFT_OUT = "left_out.csv"
Rows = dict[str, np.ndarray]

_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class SplitOptions:
    """`ImageData` describes them."""

    val_fraction: float = 0.1
    split_seed: int = 0
    folds: int | None = None
    fold: int | None = None
    keep_copies: bool = False

    def __post_init__(self) -> None:
        require(0 <= self.val_fraction < 1, f"data.val_fraction must be from 0 to below 1, not {self.val_fraction}.")
        require(self.split_seed >= 0, "data.split_seed cannot be negative.")
        require(self.folds is None or self.folds >= 2, f"data.folds must be at least 2, not {self.folds}.")
        require(self.fold is None or self.folds, "data.fold needs the number of folds too. Set --data.folds.")
        if self.folds:
            choice = f"Set --data.fold to one of 0 to {self.folds - 1}, or run them all with `harness crossval`."
            require(self.fold in range(self.folds), f"data.folds is {self.folds}. {choice}")

    def lots(self, identities: np.ndarray) -> np.ndarray:
        return scrambled(identities, (self.split_seed + 1) % 2**63)

    def held(self, strata: Strata) -> np.ndarray:
        if not self.folds:
            return strata.hold_out(self.val_fraction)
        count = len(strata.sizes)
        require(count >= self.folds, f"{count} picture(s) or group(s) cannot fill {self.folds} folds. Ask for fewer.")
        return strata.folds(self.folds) == self.fold


def is_runs_own(identities: np.ndarray, history: History) -> bool:
    """Whether images that are given for validation are the run's training set, moved or copied."""
    if not history.described["val_held_out"]:
        return False
    if not history.members:
        samples = history.described["samples"]
        return 0 <= len(identities) - samples["train"] - samples["val"] <= history.described["skipped_files"]
    trained, held = (np.isin(identities, history.members[name]) for name in ("train", "val"))
    return bool(trained.any() and (trained | held).mean() > 0.5)


class Division:
    """
    Args:
        pictures: A number for each file, which copies share.
        seen: The identities whose picture or group is known to be one that the weights trained on.

    Attributes:
        held_out: Whether val was taken from the training images.
        trained: Marks the files whose picture or group the weights were trained on before today.
        left_out: The images that would have trained, but for an evaluated one.
    """

    def __init__(
        self,
        root: Path,
        files: Files,
        identities: np.ndarray,
        pictures: np.ndarray,
        seen: np.ndarray,
        rows: Rows,
        options: SplitOptions,
        needs: DataRequest,
    ) -> None:
        history, self.scored = needs.history, needs.scored
        self.root, self.files, self.identities, self.pictures = root, files, identities, pictures
        self.options, self.history, self.members = options, history, history.members if history else {}
        self.rows, self.held_out, self.left_out, self.units = dict(rows), False, _NONE, pictures
        if files.groups:
            groups = np.unique(files.groups, return_inverse=True)[1] + pictures.max() + 1
            self.units = joined(groups.max() + 1, np.column_stack([pictures, groups]))[pictures]
        self.trained = np.isin(self.units, self.units[np.isin(identities, seen)])
        if history and not history.members:  # other settings would draw from what it trained on
            self.options = SplitOptions(**{name: history.options.get(name, now) for name, now in vars(options).items()})
        if "train" in rows:
            self._divide(rows["train"])
        for name in ("val", "test") if needs.scored and not options.keep_copies else ():
            if name in rows and not (name == "val" and self.held_out):
                self.rows[name] = self._without_trained(name)
        order = ("train", "val", "test", "predict")
        self.rows = {name: self.rows[name] for name in order if len(self.rows.get(name, ()))}
        self._mention_copies()

    def _divide(self, pool: np.ndarray) -> None:
        history, members, identities = self.history, self.members, self.identities[pool]
        if history and members and (history.same_place or np.isin(identities, members["train"]).any()):
            train, val, new = (pool[places] for places in recall(identities, members))
            leaving = self._evaluated(new, val) | np.isin(self.identities[new], members.get("left_out", []))
            train, self.left_out = np.concatenate([train, new[~leaving]]), new[leaving]
        elif history and not members and migrations.predates_stratification(history.described):
            paths, lots = [self.files.paths[row] for row in pool], self.options.lots(identities)
            held = migrations.redraw_hold_out(history, paths, self.files.labels[pool], lots, share_by_position)
            train, val = pool[~held], pool[held]
        else:
            leaving = self._evaluated(pool, _NONE)
            require(
                not leaving.all(),
                f"Every training image in {self.root} shares its picture or its group with a validation or test image. "
                "Give other images for those, or pass --data.keep_copies true.",
            )
            pool, self.left_out = pool[~leaving], pool[leaving]
            held = self._drawn(pool)
            train, val = pool[~held], pool[held]
        self.rows["train"] = train
        # A run that began with a hold-out keeps it, even if val/ has appeared since.
        if len(val) and ("val" not in self.rows or (history and history.described["val_held_out"])):
            self.rows["val"], self.held_out = val, True

    def _evaluated(self, rows: np.ndarray, held: np.ndarray) -> np.ndarray:
        """Marks those that share a unit with an image that is scored."""
        scored = np.concatenate([held, *(self.rows.get(name, _NONE) for name in ("val", "test"))])
        return np.isin(self.units[rows], self.units[_NONE if self.options.keep_copies else scored])

    def _drawn(self, pool: np.ndarray) -> np.ndarray:
        options, files = self.options, self.files
        if "val" in self.rows or not (options.folds or options.val_fraction):
            return np.zeros(len(pool), bool)
        labels, units = files.labels[pool], self.units[pool]
        seen = self.trained[pool].astype(np.uint64)
        lots = options.lots(self.identities[pool]) >> np.uint64(1) | seen << np.uint64(63)  # those are held out last
        held = options.held(Strata(units, lots, labels, files.task))
        if held.any() and not options.keep_copies:
            held &= ~self.trained[pool]
            require(
                held.any(),
                "The initial weights were trained on every image that could be held out, or on its picture or group. "
                "Give other images to validate on, or pass --data.val_fraction 0 or --data.keep_copies true.",
            )
        if not held.any():
            notice("Nothing can be held out, since no class has two pictures or groups. Add images, or a val set.")
        elif files.task == "single_label" and len(lacking := np.setdiff1d(labels[held], labels[~held])):
            notice(f"{len(lacking):,} class(es), such as '{files.classes[lacking[0]]}', have no image to train on.")
        elif files.task == "single_label" and len(lacking := np.setdiff1d(labels, labels[held])):
            example = files.classes[lacking[0]]
            notice(f"{len(lacking):,} class(es), such as '{example}', have too few pictures or groups to validate on.")
        return held

    def _without_trained(self, name: str) -> np.ndarray:
        """A run's own validation images stay, whatever has joined them since."""
        rows, history, kind = self.rows[name], self.history, "validation" if name == "val" else name
        if history and not history.members and not history.same_place:
            notice(f"The checkpoint lists no images, so it may have been trained on some of those in {self.root}.")
        leaving = self.trained[rows] & ~np.isin(self.identities[rows], self.members.get(name, []))
        require(
            not leaving.all() or name != self.scored,
            f"These weights were trained on every {kind} image in {self.root}, or on its picture or group. Give other "
            "images, or pass --data.keep_copies true.",
        )
        if leaving.any():
            notice(
                f"The {kind} set leaves out {leaving.sum():,} image(s) whose picture"
                f"{' or group' * bool(self.files.groups)} the weights were trained on, such as "
                f"{self.files.paths[rows[leaving][0]]}."
            )
        return rows[~leaving]

    def cleared(self) -> np.ndarray:
        """As `Trained.cleared`."""
        trained = self.trained | np.isin(self.units, self.units[self.rows.get("train", _NONE)])
        scored = np.concatenate([self.rows.get(name, _NONE) for name in ("val", "test")])
        return self.identities[_NONE if self.options.keep_copies else scored[~trained[scored]]]

    def left_out_table(self) -> list[tuple[str, str, str, str]]:
        """As `Dataset.left_out`."""
        names, splits = self.files.names or self.files.paths, [name for name in ("val", "test") if name in self.rows]
        scored = np.concatenate([_NONE, *(self.rows[name] for name in splits)])
        split_of = np.repeat(splits, [len(self.rows[name]) for name in splits]).tolist()
        copies, fellows = (positions(each[self.left_out], each[scored]) for each in (self.pictures, self.units))
        return [
            (names[row], "picture" if copy >= 0 else "group", split_of[at], names[scored[at]])
            if (at := copy if copy >= 0 else fellow) >= 0
            else (names[row], "", "", "")  # the other has gone since the run began
            for row, copy, fellow in zip(self.left_out, copies, fellows, strict=True)
        ]

    def _mention_copies(self) -> None:
        files, train = self.files, self.rows.get("train", _NONE)
        if len(self.left_out):
            notice(
                f"{len(self.left_out):,} training image(s) share their picture{' or group' * bool(files.groups)} with "
                f"a validation or test image, such as {files.paths[self.left_out[0]]}. They are left out of training, "
                f"and listed in {LEFT_OUT}."
            )
        trained = self.trained | np.isin(self.pictures, self.pictures[_NONE if self.members else train])
        for name in sorted(self.rows.keys() & {"val", "test"}) if self.scored else ():
            if len(copies := self.rows[name][trained[self.rows[name]]]):
                notice(
                    f"{len(copies):,} of the {len(self.rows[name]):,} {name} images are copies of training images, "
                    f"such as {files.paths[copies[0]]}. They flatter the score."
                )
        order = train[np.argsort(self.pictures[train], kind="stable")]
        relabelled = np.diff(files.labels[order], axis=0).any(axis=tuple(range(1, files.labels.ndim)))
        if len(clashes := np.flatnonzero((np.diff(self.pictures[order]) == 0) & relabelled)):
            first, second = (files.paths[row] for row in order[clashes[0] : clashes[0] + 2])
            notice(f"{len(clashes):,} training picture(s) have more than one label, such as {first} and {second}.")
