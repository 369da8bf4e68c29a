"""From a study's options to its cells, in the order that they run."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness.config.options import Options, last, number, several, without
from harness.errors import InputError, require, unknown
from harness.precision.modes import find_mode, read_loss_scale

KINDS = ("inference", "forward_backward", "train")
OWN_OPTIONS = {
    "bench": {
        "kind": f"Which steps to time: {', '.join(KINDS)}. By default all three.",
        "steps": "Time this many steps in each cell.",
        "seconds": "Time each cell for this long. By default 2. A long time makes a burn-in.",
        "repeats": "Run each cell this many times. By default 1.",
    },
    "compare": {
        "steps": "Train this many steps. By default as long as fit would.",
        "repeats": "Paired runs of each precision. By default 5.",
        "metric": "The logged tag to compare. By default test/acc, or val/acc without a test set.",
        "goal": "max or min: which way the metric is better. By default told from its name.",
        "tolerance": "The loss in the metric that you accept, in its units. By default 0.01 of accuracy, else 1%.",
    },
}
SHARED_OPTIONS = {
    "precision": "One or more; the first is the baseline. By default 32 16-mixed bf16-mixed 16-master.",
    "model": "One or more.",
    "batch_size": "One or more.",
    "loss_scale": "For the modes that scale by default. In a config it may be a mapping from precision to scale.",
    "out": "The folder for results.json, results.csv and report.html. A study found there is continued.",
}
_LOWER_IS_BETTER = ("loss", "err", "mse", "mae", "perplexity", "ppl", "fid", "dist", "gap")
_HIGHER_IS_BETTER = ("acc", "f1", "auc", "iou", "map", "precision", "recall", "psnr", "ssim", "dice", "r2")


@dataclass(frozen=True)
class Cell:
    """One process's work. `label` tells apart a precision that is given twice."""

    model: str
    batch_size: int | None
    kind: str
    label: str
    precision: str
    seed: int

    def matches(self, result: dict[str, Any]) -> bool:
        return result["cell"] == asdict(self)


@dataclass(frozen=True)
class Plan:
    command: str
    cells: list[Cell]
    labels: list[str]
    # What every cell shares, and a continued study must match.
    settings: dict[str, Any]
    # How the results are judged, which may change between runs of a study.
    judging: dict[str, Any]

    def options(self, cell: Cell) -> Options:
        scale = self.settings["loss_scale"]
        if isinstance(scale, dict):
            scale = scale.get(cell.precision)
        elif not find_mode(cell.precision).default_scale:
            scale = None
        own = {"model": cell.model, "precision": cell.precision, "seed_everything": cell.seed, "loss_scale": scale}
        own |= {"batch_size": cell.batch_size} if cell.batch_size else {}
        own |= {"trainer.enable_progress_bar": False, "trainer.enable_checkpointing": False, "test_after_fit": False}
        return [*map(tuple, self.settings["options"]), *own.items()]


def make_plan(command: str, options: Options) -> Plan:
    options = [("batch_size" if key == "data.batch_size" else key, value) for key, value in options]
    for key in ("resume", "ckpt_path"):
        require(last(options, key) is None, f"{command} trains from the start. To continue a study, repeat its --out.")
    modes = [find_mode(name) for name in several(options, "precision") or ("32", "16-mixed", "bf16-mixed", "16-master")]
    names = [mode.name for mode in modes]
    labels = [f"{name} ({names[:at].count(name) + 1})" if name in names[:at] else name for at, name in enumerate(names)]
    models = dict.fromkeys(several(options, "model") or ["simple_cnn"])
    sizes = dict.fromkeys(
        [number("batch_size", size, int, 1) for size in several(options, "batch_size") or ()] or [None]
    )
    kinds = dict.fromkeys((several(options, "kind") or KINDS) if command == "bench" else ["train"])
    for kind in kinds.keys() - set(KINDS):
        raise unknown("kind", kind, KINDS)
    repeats = number("repeats", last(options, "repeats"), int, 1) or (5 if command == "compare" else 1)
    require(repeats <= 1000, "--repeats can be at most 1000.")
    seed = number("seed_everything", last(options, "seed_everything", 0), int, 0)
    cells = [
        # Each repeat starts on another precision, so that drift favours none.
        Cell(model, size, kind, labels[(at + repeat) % len(names)], names[(at + repeat) % len(names)], seed + repeat)
        for repeat in range(repeats)
        for model in models
        for size in sizes
        for kind in kinds
        for at in range(len(names))
    ]
    shared = without(options, [*SHARED_OPTIONS, *OWN_OPTIONS[command], "seed_everything"])
    settings = {
        "steps": number("steps", last(options, "steps"), int, 1),
        "seconds": number("seconds", last(options, "seconds"), float, 0.001),
        "metric": last(options, "metric"),
        "loss_scale": _loss_scale(last(options, "loss_scale"), names),
        "options": shared,
        "source_files": _source_digests([*models, str(last(options, "data"))]),
    }
    judging = {"goal": _goal(options), "tolerance": number("tolerance", last(options, "tolerance"), float, 0)}
    return Plan(command, cells, labels, json.loads(json.dumps(settings, default=str)), judging)


def _loss_scale(given: Any, precisions: list[str]) -> Any:
    if isinstance(given, dict):
        return {find_mode(name).name: read_loss_scale(scale) for name, scale in given.items()}
    scaled = any(find_mode(name).default_scale for name in precisions)
    require(given is None or scaled, "--loss_scale applies to 16-mixed and 16-master, and neither is in --precision.")
    return None if given is None else read_loss_scale(given)


def _goal(options: Options) -> str:
    goal, metric = last(options, "goal"), str(last(options, "metric") or "acc")
    if goal is not None:
        require(goal in ("max", "min"), f"--goal must be max or min, not '{goal}'.")
        return goal
    lower, higher = (any(word in metric.lower() for word in words) for words in (_LOWER_IS_BETTER, _HIGHER_IS_BETTER))
    if lower == higher:
        raise InputError(f"Is a higher or a lower '{metric}' better? Pass --goal max or --goal min.")
    return "min" if lower else "max"


def _source_digests(names: list[str]) -> dict[str, str]:
    """So that a study is not continued with a model file that has since been edited."""
    files = (Path(name.rpartition(":")[0]) for name in names if ".py:" in name)
    return {str(file): hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in files if file.is_file()}
