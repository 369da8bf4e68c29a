"""What a run starts from, the options stored with that, and which of them may change when it is continued."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from harness.checkpoint.migrations import average_decay
from harness.checkpoint.storage import read_checkpoint
from harness.checkpoint.weight_files import WeightFile, read_weights
from harness.config.arguments import SHORT_FLAGS, Settings
from harness.config.imports import announcing
from harness.config.options import Options, from_mapping, last, path_in, single, without
from harness.config.parser import Config
from harness.config.yaml_text import read_yaml
from harness.errors import InputError, require
from harness.internals.loops import Position
from harness.notices import notice
from harness.precision.modes import find_mode
from harness.run.folder import CONFIG, LAST_CHECKPOINT, kept_checkpoint, pasteable, read_summary, revision
from harness.trainer import TRAINING_OPTIONS

_TRAINING_ONLY = (*TRAINING_OPTIONS, *Settings.TRAINING_ONLY, "data.transform")
# Whatever else is in the model or the data would make the run's history untrue.
_MAY_CHANGE = (
    "data",
    "data.num_workers",
    "data.resident_mib",
    "data.download_dir",
    "data.skip_corrupt",
    "model.num_workers",
)
_FIXED = ("model", "data", "seed_everything", "init_from")
_FIXED_IN_TRAINER = ("accumulate_grad_batches", "limit_train_batches", "overfit_batches")
_LENGTH = ("trainer.max_steps", "trainer.max_epochs")
_STOPPING = ("trainer.max_time", "trainer.min_steps", "trainer.min_epochs", "trainer.callbacks", "monitor", "patience")


class Origin:
    """Reads what the user's options name. A folder without a checkpoint was stopped before its first save.

    Attributes:
        options: The stored ones that still apply, and then the user's.
        stored: The harness's part of the checkpoint; empty for one of stock Lightning.
        initial: The weights of --init_from.
        initial_data: A description of the images that those were trained on.
        data_given: The user's own options name the data.
        summary: The folder's, if it has one.
        revision: Of the folder's files, from before they were read.
    """

    def __init__(self, command: str, given: Options) -> None:
        folder, path = path_in(given, "resume"), path_in(given, "ckpt_path")
        require(not (folder and path), "Give --resume or --ckpt_path, not both.")
        self.command, self.revision = command, folder and revision(folder)
        document, path = _read_folder(folder, command) if folder else ({}, path)
        trusted = str(last(given, "weights_only")).lower() == "false"
        self.folder, self.path = folder, path
        self.checkpoint = read_checkpoint(path, weights_only=not trusted) if path else None
        self.stored: dict[str, Any] = (self.checkpoint or {}).get("harness", {})
        self.summary = read_summary(folder) if folder else {}
        stored = from_mapping(document or self.stored.get("config", {}), command, folder / CONFIG if folder else path)
        stored = _still_applying(stored, command, given)
        if self.stored.get("redealt_batch_size"):
            stored, given = self._with_first_batch_size(stored, given)
        self._distrusted = None  # with the model given, stored options may name no code
        if command != "fit" and stored and last(given, "model"):
            stored = self._distrusted = _without_code(stored, given)
        if command != "fit" and self.checkpoint:
            _say_which_weights(self.checkpoint, path, folder)
        self.options, self.data_given = stored + given, last(given, "data") is not None
        initial = path_in(self.options, "init_from")
        require(
            not (initial and self.checkpoint and command == "fit") or last(stored, "init_from"),
            "--init_from starts a new run, so it cannot go with --resume or --ckpt_path. Drop one.",
        )
        self.initial = _initial_weights(initial) if initial and not self.checkpoint else None
        self.initial_data = self.initial.data if self.initial else None

    def _with_first_batch_size(self, stored: Options, given: Options) -> tuple[Options, Options]:
        """config.yaml has what each device now takes. The code gets what it always did: it may use that elsewhere."""
        keys = ("batch_size", *SHORT_FLAGS["batch_size"])
        first = dict(from_mapping(self.stored["config"], self.command, self.path))
        stored = [(key, first.get(key, value) if key in keys else value) for key, value in stored]
        repeated = [(key, str(self.stored["redealt_batch_size"])) for key in keys if self.command == "fit"]
        return stored, [(key, value) for key, value in given if (key, str(value)) not in repeated]

    def to_load(self, training: bool) -> dict[str, Any] | None:
        """What the Trainer is given. A run restores its own position from stock Lightning's checkpoints too."""
        if self.checkpoint is None:
            return None
        if training:
            return {"random_states": []} | self.checkpoint
        return {key: value for key, value in self.checkpoint.items() if key not in ("loops", "callbacks")}

    def configure(self, options: Options | None = None) -> Config:
        with self.naming_imports():
            return Config(self.command, options or self.options, self._distrusted)

    def naming_imports(self) -> AbstractContextManager[None]:
        """Meanwhile, code that stored options may have named is announced before it runs."""
        named_by_file = self._distrusted is None and (self.folder or self.stored.get("config"))
        return announcing(self.folder or self.path) if named_by_file else nullcontext()


