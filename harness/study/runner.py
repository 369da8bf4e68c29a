"""Runs a plan's cells, each in a process of its own, saving results as they arrive."""

import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness.errors import HarnessError, InputError, Interrupted
from harness.progress import progress_bar
from harness.run.folder import locked
from harness.run.signals import Stop
from harness.study.plan import Cell, Plan
from harness.study.store import open_study, save_study

# Imported once by a server that never touches the GPU, and inherited by each cell that it forks.
_PRELOADED = ["harness.study.cell", "torch._dynamo", "torch.utils.tensorboard", "torchvision"]


def run_study(plan: Plan, folder: Path) -> dict[str, Any]:
    checked = _isolated("check", plan, None, folder, lambda text: None)
    if "machine" not in checked:
        raise HarnessError(f"The study could not start: {checked['message']}")
    with locked(folder):
        study = open_study(folder, plan, checked["machine"])
        save_study(folder, study)
        missing = [cell for cell in plan.cells if not any(map(cell.matches, study["cells"]))]
        with progress_bar(plan.command, len(plan.cells), len(plan.cells) - len(missing), "cell") as bar:
            for cell in missing:
                bar.set_postfix_str(f"{Path(cell.model).name} {cell.label}", refresh=sys.stderr.isatty())
                try:
                    result = _isolated(plan.command, plan, cell, folder, bar.set_postfix_str)
                except Stop as stop:
                    advice = f"Finished cells are saved in {folder}. Run the same command to continue."
                    raise Interrupted(stop.signum, advice) from None
                study["cells"].append({"cell": asdict(cell), **result})
                save_study(folder, study)
                bar.update()
            bar.set_postfix_str("", refresh=False)
    return study


def cell_path(plan: Plan, cell: Cell) -> Path:
    """Names a cell by precision and seed, under whichever other axes the study has."""
    parts = [
        Path(cell.model).name,
        cell.batch_size and f"batch_{cell.batch_size}",
        plan.command == "bench" and cell.kind,
    ]
    names = [*filter(None, parts), f"{cell.label}_seed_{cell.seed}"]
    return Path(*(re.sub(r"[^\w.-]+", "_", str(name)) for name in names))


def _isolated(job: str, plan: Plan, cell: Cell | None, folder: Path, show: Callable[[str], object]) -> dict[str, Any]:
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    context.set_forkserver_preload(_PRELOADED)
    run_folder = cell and folder / "runs" / cell_path(plan, cell)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(job, plan, cell, run_folder, sender))
    process.start()
    sender.close()
    try:
        message = _last_message(receiver, process, show)
        if isinstance(message, Stop | HarnessError):
            raise message
    except BaseException:
        process.kill()
        raise
    finally:
        process.join()
    if message is not None:
        return message
    code = process.exitcode
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    hint = ", as happens when the host runs out of memory" if code == -9 else ""
    return {"status": "crashed", "message": f"The process {cause}{hint}."}


def _last_message(receiver: Connection, process: Any, show: Callable[[str], object]) -> Any:
    """Text is progress; anything else is the outcome. A dead cell's workers may keep the pipe open."""
    with suppress(EOFError):
        while (alive := process.is_alive()) or receiver.poll():
            if receiver.poll(0.2 if alive else 0):
                if not isinstance(message := receiver.recv(), str):
                    return message
                show(message)
    return None


def _work(job: str, plan: Plan, cell: Cell | None, folder: Path | None, sender: Connection) -> None:
    # A cell's loaders should start their workers as they do under `fit`.
    multiprocessing.set_start_method(None, force=True)
    outcome: Any
    try:
        outcome = import_module("harness.study.cell").work(job, plan, cell, folder, sender.send)
    except Interrupted as error:
        outcome = Stop(error.exit_status - 128)
    except InputError as error:
        outcome = InputError(str(error))
    except Exception as error:
        details = traceback.format_exc()
        if job == "check":
            print(details, file=sys.stderr)
        summary = f"{type(error).__name__}: {error}".partition(os.linesep)[0]
        outcome = {"status": "crashed", "message": summary, "traceback": details}
    sender.send(outcome)
