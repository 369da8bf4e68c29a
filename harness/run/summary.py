"""How a run went: summary.json, its name and row in TensorBoard, and failures that are not bugs as short messages."""

import re
import signal
import traceback
from typing import Any

import fsspec
import jsonargparse
import lightning
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from harness.config.parser import Config
from harness.data.interface import data_info
from harness.errors import HarnessError, InputError, Interrupted, OutOfMemory, users_frames
from harness.memory.advice import is_out_of_memory
from harness.trainer import Trainer

_CHECKING = tuple(package.__path__[0] for package in (lightning, fsspec, jsonargparse))


def summarise(config: Config, trainer: Trainer, data: object, error: BaseException | None) -> dict[str, Any]:
    """The Trainer's summary, with what only the run knows."""
    summary, info = trainer.summary, data_info(data)
    about = info.describe()
    return summary | {
        "name": config.settings.name,
        "command": config.command,
        "status": getattr(error, "run_status", "failed") if error else "finished",
        "error": str(error) if error else None,
        "signal": signal.Signals(error.exit_status - 128).name if isinstance(error, Interrupted) else None,
        "model": config.model_choice.name,
        "data": {"source": config.data_choice and config.data_choice.name}
        | (about and about | {"resident_mib": info.resident_mib}),
        "batch_size": trainer.redealing.batch_size or config.batch_size,
    }


def run_label(config: Config) -> str:
    choice = config.model_choice
    model = re.split(r"[:/\\]" if choice.built_in else r"[:.]", choice.name)[-1]
    label = config.settings.name or f"{model}_{config.mode.name}"
    return label if config.command == "fit" else f"{label}_{config.command}"


def hyperparameters(config: Config, summary: dict[str, Any]) -> dict[str, Any]:
    model = {f"model.{name}": value for name, value in config.document["model"]["init_args"].items()}
    environment = {name: summary["environment"][name] for name in ("device", "cuda_graph", "compile")}
    main = {name: summary[name] for name in ("name", "precision", "model", "batch_size")}
    return (
        config.trainer_options | main | {"data": summary["data"]["source"], "seed": config.seed} | environment | model
    )


def explained(error: BaseException, config: Config, batch_size: int | None = None) -> BaseException:
    """Any other error comes back as it is, to keep its traceback. `batch_size` is a device's, if it has changed."""
    if isinstance(error, SIGTERMException):
        return Interrupted(15)
    if _is_complaint(error):
        return InputError(" ".join(str(error).split()))
    if is_out_of_memory(error):
        size = batch_size or config.batch_size
        advice = getattr(error, "__notes__", ["The model or its data did not fit the host."])
        return OutOfMemory(
            f"Out of memory in {config.mode.name}{f' at batch size {size}' if size else ''}. {advice[-1]}"
        )
    return error


def _is_complaint(error: BaseException) -> bool:
    """Whether Lightning, its parser or fsspec objects to how it was set up, with none of the user's code on the way."""
    if isinstance(error, HarnessError) or users_frames(error):
        return False
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    deliberate = any(
        (frame.line or "").startswith("raise ") and frame.filename.startswith(_CHECKING) for frame in frames
    )
    kinds = ValueError | TypeError | RuntimeError | ImportError
    return isinstance(error, MisconfigurationException) or (deliberate and isinstance(error, kinds))
