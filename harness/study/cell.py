"""What a study's other processes do. For a cell, every outcome but bad input is a result."""

import difflib
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from harness.callbacks import nvml
from harness.cli.quiet import quieten
from harness.config.options import Options
from harness.config.parser import Config
from harness.data.interface import data_info
from harness.errors import Diverged, InputError, Interrupted, OutOfMemory, require
from harness.modules.classifier import Classifier
from harness.notices import notice
from harness.profiling.steps import Endless
from harness.run.run import Run
from harness.study.bench import Bench
from harness.study.compare import Compare, MissingMetric, can_test, find_metric
from harness.study.inputs import built_in_description, probed_fingerprint
from harness.study.plan import Cell, Plan, cell_key
from harness.tracking.record import machine

_KEPT = ("batch_size", "loss_scale", "optimizers", "environment", "replay", "notices", "bottleneck")
_BRIEF = {"min_steps": None, "min_epochs": None, "limit_test_batches": 1, "logger": False}


def measure(plan: Plan, cell: Cell, folder: Path, tell: Callable[[str], None]) -> dict[str, Any]:
    quieten(show_notices=False)
    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted attempt left
    measurer = Bench(plan, cell, tell) if plan.command == "bench" else Compare(plan, cell)
    outcome: dict[str, Any] = {"status": "finished", "message": None}
    run = None
    try:
        run = Run("fit", measurer.options, [*measurer.observers, SharedGpu()], plan.callbacks)
        outcome |= measurer.measure(run, folder)
    except MissingMetric:
        raise
    except (Diverged, OutOfMemory, InputError) as error:
        names = {Diverged: "diverged", OutOfMemory: "out_of_memory"}
        outcome = {"status": names.get(type(error), "unsupported"), "message": str(error)}
    if run:
        outcome["data"] = built_in_description(run.data) | outcome.get("data", {})
    return outcome | {key: run.summary[key] for key in _KEPT if run and run.summary}


def check(plan: Plan, tell: Callable[[str], None]) -> dict[str, Any]:
    """Finds bad input before any cell runs, fills the data cache, and takes the data's fingerprints."""
    quieten(show_notices=False)
    largest_first = sorted(plan.cells, key=lambda cell: -(cell.batch_size or 0))
    fingerprints: dict[str, str | None] = {}
    for cell in {(cell.model, cell_key(cell.varied)): cell for cell in largest_first}.values():
        options = plan.options(cell)
        Config("fit", options)
        options += [("precision", "32"), ("loss_scale", None), ("seed_everything", 0)]
        run = Run("fit", options)
        require(run.trainer.world_size == 1, f"{plan.command} measures one device. Drop --trainer.devices.")
        if cell.data_key not in fingerprints:
            tried = try_out(plan, options) if plan.command == "compare" and needs_trial(plan, run) else None
            fingerprints[cell.data_key] = built_in_description(run.data).get("fingerprint", tried)
    environment = machine(run.trainer)
    return {
        "machine": {key: environment[key] for key in ("device", "driver", "versions")},
        "fingerprints": fingerprints,
    }


class SharedGpu(Callback):
    def _look(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.device.type == "cuda" and (nvml.Card(pl_module.device).processes() or 0) > 1:
            notice("Another process had this GPU open. If it was busy, the timings are wrong. Rerun with a new --out.")

    on_train_start = on_train_end = _look


class _OneBatch(Endless):
    """The run keeps its length, which its schedules are built from."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop = True


def needs_trial(plan: Plan, run: Run) -> bool:
    if type(run.module) is not Classifier:
        return True
    splits = [split for split in ("test", "val") if data_info(run.data).has_labelled(split)]
    known = [f"{split}/{name}" for split in splits for name in ("acc", "loss")]
    return not splits or plan.settings["metric"] not in (None, *known)


def try_out(plan: Plan, options: Options) -> str | None:
    """Refuses a misspelt metric. Returns the data's fingerprint. Any failure is left to the cells."""
    with TemporaryDirectory() as scratch:
        brief = [(f"trainer.{key}", value) for key, value in (_BRIEF | {"default_root_dir": scratch}).items()]
        try:
            run = Run(
                "fit", [*options, *brief, ("cuda_graph", False), ("compile", False)], [_OneBatch()], plan.callbacks
            )
            run.trainer.limit_val_batches = int(bool(run.trainer.limit_val_batches))
            tags = run.execute(write=False, then=lambda: run.evaluate("test") if can_test(run) else None)["metrics"]
            fingerprint = probed_fingerprint(run.trainer)
        except Interrupted:
            raise
        except Exception:
            return None
    _question_metric(plan.settings["metric"], list(tags))
    return fingerprint


def _question_metric(metric: str | None, tags: list[str]) -> None:
    """Some metrics are logged only late, so the first run decides, unless this is a misspelling of one that is."""
    try:
        find_metric(metric, tags)
    except MissingMetric as missing:
        same_numbers = [tag for tag in tags if re.findall(r"\d+", tag) == re.findall(r"\d+", metric or "")]
        if difflib.get_close_matches(metric or "", same_numbers, cutoff=0.85):
            raise
        print(f"Note: Unless that changes later in its first run, the study will stop. {missing}", file=sys.stderr)