def _read_folder(folder: Path, command: str) -> tuple[dict[str, Any], Path | None]:
    """Its config, and the checkpoint that this command takes from it."""
    require(folder.exists(), f"{folder} does not exist. Give --resume the folder that fit named.")
    require(not folder.is_file(), f"{folder} is not a run folder. Give a checkpoint with --ckpt_path.")
    require((folder / CONFIG).is_file(), f"{folder} is not a run folder. Give one like lightning_logs/version_0.")
    document = read_yaml(folder / CONFIG, as_typed=True)
    if command == "fit" and not (folder / LAST_CHECKPOINT).exists():
        notice(f"{folder} has no checkpoint yet, so training starts from the beginning.")
        return document, None
    return document, folder / LAST_CHECKPOINT if command == "fit" else kept_checkpoint(folder, document)


def _initial_weights(path: Path) -> WeightFile:
    return read_weights(kept_checkpoint(path, read_yaml(path / CONFIG)) if (path / CONFIG).is_file() else path)


def _still_applying(stored: Options, command: str, given: Options) -> Options:
    if command != "fit":
        kept, data, before = ("trainer.default_root_dir",), last(given, "data"), last(stored, "data")
        stored = [(key, value) for key, value in stored if not key.startswith("trainer.") or key in kept]
        stored = without(stored, _TRAINING_ONLY)
        if data not in (None, "synthetic"):
            stored = without(stored, ["data.samples"])
        if data and _data_class(data) != _data_class(before):
            stored = [(key, value) for key, value in stored if not key.startswith("data.")]
        if data and Path(str(data)).name != Path(str(before)).name:
            stored = without(stored, ["data.image_folder"])  # another table's 1.jpg may be another picture
    if (precision := single(given, "precision")) and find_mode(precision).name != last(stored, "precision"):
        stored = without(stored, ["loss_scale"])
    return stored


def _data_class(name: Any) -> str | None:
    """The name of a user's DataModule, wherever its file has moved. None for the harness's own data."""
    text = str(name)
    if ".py:" not in text and ("/" in text or Path(text).expanduser().exists()):
        return None
    return text.replace(":", ".").rpartition(".")[2] if "." in text or ":" in text else None


def _without_code(stored: Options, given: Options) -> Options:
    """Drops what the user has replaced, and the code that only training would call."""
    unused = ["import_path", *(key for key, _ in given)]
    if any("." in str(last(stored, key)) for key in ("optimizer", "model.optimizer")):
        unused += ["optimizer", "model.optimizer", "model.optimizer_args"]
    return without(stored, unused)


