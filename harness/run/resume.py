"""Starting from a run folder or a checkpoint: its options, and what may change."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from harness.config.options import Options, from_mapping, last, read_yaml, single, without
from harness.config.parser import Config
from harness.errors import InputError, require
from harness.internals.loops import Position
from harness.notices import notice
from harness.precision.modes import find_mode
from harness.run.checkpoints import read_checkpoint
from harness.run.folder import CONFIG, LAST_CHECKPOINT

_TRAINING_ONLY = ("cuda_graph", "compile", "loss_scale", "test_after_fit")
# Whatever else is in the model or the data would make the run's history untrue.
_MAY_CHANGE = (
    "data",
    "data.num_workers",
    "data.resident_mib",
    "data.download_dir",
    "data.skip_corrupt",
    "model.num_workers",
)
_FIXED_IN_TRAINER = ("accumulate_grad_batches", "limit_train_batches", "overfit_batches")


@dataclass(frozen=True)
class Origin:
    """What a run starts from. A folder without a checkpoint was stopped before its first save."""

    folder: Path | None = None
    path: Path | None = None
    checkpoint: dict[str, Any] | None = None

    @property
    def stored(self) -> dict[str, Any]:
        """The harness's part of the checkpoint; empty for one of stock Lightning."""
        return (self.checkpoint or {}).get("harness", {})


def find_origin(command: str, options: Options) -> tuple[Origin, Options]:
    """The origin, and the options with its stored ones before them."""
    resume, given = single(options, "resume"), single(options, "ckpt_path")
    require(not (resume and given), "Give --resume or --ckpt_path, not both.")
    folder = Path(resume).expanduser() if resume else None
    path = Path(given).expanduser() if given else None
    if folder is not None:
        require((folder / CONFIG).is_file(), f"{folder} is not a run folder. Give one like lightning_logs/version_0.")
        path = folder / LAST_CHECKPOINT
        if command == "fit" and not path.exists():
            notice(f"{folder} has no checkpoint yet, so training starts from the beginning.")
            path = None
    trusted = str(last(options, "weights_only")).lower() == "false"
    origin = Origin(folder, path, read_checkpoint(path, weights_only=not trusted) if path else None)
    document = read_yaml(folder / CONFIG) if folder else origin.stored.get("config", {})
    stored = from_mapping(document, command, folder / CONFIG if folder else path)
    if command != "fit":
        kept = ("trainer.default_root_dir",)
        stored = [(key, value) for key, value in stored if not key.startswith("trainer.") or key in kept]
        stored = without(stored, _TRAINING_ONLY)
    if (precision := single(options, "precision")) and find_mode(precision).name != last(stored, "precision"):
        stored = without(stored, ["loss_scale"])
    if command != "fit" and last(options, "data") not in (None, "synthetic"):
        stored = without(stored, ["data.samples"])
    return origin, stored + options


def check_changes(origin: Origin, config: Config) -> None:
    """Says which settings differ from the checkpoint's, and refuses those that cannot."""
    if not origin.stored:
        return
    old, new = (dict(from_mapping(document, "fit", "")) for document in (origin.stored["config"], config.document))
    changeable = (*_MAY_CHANGE, "model.lr") if config.model_choice.built_in or config.wraps_network else _MAY_CHANGE
    for key in (key for key in new if key in old and old[key] != new[key]):
        moved = key == "model" and Path(old[key]).name == Path(new[key]).name
        fixed = key.partition(".")[0] in ("model", "data", "seed_everything") and key not in changeable and not moved
        if fixed or key.removeprefix("trainer.") in _FIXED_IN_TRAINER:
            raise InputError(
                f"{key} cannot change from {old[key]} to {new[key]} within a run. Start a new run for that."
            )
        source = "the fp32 masters" if find_mode(old["precision"]).masters else "the saved weights"
        detail = f", converting from {source}" if key == "precision" else ""
        notice(f"Continuing with {key} changed from {old[key]} to {new[key]}{detail}.")


def check_weights_fit(origin: Origin, module: LightningModule, model_name: str) -> None:
    if origin.checkpoint is None or is_overridden("on_load_checkpoint", module) or not module.strict_loading:
        return
    saved = origin.checkpoint["state_dict"]
    for name, tensor in module.state_dict().items():
        fits = name in saved and (
            torch.nn.parameter.is_lazy(tensor) or getattr(saved[name], "shape", None) == getattr(tensor, "shape", None)
        )
        require(fits, f"{origin.path} does not fit {model_name}: '{name}' differs. Check --model.")


def check_work_left(origin: Origin, position: Position, trainer: Trainer, given: dict[str, Any]) -> None:
    """Resuming a finished run as it stands is harmless. Asking it for a length that it has passed is refused."""
    before = origin.stored.get("config", {}).get("trainer", {})
    asked = any(before.get(key) != given[key] for key in ("max_steps", "max_epochs"))
    for name, done in (("max_steps", position.global_step), ("max_epochs", position.epoch)):
        limit = getattr(trainer, name)
        if limit not in (None, -1) and done >= limit:
            message = f"The run has reached trainer.{name}={limit}. Raise --trainer.{name} to train further."
            require(not asked, message)
            notice(message)
