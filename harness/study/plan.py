"""From a study's options to its cells, in the order that they run."""

import itertools
import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from harness.config.options import Options, last, number, several, without
from harness.errors import require, unknown
from harness.precision.modes import find_mode, read_loss_scale
from harness.report.metrics import goal_of
from harness.report.stats.intervals import FIRST_LOOK, MOST_REPEATS
from harness.study.identity import Names
from harness.study.variants import DEFAULT_MAX_REPEATS, DEFAULT_PRECISIONS, KINDS, OWN_OPTIONS, split_varied

_MOST_CELLS = 100_000
# The option that holds callbacks given from Python. No flag can spell it.
CALLBACKS = "given-callbacks"


@dataclass(frozen=True)
class Cell:
    """One process's work. `label` tells apart a precision that is given twice."""

    model: str
    batch_size: int | None
    kind: str
    label: str
    precision: str
    seed: int
    varied: dict[str, str] = field(default_factory=dict)

    @property
    def record(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value != {}}

    @property
    def data_key(self) -> str:
        """The same for cells that are given the same data."""
        return json.dumps([self.model, sorted(item for item in self.varied.items() if item[0].startswith("data"))])


def cell_key(record: dict[str, Any], with_seed: bool = True) -> str:
    return json.dumps(record if with_seed else record | {"seed": None}, sort_keys=True)


@dataclass(frozen=True)
class Plan:
    command: str
    # With `until_decided`, all that may be needed.
    cells: list[Cell]
    labels: list[str]
    # What every cell shares, and a continued study must match.
    settings: dict[str, Any]
    # How the results are judged, which may change between runs of a study.
    judging: dict[str, Any]
    shared: Options
    # What the names of Python objects stand for.
    objects: dict[str, Any]
    until_decided: bool

    def options(self, cell: Cell) -> Options:
        varied = {key: self.objects.get(text, text) for key, text in cell.varied.items()}
        scale = varied.pop("loss_scale", self.settings["loss_scale"])
        if isinstance(scale, dict):
            scale = scale.get(cell.precision)
        elif not find_mode(cell.precision).default_scale:
            scale = None
        own = {"model": self.objects.get(cell.model, cell.model), "precision": cell.precision}
        own |= {"seed_everything": cell.seed, "loss_scale": scale}
        own |= {"batch_size": cell.batch_size} if cell.batch_size else {}
        own |= {"trainer.enable_progress_bar": False, "trainer.enable_checkpointing": False, "test_after_fit": False}
        return [*without(self.shared, [CALLBACKS]), *varied.items(), *own.items()]

    @property
    def callbacks(self) -> list[Any]:
        return last(self.shared, CALLBACKS, [])