def _say_which_weights(checkpoint: dict[str, Any], path: Path | None, folder: Path | None) -> None:
    if folder and path != folder / LAST_CHECKPOINT and (best := checkpoint.get("harness", {}).get("best")):
        notice(
            f"Using the best weights, from step {best['step']:,} ({best['monitor']} {best['value']:.4g}). "
            f"For the last ones, pass --ckpt_path {pasteable(folder / LAST_CHECKPOINT)}."
        )
    if decay := average_decay(checkpoint):
        notice(f"The weights are a moving average, with the decay {decay}.")


def check_weights_fit(origin: Origin, module: LightningModule, model_name: str) -> None:
    if origin.checkpoint is None or is_overridden("on_load_checkpoint", module) or not module.strict_loading:
        return
    saved = origin.checkpoint["state_dict"]
    for name, tensor in module.state_dict().items():
        fits = name in saved and (
            torch.nn.parameter.is_lazy(tensor) or getattr(saved[name], "shape", None) == getattr(tensor, "shape", None)
        )
        require(fits, f"{origin.path} does not fit {model_name}: '{name}' differs. Check --model.")


def changed_settings(origin: Origin, config: Config) -> dict[str, tuple[Any, Any]]:
    """Each with its value in the checkpoint and its value now."""
    if not origin.stored:
        return {}
    old, new = (dict(from_mapping(document, "fit", "")) for document in (origin.stored["config"], config.document))
    old = config.defaults | old  # for options that an earlier release did not have
    return {key: (old[key], new[key]) for key in new if key in old and not _same(old[key], new[key])}


def _same(old: Any, new: Any) -> bool:
    """A default that the checkpoint's config leaves out is no change."""
    if isinstance(old, dict) and isinstance(new, dict) and "class_path" in old:
        arguments = [each.get("init_args") or {} for each in (old, new)]
        shared = arguments[0].keys() & arguments[1].keys()
        return old["class_path"] == new.get("class_path") and all(
            _same(arguments[0][name], arguments[1][name]) for name in shared
        )
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    return old == new


def check_changes(origin: Origin, config: Config) -> None:
    """Says which settings differ from the checkpoint's, and refuses those that cannot."""
    changeable = (*_MAY_CHANGE, "model.lr") if config.model_choice.built_in or config.wraps_network else _MAY_CHANGE
    for key, (old, new) in changed_settings(origin, config).items():
        moved = key in ("model", "data.transform", "init_from") and Path(str(old)).name == Path(str(new)).name
        fixed = key.partition(".")[0] in _FIXED and key not in changeable and not moved
        if fixed or key.removeprefix("trainer.") in _FIXED_IN_TRAINER:
            raise InputError(f"{key} cannot change from {old} to {new} within a run. Start a new run for that.")
        source = "the fp32 masters" if key == "precision" and find_mode(old).masters else "the saved weights"
        detail = f", converting from {source}" if key == "precision" else ""
        notice(f"Continuing with {key} changed from {old} to {new}{detail}.")


def has_work_left(origin: Origin, config: Config, position: Position, trainer: Trainer) -> bool:
    """Resuming a finished run as it stands is harmless. Asking it for a length that it has passed is refused."""
    changed = changed_settings(origin, config).keys()
    finished = origin.summary.get("status") == "finished"
    ended = finished or origin.stored.get("stopped_early")
    limits = (("max_steps", position.global_step), ("max_epochs", position.epoch))
    reached = [name for name, done in limits if (limit := getattr(trainer, name)) not in (None, -1) and done >= limit]
    for name in reached:
        message = (
            f"The run has reached trainer.{name}={getattr(trainer, name)}. Raise --trainer.{name} to train further."
        )
        require(origin.stored and changed.isdisjoint(_LENGTH), message)
        notice(f"Nothing left to do. {message}" if finished else message)
        return not finished  # the loop then decides, since a callback may add an epoch, as SWA does
    if origin.folder and ended and changed.isdisjoint((*_LENGTH, *_STOPPING)):
        notice(
            f"Nothing left to do. The run stopped early, at step {position.global_step:,}. To train further, raise "
            "--trainer.max_epochs or --trainer.max_steps, or change what stopped it, such as --patience."
        )
        return False
    return True
