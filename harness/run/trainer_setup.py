"""The Trainer's arguments, with the harness's defaults."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from harness.checkpoint.storage import is_remote
from harness.cluster.evaluation import ExactEvaluation
from harness.cluster.launch import layout
from harness.cluster.signals import slurm_warning
from harness.config.parser import Config
from harness.data.interface import DataRequest
from harness.errors import InputError, require
from harness.internals.connectors import spawns
from harness.notices import notice
from harness.step.observers import is_own_network, is_passive
from harness.tracking.logger import RunLogger
from harness.tracking.progress_bar import Progress
from harness.trainer import Trainer, as_list, takes_modes

DEFAULT_EPOCHS = 5
_NOT_NEGATIVE = """
gradient_clip_val log_every_n_steps val_check_interval overfit_batches
limit_train_batches limit_val_batches limit_test_batches limit_predict_batches
"""


def build_trainer(
    config: Config, given: dict[str, Any], callbacks: Sequence[Callback], files: CheckpointIO, logger: RunLogger
) -> Trainer:
    """The user's callbacks, plugins and loggers come after the run's."""
    _refuse_impossible(given)
    name = given["strategy"] if isinstance(given["strategy"], str) else type(given["strategy"]).__name__
    unworkable = f"The strategy {name} cannot work on the command line. Use auto or ddp."
    require(takes_modes(given["strategy"]), unworkable)
    callbacks = [*callbacks, *as_list(given["callbacks"])]
    if given["enable_progress_bar"] is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(Progress(logger))
    arguments: dict[str, Any] = given | (layout() if given["devices"] == 1 else {})
    arguments |= {
        "callbacks": callbacks,
        "plugins": [files, *as_list(given["plugins"])],
        "logger": [logger, *as_list(given["logger"])],
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in callbacks),
    }
    if given["max_epochs"] is None and given["max_steps"] == -1 and given["max_time"] is None:
        arguments["max_epochs"] = DEFAULT_EPOCHS
    try:
        trainer = Trainer(**_own_arguments(config), **arguments)
    except InputError:
        raise
    except (MisconfigurationException, ValueError, TypeError, RuntimeError, ImportError) as error:
        reason = " ".join(str(error).split())
        if any(word in reason.lower() for word in ("gpu", "cuda")):
            raise InputError(
                f"The GPU that was asked for is not there: {reason} Change --trainer.devices or --trainer.accelerator."
            ) from None
        raise InputError(reason) from None
    if given["log_every_n_steps"] is None and trainer.strategy.root_device.type == "cpu":
        trainer.log_every_n_steps = 10  # type: ignore[attr-defined]
    require(not spawns(trainer.strategy), unworkable)
    if trainer.world_size > 1:
        trainer.callbacks.append(ExactEvaluation())  # type: ignore[attr-defined]
    return trainer


def requeue_signal(given: dict[str, Any]) -> int | None:
    for plugin in as_list(given["plugins"]):
        if isinstance(plugin, SLURMEnvironment) and slurm_warning():
            return plugin.requeue_signal if plugin.auto_requeue else None
    return slurm_warning()


def _own_arguments(config: Config) -> dict[str, Any]:
    settings = config.settings
    if settings.compile and config.command != "fit":
        notice("Compilation is off: it applies to training only.")
    return {
        "precision": config.mode.name,
        "loss_scale": config.loss_scale,
        "keep_fp32": settings.keep_fp32,
        "cuda_graph": settings.cuda_graph,
        "compile": settings.compile,
        "channels_last": _channels_last(config),
        "tf32": settings.tf32,
    }


def _channels_last(config: Config) -> bool | None:
    """The built-in networks are known to work so, and to gain on a CPU too."""
    chosen = config.settings.channels_last
    return True if chosen is None and _own_network(config) else chosen


def _own_network(config: Config) -> bool:
    return config.model_choice.built_in and is_own_network(config.model_choice.name)


def data_request(config: Config, trainer: Trainer) -> DataRequest:
    """The form of batch that saves the most work, for the harness's own data."""
    unseen = _own_network(config) and all(map(is_passive, trainer.callbacks))  # type: ignore[attr-defined]
    # A built-in network starts with a convolution, for which autocast would narrow the images anyway.
    dtype = config.mode.compute if unseen and not config.settings.keep_fp32 else config.mode.weights
    layout = bool(_channels_last(config))
    return DataRequest(dtype=getattr(torch, dtype), channels_last=layout, seed=config.seed, in_place=unseen)


def _refuse_impossible(given: dict[str, Any]) -> None:
    for name in ("max_steps", "max_epochs", "limit_train_batches"):
        require(given[name] != 0, f"trainer.{name} is 0, so nothing would be trained. Give a positive number.")
    for name in ("accumulate_grad_batches", "check_val_every_n_epoch", "num_nodes"):
        require(given[name] is None or given[name] >= 1, f"trainer.{name} must be at least 1, not {given[name]}.")
    for name in _NOT_NEGATIVE.split():
        require(not isinstance(given[name], int | float) or given[name] >= 0, f"trainer.{name} must be 0 or more.")
    require(
        given["val_check_interval"] != 0,
        "trainer.val_check_interval cannot be 0. To turn validation off, pass --trainer.limit_val_batches 0.",
    )
    require(
        not is_remote(given["default_root_dir"]),
        "trainer.default_root_dir must be a local folder. Give a ModelCheckpoint that URL as its dirpath.",
    )
    require(not given["barebones"], "trainer.barebones would turn off the summary and health checks. Leave it false.")
    for plugin in as_list(given["plugins"]):
        own = isinstance(plugin, Precision | CheckpointIO)
        require(not own, f"{type(plugin).__name__} cannot replace the harness's own plugin. Use --precision.")
