"""What a study's other processes do. For a cell, every outcome but bad input is a result."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.cli.quiet import quieten
from harness.config.parser import Config
from harness.errors import Diverged, InputError, OutOfMemory, require
from harness.run.run import Run
from harness.study.bench import Bench
from harness.study.compare import Compare, MissingMetric
from harness.study.plan import Cell, Plan, cell_key
from harness.study.samples import built_in_description
from harness.study.sharing import SharedGpu
from harness.study.trial import needs_trial, try_out
from harness.tracking.record import machine

_KEPT = ("batch_size", "loss_scale", "optimizers", "environment", "replay", "notices", "bottleneck")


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
