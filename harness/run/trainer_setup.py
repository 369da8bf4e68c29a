"""A command's Trainer: its defaults, and the duties that the run takes over from it."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from harness.checkpoint.storage import is_remote
from harness.cluster.launch import layout
from harness.cluster.signals import slurm_warning
from harness.config.parser import Config
from harness.data.cache.workers import obey_parent_alone, stop_signals_held
from harness.data.interface import DataRequest
from harness.errors import InputError, require
from harness.internals.connectors import (
    excuse_write_errors,
    leave_signals_alone,
    load_only_what_is_named,
    prepare_workers,
    spawns,
)
from harness.internals.patching import undo_all
from harness.models.catalogue import find_network
from harness.notices import notice
from harness.step.hardware import suits_channels_last
from harness.step.observers import is_passive, mark_passive
from harness.step.strategy import takes_modes
from harness.tracking.logger import RunLogger
from harness.tracking.progress_bar import Progress
from harness.trainer import Trainer, as_list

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
    unworkable = f"The strategy {name} cannot work on the command line. Use auto, ddp or fsdp2."
    require(takes_modes(given["strategy"]), unworkable)
    callbacks = [*callbacks, *as_list(given["callbacks"])]
    if given["enable_progress_bar"] is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(mark_passive(Progress(logger)))
    arguments: dict[str, Any] = given | (layout() if given["devices"] == 1 else {})
    arguments |= {
        "callbacks": callbacks,
        "plugins": [files, *as_list(given["plugins"])],
        "logger": [logger, *as_list(given["logger"])],
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in callbacks),
    }
    if given["max_epochs"] is None and given["max_steps"] == -1 and given["max_time"] is None:
        arguments["max_epochs"] = DEFAULT_EPOCHS
    if config.trainer_options["compile"] and config.command != "fit":
        notice("Compilation is off: it applies to training only.")
    try:
        trainer = Trainer(precision=config.mode.name, **config.trainer_options, **arguments)
    except InputError:
        raise
    except (MisconfigurationException, ValueError, TypeError, RuntimeError, ImportError) as error:
        reason = " ".join(str(error).split())
        if _lacks_gpus(arguments):
            reason = (
                f"The GPU that was asked for is not there: {reason} Change --trainer.devices or --trainer.accelerator."
            )
        raise InputError(reason) from None
    if given["log_every_n_steps"] is None and trainer.strategy.root_device.type == "cpu":
        trainer.log_every_n_steps = 10  # type: ignore[attr-defined]
    require(not spawns(trainer.strategy), unworkable)
    return trainer


def requeue_signal(given: dict[str, Any]) -> int | None:
    for plugin in as_list(given["plugins"]):
        if isinstance(plugin, SLURMEnvironment) and slurm_warning():
            return plugin.requeue_signal if plugin.auto_requeue else None
    return slurm_warning()


def _lacks_gpus(arguments: dict[str, Any]) -> bool:
    kinds: dict[str, list[Any]]
    kinds = {"cuda": [CUDAAccelerator], "mps": [MPSAccelerator], "gpu": [CUDAAccelerator, MPSAccelerator]}
    there = [kind for kind in kinds.get(str(arguments["accelerator"]), kinds["gpu"]) if kind.is_available()]
    if not there or arguments["accelerator"] not in (*kinds, "auto"):
        return arguments["accelerator"] in kinds
    try:
        there[0].parse_devices(1 if arguments["devices"] == "auto" else arguments["devices"])
    except MisconfigurationException:
        return True
    return False


def data_request(config: Config, trainer: Trainer) -> DataRequest:
    """The form of batch that saves the most work, for the harness's own data."""
    known = config.model_choice.built_in and find_network(config.model_choice.name).fixed_python
    unseen = known and all(map(is_passive, trainer.callbacks))
    # A built-in network starts with a convolution, for which autocast would narrow the images anyway.
    dtype = config.mode.compute if unseen and not config.trainer_options["keep_fp32"] else config.mode.weights
    asked = config.trainer_options["channels_last"]
    layout = known and suits_channels_last(trainer.strategy.root_device) if asked is None else asked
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


def taking_over(trainer: Trainer, signals: Collection[int]) -> undo_all:
    return undo_all(
        leave_signals_alone(trainer),
        load_only_what_is_named(trainer),
        *map(excuse_write_errors, trainer.loggers[1:]),  # the first is the run's own
        # A signal to the whole job reaches the workers too, and the step under way still needs them.
        prepare_workers(partial(stop_signals_held, signals), partial(obey_parent_alone, 0)),
    )
