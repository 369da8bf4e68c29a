"""Dividing a folder's files among the splits, so that a run never validates on an image that it trained on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.checkpoint import migrations
from harness.data.samples import share_by_position
from harness.data.sources.holdout import History, draw, recall
from harness.errors import require
from harness.notices import notice

Rows = dict[str, np.ndarray]


@dataclass(frozen=True)
class Files:
    """All of a folder's images. Splits are arrays of their numbers."""

    root: Path
    paths: list[str]
    labels: np.ndarray
    identities: np.ndarray


def is_runs_own(files: Files, history: History) -> bool:
    """Whether class folders that are given for validation are the run's training folder, moved or copied."""
    if not history.described["val_held_out"]:
        return False
    if not history.members:
        samples = history.described["samples"]
        return 0 <= len(files.paths) - samples["train"] - samples["val"] <= history.described["skipped_files"]
    trained, held = (np.isin(files.identities, history.members[name]) for name in ("train", "val"))
    return bool(trained.any() and (trained | held).mean() > 0.5)


def divide(files: Files, rows: Rows, fraction: float, seed: int, history: History | None) -> tuple[Rows, bool]:
    """The splits, and whether val is held out from the training folder."""
    rows, held_out, members = dict(rows), False, history.members if history else {}
    if "train" in rows:
        pool = rows["train"]
        identities, labels = files.identities[pool], files.labels[pool]
        if history and members and (history.same_place or np.isin(identities, members["train"]).any()):
            kept, held = recall(identities, members)
        elif history and migrations.held_out_by_position(history.described):
            paths = [files.paths[row] for row in pool]
            marks = migrations.redraw_by_position(history, paths, labels, share_by_position)
            kept, held = np.flatnonzero(~marks), np.flatnonzero(marks)
        else:
            if history and history.same_place:  # other settings would draw from what it trained on
                fraction = history.options["val_fraction"] * history.described["val_held_out"]
                seed = history.options["split_seed"]
            kept, held = draw(identities, labels, 0 if "val" in rows else fraction, seed)
        rows["train"] = pool[kept]
        # A run that began with a hold-out keeps it, even if val/ has appeared since.
        if held_out := bool(len(held)) and ("val" not in rows or bool(history and history.described["val_held_out"])):
            rows["val"] = pool[held]
    if "val" in rows and history and history.validates and not held_out:
        rows["val"] = _without_trained(files, rows["val"], history)
    _mention_copies(files, rows, members)
    return {name: rows[name] for name in ("train", "val", "test", "predict") if len(rows.get(name, ()))}, held_out


def _without_trained(files: Files, val: np.ndarray, history: History) -> np.ndarray:
    if not history.members:
        if not history.same_place:
            notice(f"The checkpoint lists no images, so it may have been trained on some of those in {files.root}.")
        return val
    trained = np.isin(files.identities[val], np.setdiff1d(history.trained, history.members["val"]))
    require(
        not trained.all(),
        f"The run trained on every validation image in {files.root}. Give other images, or score these with `test`.",
    )
    if trained.any():
        example = files.paths[val[trained][0]]
        notice(f"Validation leaves out {trained.sum():,} image(s) that the run trained on, such as {example}.")
    return val[~trained]


def _mention_copies(files: Files, rows: Rows, members: Rows) -> None:
    train = rows.get("train", np.empty(0, int))
    for name in sorted(rows.keys() & {"val", "test"}):
        copies = rows[name][np.isin(files.identities[rows[name]], members.get("train", files.identities[train]))]
        if len(copies):
            notice(
                f"{len(copies):,} of the {len(rows[name]):,} {name} images are copies of training images, such as "
                f"{files.paths[copies[0]]}. They flatter the score; remove them."
            )
    order = train[np.argsort(files.identities[train], kind="stable")]
    clashes = np.flatnonzero((np.diff(files.identities[order]) == 0) & (np.diff(files.labels[order]) != 0))
    if len(clashes):
        first, second = (files.paths[row] for row in order[clashes[0] : clashes[0] + 2])
        notice(f"{len(clashes):,} training image(s) are in more than one class, such as {first} and {second}.")