def make_plan(command: str, options: Options) -> Plan:
    options = [("batch_size" if key == "data.batch_size" else key, value) for key, value in options]
    for key in ("resume", "ckpt_path"):
        require(last(options, key) is None, f"{command} trains from the start. To continue a study, repeat its --out.")
    options, varied = split_varied(command, options)
    names = Names()
    modes = [
        find_mode(name).name for name in several(options, "precision") or DEFAULT_PRECISIONS[: 1 if varied else None]
    ]
    labels = [f"{name} ({modes[:at].count(name) + 1})" if name in modes[:at] else name for at, name in enumerate(modes)]
    models = _models(options, names)
    sizes = dict.fromkeys(
        [number("batch_size", size, int, 1) for size in several(options, "batch_size") or ()] or [None]
    )
    kinds = dict.fromkeys((several(options, "kind") or KINDS) if command == "bench" else ["train"])
    for kind in kinds.keys() - set(KINDS):
        raise unknown("kind", kind, KINDS)
    texts = {key: list(dict.fromkeys(map(names.text, values))) for key, values in varied.items()}
    for scale in texts.get("loss_scale", ()):
        _loss_scale(scale, modes)
    repeats, until_decided = _repeats(command, options)
    count = math.prod(map(len, (labels, models, sizes, kinds, *texts.values()))) * repeats
    require(count <= _MOST_CELLS, f"That makes {count:,} runs, and a study can have {_MOST_CELLS:,}. Vary less.")
    variants = [dict(zip(texts, values, strict=True)) for values in itertools.product(*texts.values())]
    rivals = list(itertools.product(variants, zip(labels, modes, strict=True)))
    seed = number("seed_everything", last(options, "seed_everything", 0), int, 0)
    cells = [
        Cell(model, size, kind, label, mode, seed + repeat, variant)
        for repeat, model, size, kind in itertools.product(range(repeats), models, sizes, kinds)
        # Each repeat starts on another rival, so that drift favours none.
        for variant, (label, mode) in rivals[repeat % len(rivals) :] + rivals[: repeat % len(rivals)]
    ]
    shared = without(options, ["precision", "model", "batch_size", "loss_scale", "out", "seed_everything"])
    shared = without(shared, OWN_OPTIONS[command])
    settings = {
        "steps": number("steps", last(options, "steps"), int, 1),
        "seconds": number("seconds", last(options, "seconds"), float, 0.001),
        "metric": last(options, "metric"),
        "loss_scale": _loss_scale(last(options, "loss_scale"), modes),
        "options": shared,
    }
    settings = json.loads(json.dumps(settings, default=names.text))
    settings["source_files"] = names.digests([*models, str(last(settings["options"], "data")), *texts.get("data", ())])
    judging = {"goal": _goal(options), "tolerance": number("tolerance", last(options, "tolerance"), float, 0)}
    return Plan(command, cells, labels, settings, judging, shared, names.objects, until_decided)


def _models(options: Options, names: Names) -> list[str]:
    given = last(options, "model")
    listed = given if isinstance(given, list) else [] if given is None else [given]
    if all(isinstance(each, str | int | float) for each in listed):
        listed = several(options, "model") or ["simple_cnn"]
    return list(dict.fromkeys(map(names.text, listed)))


def _repeats(command: str, options: Options) -> tuple[int, bool]:
    """The most that may be run, and whether to stop once the verdict is firm."""
    given, most = last(options, "repeats"), number("max_repeats", last(options, "max_repeats"), int, FIRST_LOOK)
    until_decided = str(given).strip().lower() == "auto"
    require(command == "compare" or not until_decided, "--repeats auto applies to compare. Give bench a number.")
    require(until_decided or most is None, "--max_repeats applies to --repeats auto. Pass both, or --repeats alone.")
    usual = 5 if command == "compare" else 1
    repeats = (most or DEFAULT_MAX_REPEATS) if until_decided else number("repeats", given, int, 1) or usual
    require(repeats <= MOST_REPEATS, f"--{'max_' * until_decided}repeats can be at most {MOST_REPEATS}.")
    return repeats, until_decided


def _loss_scale(given: Any, precisions: list[str]) -> Any:
    if isinstance(given, dict):
        return {find_mode(name).name: read_loss_scale(scale) for name, scale in given.items()}
    scaled = any(find_mode(name).default_scale for name in precisions)
    require(given is None or scaled, "--loss_scale applies to 16-mixed and 16-master, and neither is in --precision.")
    require(not isinstance(given, list), "--loss_scale takes one value. To compare several, use --vary loss_scale.")
    return None if given is None else read_loss_scale(given)


def _goal(options: Options) -> str | None:
    """None leaves it to the name of the metric that is found."""
    goal, metric = last(options, "goal"), last(options, "metric")
    require(goal in (None, "max", "min"), f"--goal must be max or min, not '{goal}'.")
    require(isinstance(metric, str | None), "--metric takes one tag. Put quotes around one with spaces.")
    if goal is None and metric:
        goal = goal_of(metric)
        require(goal, f"Is a higher or a lower '{metric}' better? Pass --goal max or --goal min.")
    return goal
