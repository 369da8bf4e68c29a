"""Starting from a run folder or a checkpoint: its options, what may change, and putting its state back."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from harness.data.loader import ImageLoader
from harness.errors import InputError, require
from harness.internals.trainer import Position
from harness.notices import notice
from harness.precision.modes import find_mode
from harness.ranks import gather
from harness.run.checkpoints import read_checkpoint
from harness.run.config import Config
from harness.run.folder import CONFIG, LAST_CHECKPOINT
from harness.run.options import Options, from_mapping, last, read_yaml, single, without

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


class Continuation(Callback):
    """Keeps random state in checkpoints. Given one, it puts the Trainer exactly where that was saved."""

    def __init__(self, checkpoint: dict[str, Any] | None) -> None:
        require(
            not checkpoint or {"loops", "optimizer_states"} <= checkpoint.keys(),
            "This checkpoint holds weights only, so training cannot continue from it.",
        )
        self.position = Position.of(checkpoint) if checkpoint else None
        self._random_states = checkpoint.get("random_states", []) if checkpoint else []

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["random_states"] = gather(_random_state(trainer.strategy.root_device), trainer.world_size)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.position:
            devices = len(self._random_states) or trainer.world_size
            require(devices == trainer.world_size, f"This run must continue on {devices} device(s), as it began.")
            self.position.restore(trainer, lambda: self._restore_random_state(trainer))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.position:
            return
        self._restore_random_state(trainer)
        restorable = isinstance(trainer.train_dataloader, ImageLoader) or self.position.loader_states
        if self.position.batch and not restorable:
            notice(
                "The training loader cannot be restored, since it has no state_dict and load_state_dict. It starts "
                "over for the rest of this epoch, so some samples repeat and as many are skipped."
            )

    def _restore_random_state(self, trainer: Trainer) -> None:
        if not self._random_states:
            return
        state, device = self._random_states[trainer.global_rank], trainer.strategy.root_device
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], device)


def _random_state(device: torch.device) -> dict[str, Any]:
    numpy_state = tuple(part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state())
    state = {"python": random.getstate(), "numpy": numpy_state, "torch": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})
