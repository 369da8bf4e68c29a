"""What a cell's process does. Every outcome but bad input is a result."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.config.parser import Config
from harness.errors import Diverged, InputError, OutOfMemory, require
from harness.run.quiet import quieten
from harness.run.run import Run
from harness.study.bench import Bench
from harness.study.compare import Compare, MissingMetric
from harness.study.plan import Cell, Plan
from harness.study.sharing import SharedGpu


def work(job: str, plan: Plan, cell: Cell | None, folder: Path | None, tell: Callable[[str], None]) -> dict[str, Any]:
    quieten(show_notices=False)
    if job == "check":
        return _check(plan)
    assert cell is not None and folder is not None
    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted attempt left
    measurer = Bench(plan, cell, tell) if job == "bench" else Compare(plan, cell)
    outcome: dict[str, Any] = {"status": "finished", "message": None}
    run = None
    try:
        run = Run("fit", plan.options(cell) + measurer.options, [*measurer.observers, SharedGpu()])
        outcome |= measurer.measure(run, folder)
    except MissingMetric:
        raise
    except (Diverged, OutOfMemory, InputError) as error:
        names = {Diverged: "diverged", OutOfMemory: "out_of_memory"}
        outcome = {"status": names.get(type(error), "unsupported"), "message": str(error)}
    kept = ("batch_size", "loss_scale", "optimizers", "environment", "notices", "bottleneck")
    return outcome | {key: run.summary[key] for key in kept if run and run.summary}


def _check(plan: Plan) -> dict[str, Any]:
    """Finds bad input before any cell runs, and fills the data cache."""
    firsts = {cell.model: cell for cell in sorted(plan.cells, key=lambda cell: -(cell.batch_size or 0))}
    for cell in firsts.values():
        options = plan.options(cell)
        Config("fit", options)
        options += [("precision", "32"), ("loss_scale", None)]
        run = Run("fit", options)
        require(run.trainer.world_size == 1, f"{plan.command} measures one device. Drop --trainer.devices.")
    environment = run.speed.environment(run.trainer)
    return {"machine": {key: environment[key] for key in ("device", "driver", "versions")}}
