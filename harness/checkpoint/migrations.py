"""Everything that reads what an earlier release stored. It imports no torch, so that `report` starts quickly."""

import json
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from harness.errors import require
from harness.notices import notice


def described_data(described: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint says of its images, with what earlier releases took for granted."""
    return {"task": "single_label", "interpolation": "bilinear"} | described


def predates_stratification(described: dict[str, Any]) -> bool:
    """0.1.0 and 0.2.0 drew their hold-outs in other ways, and left no copies out of training."""
    return "left_out" not in described


def redraw_hold_out(history: Any, paths: list[str], labels: Any, lots: Any, share: Callable[..., Any]) -> Any:
    """Marks the hold-out of such a run, given the `History` of a checkpoint that lists no images."""
    import numpy as np

    if not history.described["val_held_out"]:
        return np.zeros(len(paths), dtype=bool)
    if "fingerprint" not in history.described:
        return _redraw_by_position(history, paths, labels, share)
    # 0.2.0 held out each image by its own lot, but for one of each class, and at least one in all.
    by_lot = np.argsort(lots, kind="stable")[::-1]
    free = ~np.isin(lots, lots[by_lot[np.unique(labels[by_lot], return_index=True)[1]]])
    held = free & (lots / 2.0**64 < history.options["val_fraction"])
    return held if held.any() else free & (lots == lots[free].min(initial=lots.max()))


def _redraw_by_position(history: Any, paths: list[str], labels: Any, share: Callable[..., Any]) -> Any:
    """0.1.0 went by the files' order. Files that are newer than the checkpoint train."""
    import numpy as np

    count = sum(history.described["samples"][name] for name in ("train", "val"))
    held, known = np.zeros(len(paths), dtype=bool), np.arange(len(paths))
    if len(paths) > count:  # adding or renaming a file sets its ctime
        known = np.flatnonzero([Path(path).stat().st_ctime <= history.saved_at for path in paths])
    if len(known) == count:
        held[known] = share(labels[known], history.options["val_fraction"], history.options["split_seed"])
    if history.validates:
        require(
            held.any(),
            f"The run chose its hold-out by the order of {count} images, but the folder now has {len(paths)}. "
            "Put it back as it was, or start a new run.",
        )
        notice("The run chose its hold-out by the files' order, so it is the same only if none has been renamed since.")
    return held


def study_invocation(study: dict[str, Any]) -> str:
    """0.1.0's results did not keep their command, but they hold all that it said."""
    axes = ("model", "batch_size", "kind", "seed")
    given: dict[str, Any] = {key: list(dict.fromkeys(each["cell"][key] for each in study["cells"])) for key in axes}
    seeds, kinds = given.pop("seed"), given.pop("kind")
    given |= {"precision": [label.split()[0] for label in study["precisions"] if label.strip()]}
    given |= {"repeats": len(seeds), "seed_everything": min(seeds, default=0)}
    given |= {"kind": kinds} if study["command"] == "bench" else study["judging"]
    given |= {key: study["settings"].get(key) for key in ("steps", "seconds", "metric", "loss_scale")}
    words = ["harness", study["command"]]
    for key, value in (
        *study["settings"]["options"],
        *(item for item in given.items() if item[1] not in (None, [None])),
    ):
        flat = isinstance(value, list) and all(isinstance(each, str | int | float) for each in value)
        words += [
            f"--{key}",
            *(each if isinstance(each, str) else json.dumps(each) for each in (value if flat else [value])),
        ]
    return shlex.join(words)


def average_decay(checkpoint: dict[str, Any]) -> float | None:
    """Of the moving average in `state_dict`, if it is one. 0.2.0 noted it in the run's config alone."""
    return checkpoint.get("ema") or checkpoint.get("harness", {}).get("config", {}).get("ema")


def spared_from_decay(checkpoint: dict[str, Any], network: Any, decays_all: bool) -> list[str]:
    """0.2.0 followed a network's `no_weight_decay` only if norms and biases were spared too, and without wildcards."""
    return checkpoint.get("no_weight_decay", [] if decays_all else list(getattr(network, "no_weight_decay", set)()))


# What 0.1.0's parser wrote in place of a default that YAML cannot hold.
UNSAVED = "Unable to serialize instance"


def without_unsaved(value: Any) -> Any:
    """Leaves those defaults out of a config, so that they take effect again."""
    if isinstance(value, Mapping):
        return {key: without_unsaved(item) for key, item in value.items() if not _is_unsaved(item)}
    return [without_unsaved(item) for item in value] if isinstance(value, list) else value


def _is_unsaved(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_unsaved, value))
    return isinstance(value, str) and value.startswith(UNSAVED)
