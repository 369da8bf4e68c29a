"""The Trainer's arguments, with the harness's defaults."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from harness.errors import InputError, require
from harness.run.distributed import ExactEvaluation, check_strategy, torchrun_layout
from harness.run.logger import RunLogger
from harness.run.progress import Progress

DEFAULT_EPOCHS = 5


def as_list(given: Any) -> list[Any]:
    return (
        [] if given is None or isinstance(given, bool) else list(given) if isinstance(given, list | tuple) else [given]
    )


def build_trainer(
    given: dict[str, Any], callbacks: Sequence[Callback], plugins: Sequence[Any], logger: RunLogger
) -> Trainer:
    """The user's callbacks, plugins and loggers come after the harness's."""
    _refuse_impossible(given)
    callbacks = [*callbacks, *as_list(given["callbacks"])]
    if given["enable_progress_bar"] is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(Progress(logger))
    arguments: dict[str, Any] = given | (torchrun_layout() if given["devices"] == 1 else {})
    arguments |= {
        "callbacks": callbacks,
        "plugins": [*plugins, *as_list(given["plugins"])],
        "logger": [logger, *as_list(given["logger"])],
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in callbacks),
    }
    if given["max_epochs"] is None and given["max_steps"] == -1 and given["max_time"] is None:
        arguments["max_epochs"] = DEFAULT_EPOCHS
    try:
        trainer = Trainer(**arguments)
    except (MisconfigurationException, ValueError, TypeError) as error:
        reason = " ".join(str(error).split())
        if any(word in reason.lower() for word in ("gpu", "cuda")):
            raise InputError(
                f"The GPU that was asked for is not there: {reason} Change --trainer.devices or --trainer.accelerator."
            ) from None
        raise InputError(reason) from None
    if given["log_every_n_steps"] is None and trainer.strategy.root_device.type == "cpu":
        trainer.log_every_n_steps = 10  # type: ignore[attr-defined]
    if trainer.world_size > 1:
        trainer.callbacks.append(ExactEvaluation())  # type: ignore[attr-defined]
    return trainer


def _refuse_impossible(given: dict[str, Any]) -> None:
    check_strategy(given["strategy"])
    for name in ("max_steps", "max_epochs", "limit_train_batches"):
        require(given[name] != 0, f"trainer.{name} is 0, so nothing would be trained. Give a positive number.")
    require(given["accumulate_grad_batches"] >= 1, "trainer.accumulate_grad_batches must be at least 1.")
    for name in ("gradient_clip_val", "log_every_n_steps"):
        require((given[name] or 0) >= 0, f"trainer.{name} cannot be negative.")
    require(not given["barebones"], "trainer.barebones would turn off the summary and health checks. Leave it false.")
    for plugin in as_list(given["plugins"]):
        own = isinstance(plugin, Precision | CheckpointIO)
        require(not own, f"{type(plugin).__name__} cannot replace the harness's own plugin. Use --precision.")
