"""What may change when a run is continued, and whether there is anything left to do."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from harness.config.options import from_mapping
from harness.config.parser import Config
from harness.errors import InputError, require
from harness.internals.loops import Position
from harness.notices import notice
from harness.precision.modes import find_mode
from harness.run.resume import Origin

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
