"""Training and predicting each fold that is still missing."""

import gc
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from harness.cluster.launch import layout
from harness.config.classes import find_data
from harness.config.options import Options, from_mapping, last, number, without
from harness.config.yaml_text import dump_yaml
from harness.data.module import ImageData
from harness.errors import HarnessError, Interrupted, require
from harness.export.table import TABLE
from harness.files import write_json, write_text
from harness.report.results import RESULTS, read_document
from harness.run.folder import CONFIG, locked, read_summary
from harness.run.run import Run
from harness.study.identity import changed_input, file_digest
from harness.user_code import owner_of

FORMAT = 1
DEFAULT_FOLDS = 5
FINAL_CONFIG = "final.yaml"
_ALONE_AND_QUIET = [("trainer.devices", 1), ("trainer.logger", False), ("trainer.enable_progress_bar", False)]
_MAY_CHANGE = ("data.fold", "data.num_workers", "data.resident_mib", "name", "trainer.enable_progress_bar")


def fold_folder(folder: Path, fold: int) -> Path:
    return folder / f"fold_{fold}"


def run_folds(options: Options, folder: Path, announce: Callable[[Run], None]) -> dict[str, Any]:
    """Returns what results.json says of how the folds were made. `announce` gets each fold before it trains."""
    for name in ("resume", "ckpt_path", "data.fold"):
        require(last(options, name) is None, f"crossval takes no --{name}. To continue, give the same command again.")
    require(not layout(), "crossval starts its own processes. Run it once, with --trainer.devices for several GPUs.")
    data = last(options, "data")
    require(
        data and find_data(data).built_in,
        "crossval divides the images of --data: a folder, a table or cifar10. With your own data, `fit` each fold.",
    )
    folds = number("data.folds", last(options, "data.folds", DEFAULT_FOLDS), int, 2)
    label, options = last(options, "name"), without(options, ["out"])
    with ExitStack() as held:
        for fold in range(folds):
            name = " ".join(filter(None, (label, f"fold {fold}")))
            run = Run("fit", [*options, ("data.folds", folds), ("data.fold", fold), ("name", name)])
            if fold == 0:  # a request that is refused leaves nothing behind
                held.enter_context(locked(folder))
            record, place = _checked_record(run, folder), fold_folder(folder, fold)
            write_text(folder / FINAL_CONFIG, dump_yaml(_without_folds(run.config.document)))
            if read_summary(place).get("status") != "finished":
                announce(run)
                _train(run, place)
            del run
            gc.collect()  # the next fold sizes its data by the free memory
            torch.cuda.empty_cache()
            if not (place / "predicted" / TABLE).exists():
                Run("predict", [("resume", str(place)), *_ALONE_AND_QUIET]).execute(place / "predicted")
    return record | {"folds": folds}


def _checked_record(run: Run, folder: Path) -> dict[str, Any]:
    """Folds of other settings, code or data are never pooled."""
    assert isinstance(run.data, ImageData)
    given = without(from_mapping(run.config.document, "fit", folder), _MAY_CHANGE)
    modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    files = [file for file in modules if isinstance(file, str) and owner_of(file) == "user"]
    inputs = {str(Path(file).absolute()): digest for file in files if (digest := file_digest(file))}
    inputs["The data"] = run.data.dataset.fingerprint
    record = {"format": FORMAT, "command": "crossval", "options": {key: str(value) for key, value in given}}
    if not (folder / RESULTS).exists():
        require(not list(folder.glob("[!.]*")), f"{folder} holds other files. Choose a new or empty folder as --out.")
        write_json(folder / RESULTS, record | {"inputs": inputs})
    stored, advice = read_document(folder / RESULTS, FORMAT), "Put that back to continue, or choose another --out."
    require(stored.get("command") == "crossval", f"{folder} holds other results. Choose another --out.")
    for key, value in given:
        then = stored["options"].get(key, str(value))
        require(then == str(value), f"The folds in {folder} began with --{key} {then}, not {value}. {advice}")
    changed = changed_input(stored["inputs"], inputs)
    require(not changed, f"{changed} has changed since the folds in {folder} began. {advice}")
    return record | {"inputs": stored["inputs"]}


def _without_folds(document: dict[str, Any]) -> dict[str, Any]:
    """The same run, for a model that trains on the images of all folds."""
    arguments = document["data"]["init_args"] | {"folds": None, "fold": None}
    return document | {"name": None, "data": document["data"] | {"init_args": arguments}}


def _train(run: Run, place: Path) -> None:
    begun = (place / CONFIG).exists()
    if not begun:
        write_text(place / CONFIG, dump_yaml(run.config.document))
    if run.trainer.world_size > 1:
        _train_in_processes(place)
    elif begun:
        Run("fit", [("resume", str(place))]).execute()
    else:
        run.execute(place)


def _train_in_processes(place: Path) -> None:
    """Lightning starts the other ranks by repeating the command, which must therefore be a plain `fit`."""
    with subprocess.Popen([sys.executable, "-m", "harness", "fit", "--resume", str(place)]) as process:
        try:
            status = process.wait()
        except BaseException as stop:
            if getattr(stop, "signum", signal.SIGINT) != signal.SIGINT:  # the terminal has sent that one to both
                process.terminate()
            process.wait()
            raise
    if status - 128 in (signal.SIGINT, signal.SIGTERM):
        raise Interrupted(status - 128)
    if status:
        raise HarnessError(f"The run in {place} ended with status {status}.")
