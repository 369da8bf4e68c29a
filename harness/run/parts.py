"""The parts of a run, built from its options. That checks the request and loads the data, and writes nothing."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback

from harness import notices
from harness.callbacks import cadence
from harness.checkpoint.initial_weights import InitialWeights
from harness.checkpoint.storage import CHECKPOINT_FORMAT, CheckpointFiles, to_continue
from harness.cluster.signals import StopRequest
from harness.config.options import Options
from harness.data.interface import data_info
from harness.errors import naming_flags
from harness.run.assembly import build_data, build_module, check_splits
from harness.run.changes import check_changes, has_work_left
from harness.run.failures import explained
from harness.run.fitting import Fitting
from harness.run.resume import check_weights_fit, find_origin
from harness.run.trainer_setup import build_trainer, data_request, requeue_signal
from harness.step.observers import mark_passive
from harness.tracking.logger import RunLogger
from harness.trainer import as_list


class RunParts:
    """
    Args:
        observers: Passive callbacks of the harness's own, which replace default ones of their type.
        callbacks: The user's, beside those that the options describe.
    """

    def __init__(
        self, command: str, options: Options, observers: Sequence[Callback], callbacks: Sequence[Callback]
    ) -> None:
        self.command, self._request = command, (options, observers, callbacks)
        self._prepare()

    def _prepare(self) -> None:
        options, observers, callbacks = self._request
        with naming_flags(), notices.collected() as self._early_notices:
            self.origin, options = find_origin(self.command, options)
            self.config = self.origin.configure(self.command, options)
            try:
                with self.origin.naming_imports():
                    self._assemble(observers, callbacks)
            except Exception as error:
                raise explained(error, self.config)  # noqa: B904 - it may be the same error

    def _assemble(self, observers: Sequence[Callback], callbacks: Sequence[Callback]) -> None:
        config, origin, fitting = self.config, self.origin, self.command == "fit"
        if fitting:
            check_changes(origin, config)
        elif not (origin.checkpoint or origin.initial) and self.command != "diagnose":
            notices.notice("No --resume or --ckpt_path was given, so the weights are as the model creates them.")
        arguments = config.instantiate_arguments()
        self._given = given = arguments["trainer"]
        given["callbacks"] = [*as_list(given["callbacks"]), *callbacks]
        self.logger, self.stop = (
            RunLogger(lambda: cadence.logged_step(self.trainer)),
            StopRequest(requeue_signal(given)),
        )
        self.files = CheckpointFiles(self._complete, origin.checkpoint and to_continue(origin.checkpoint, fitting))
        self.initial = InitialWeights(origin.initial) if origin.initial else None
        self.fitting = Fitting(config.settings, origin, self.files, self.logger, self.stop) if fitting else None
        own = [*filter(None, [self.initial]), *map(mark_passive, observers)]
        own += self.fitting.callbacks if self.fitting else []
        self.trainer = build_trainer(config, given, own, self.files, self.logger)
        self.precision = self.trainer.precision_plugin
        self.data = build_data(config, arguments, origin, data_request(config, self.trainer))
        check_splits(config, self.data, self.trainer)
        self.module = build_module(config, arguments["model"], self.data, origin)
        check_weights_fit(origin, self.module, config.model_choice.name)
        if self.fitting and (position := self.fitting.continuation.position):
            self.fitting.continuation.work_left = has_work_left(origin, config, position, self.trainer)

    def _complete(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["harness"] = {
            "format": CHECKPOINT_FORMAT,
            "precision": self.config.mode.name,
            "config": self.config.document,
            "metrics": self.logger.latest,
            "data": data_info(self.data).describe() or None,
        }
        if self.fitting:
            self.fitting.complete(checkpoint, self.trainer)
