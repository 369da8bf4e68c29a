"""What a study's other processes do. For a cell, every outcome but bad input is a result."""

import difflib
import math
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from harness.callbacks import nvml
from harness.config.options import Options
from harness.config.parser import Config
from harness.data.interface import data_info
from harness.errors import Diverged, InputError, Interrupted, OutOfMemory, require
from harness.notices import notice
from harness.profiling.steps import Endless, endless
from harness.report.stats.rows import varied_text
from harness.run.run import Run
from harness.study.bench import Bench
from harness.study.compare import Compare, MissingMetric, can_test, find_metric
from harness.study.identity import Inputs, file_digest
from harness.study.inputs import built_in_description, fed_samples, probed_fingerprint, watch_files, weights_digest
from harness.study.plan import Cell, Plan, cell_key
from harness.tracking.quiet import quieten
from harness.tracking.record import machine

_KEPT = ("batch_size", "loss_scale", "optimizers", "micro_batch", "environment", "replay", "notices", "bottleneck")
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
    """Finds bad input before any cell runs, fills the data cache, and records what the runs will be given."""
    quieten(show_notices=False)
    largest_first = sorted(plan.cells, key=lambda cell: -(cell.batch_size or 0))
    fingerprints: dict[str, str | None] = {}
    inputs: Inputs = {}
    for cell in {(cell.model, cell_key(cell.varied)): cell for cell in largest_first}.values():
        files_read, options = watch_files(), plan.options(cell)
        Config("fit", options)
        options += [("precision", "32"), ("loss_scale", None), ("seed_everything", 0)]
        run = Run("fit", options)
        require(run.trainer.world_size == 1, f"{plan.command} measures one device. Drop --trainer.devices.")
        weights, fingerprint = weights_digest(run.module), built_in_description(run.data).get("fingerprint")
        trial = Trial(plan, options) if _needs_trial(plan, run) else None
        inputs |= files_read()
        if initial := run.origin.initial:
            inputs[str(initial.path.absolute())] = file_digest(initial.path) or ""
        given = {"the first weights": weights} if not trial or trial.weights == weights else {}
        if trial and trial.trainer and not fingerprint and cell.data_key not in fingerprints:
            with suppress(Exception):  # a sample that cannot be read is left to the cells
                fingerprint = probed_fingerprint(trial.trainer)
                given |= fed_samples(trial.trainer, _batches_of_a_run(plan, trial.trainer))
        fingerprints.setdefault(cell.data_key, fingerprint)
        about = cell.model + f" with {varied_text(cell.varied)}" * bool(cell.varied)
        inputs |= {f"{what} of {about}": contents for what, contents in given.items()}
    machine_used = {key: machine(run.trainer)[key] for key in ("device", "driver", "versions")}
    return {"machine": machine_used, "fingerprints": fingerprints, "inputs": inputs}


def _batches_of_a_run(plan: Plan, trainer: Trainer) -> float:
    if plan.command == "bench":
        return 0
    steps = plan.settings["steps"] or (trainer.max_steps if trainer.max_steps > 0 else math.inf)
    limit = trainer.limit_train_batches
    return min(steps * trainer.accumulate_grad_batches, limit if isinstance(limit, int) else math.inf)


class SharedGpu(Callback):
    def _look(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.device.type == "cuda" and (nvml.Card(pl_module.device).processes() or 0) > 1:
            notice("Another process had this GPU open. If it was busy, the timings are wrong. Rerun with a new --out.")

    on_train_start = on_train_end = _look


class _OneBatch(Endless):
    """The run keeps its length, which its schedules are built from."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop = True


def _needs_trial(plan: Plan, run: Run) -> bool:
    """Whether any of it is the user's code, or the metric is one that it may not log."""
    splits = [split for split in ("test", "val") if data_info(run.data).has_labelled(split)]
    if not run.config.model_choice.built_in or not splits:
        return True
    return plan.settings["metric"] not in (None, *(f"{split}/loss" for split in splits))


class Trial:
    """One step and one batch of each evaluation. It refuses a misspelt metric, and leaves failures to the cells."""

    weights: str | None = None
    trainer: Trainer | None = None

    def __init__(self, plan: Plan, options: Options) -> None:
        comparing = plan.command == "compare"
        with TemporaryDirectory() as scratch:
            brief = [(f"trainer.{key}", value) for key, value in (_BRIEF | {"default_root_dir": scratch}).items()]
            options = [*(options if comparing else endless(options)), *brief, ("cuda_graph", False), ("compile", False)]
            try:
                run = Run("fit", options, [_OneBatch()], plan.callbacks)
                self.weights = weights_digest(run.module)
                run.trainer.limit_val_batches = int(bool(run.trainer.limit_val_batches))
                run.execute(write=False, then=lambda: run.evaluate("test") if comparing and can_test(run) else None)
            except Interrupted:
                raise
            except Exception:
                return
        self.trainer = run.trainer
        if comparing:
            _question_metric(plan.settings["metric"], list(run.summary["metrics"]))


def _question_metric(metric: str | None, tags: list[str]) -> None:
    """Some metrics are logged only late, so the first run decides, unless this is a misspelling of one that is."""
    try:
        find_metric(metric, tags)
    except MissingMetric as missing:
        same_numbers = [tag for tag in tags if re.findall(r"\d+", tag) == re.findall(r"\d+", metric or "")]
        if difflib.get_close_matches(metric or "", same_numbers, cutoff=0.85):
            raise
        print(f"Note: Unless that changes later in its first run, the study will stop. {missing}", file=sys.stderr)
