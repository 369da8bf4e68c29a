"""One run of `fit`, `validate`, `test` or `predict`, from options to summary."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from harness import notices
from harness.config.options import Options
from harness.config.parser import Config
from harness.data.module import ImageData
from harness.errors import Diverged, HarnessError, naming_flags
from harness.files import write_json, write_text
from harness.plugins.observers import mark_passive
from harness.ranks import gather
from harness.run.assembly import build_data, build_module, check_splits
from harness.run.checkpoints import CHECKPOINT_FORMAT, CheckpointFiles
from harness.run.continuation import Continuation
from harness.run.failures import explained
from harness.run.folder import CONFIG, SUMMARY, claim_folder, config_text, locked
from harness.run.last_step import LastStep
from harness.run.logger import RunLogger
from harness.run.predictions import save_predictions
from harness.run.resume import check_changes, check_weights_fit, check_work_left, find_origin
from harness.run.saving import Saver
from harness.run.signals import signals_as_errors
from harness.run.summary import hyperparameters, summarise
from harness.run.trainer import build_trainer, data_request


class Run:
    """Building it checks the request and loads the data; nothing is written until `execute`.

    Args:
        observers: Passive callbacks of the harness's own, which replace default ones of their type.
    """

    def __init__(self, command: str, options: Options, observers: Sequence[Callback] = ()) -> None:
        self.command = command
        self.summary: dict[str, Any] = {}
        self.predictions: Path | None = None
        with naming_flags(), notices.collected() as self._early_notices:
            self.origin, options = find_origin(command, options)
            self.config = Config(command, options)
            try:
                self._assemble(observers)
            except (RuntimeError, MemoryError) as error:
                raise explained(error, self.config)  # noqa: B904 - it may be the same error

    def _assemble(self, observers: Sequence[Callback]) -> None:
        config, settings, fitting = self.config, self.config.settings, self.command == "fit"
        if fitting:
            check_changes(self.origin, config)
        elif self.origin.checkpoint is None and self.command != "diagnose":
            notices.notice("No --resume or --ckpt_path was given, so the weights are as the model creates them.")
        arguments = config.instantiate_arguments()
        self._given = given = arguments["trainer"]
        self.logger, self.saver = RunLogger(), Saver(settings.checkpoint_seconds)
        self.continuation = Continuation(self.origin.checkpoint if fitting else None)
        skipped = ("loops",) if fitting else ("loops", "callbacks")
        loaded = self.origin.checkpoint and {k: v for k, v in self.origin.checkpoint.items() if k not in skipped}
        self.files = CheckpointFiles(self._complete_checkpoint, loaded)
        self.last_step = LastStep()
        callbacks = [self.last_step, *map(mark_passive, observers), self.continuation, self.saver]
        self.trainer = build_trainer(config, given, callbacks, self.files, self.logger)
        self.precision = self.trainer.precision_plugin
        self.data = build_data(config, arguments, self.origin, data_request(config, self.trainer))
        if isinstance(self.data, ImageData):
            check_splits(config, self.data, self.trainer)
        self.module = build_module(config, arguments["model"], self.data)
        check_weights_fit(self.origin, self.module, config.model_choice.name)
        if position := self.continuation.position:
            check_work_left(self.origin, position, self.trainer, given)

    def _complete_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["harness"] = {
            "format": CHECKPOINT_FORMAT,
            "precision": self.config.mode.name,
            "config": self.config.document,
            "metrics": self.logger.latest,
            "data": self.data.describe() if isinstance(self.data, ImageData) else None,
        }

    def execute(
        self, folder: Path | None = None, write: bool = True, then: Callable[[], None] | None = None
    ) -> dict[str, Any]:
        """Runs in `folder`, by default the resumed one or a new one. `summary` is set however it ends.

        Args:
            write: If false, there is no folder.
            then: Called when the command is done, before the run is closed.
        """
        with ExitStack() as stack:
            messages = stack.enter_context(notices.collected())
            stack.enter_context(naming_flags())
            self.folder = self._open_folder(folder, stack) if write else None
            error: BaseException | None = None
            try:
                with signals_as_errors():
                    self._run_command()
                    if then:
                        then()
            except BaseException as raised:
                error = explained(raised, self.config)
            if self.files.failures and not isinstance(error, Diverged):
                error = next(iter(self.files.failures.values()))
            self.summary = summarise(self.config, self.trainer, self.data, error)
            self.summary |= {
                "metrics": self.logger.latest,
                "notices": list(dict.fromkeys([*self._early_notices, *messages])),
            }
            try:
                self.logger.close(hyperparameters(self.config, self.summary))
                if self.folder and self.trainer.is_global_zero:
                    write_json(self.folder / SUMMARY, self.summary)
            except (HarnessError, OSError) as failure:
                notices.notice(str(failure))
                error = error or failure
            if error:
                raise error
        return self.summary

    def _open_folder(self, folder: Path | None, stack: ExitStack) -> Path:
        fitting = self.command == "fit"
        resumed = self.origin.folder if fitting else None
        folder = folder or resumed
        if self.trainer.is_global_zero:
            folder = folder or claim_folder(Path(self.trainer.default_root_dir), self.config.document)
            stack.enter_context(locked(folder))
            write_text(folder / CONFIG, config_text(self.config.document))
            (folder / SUMMARY).unlink(missing_ok=True)  # it would be stale if this run were killed
            position = self.continuation.position
            resume_step = (position.logged_steps if position else 0) if resumed else None
            self.logger.open(folder, self._given["logger"] is not False, resume_step)
            self.logger.latest |= self.origin.stored.get("metrics", {}) if resumed else {}
        folder = folder or Path()  # other ranks write nothing
        if fitting and self._given["enable_checkpointing"] is not False and not self._given["fast_dev_run"]:
            self.saver.folder = folder
        return folder

    def _run_command(self) -> None:
        trainer, module = self.trainer, self.module
        common: dict[str, Any] = {"datamodule": self.data, "ckpt_path": self.origin.path}
        if self.command == "fit":
            trainer.fit(module, **common)
            self._evaluate_final_weights()
        elif self.command == "diagnose":
            if self.origin.checkpoint:
                module.load_state_dict(self.origin.checkpoint["state_dict"], strict=module.strict_loading)
            trainer.fit(module, datamodule=self.data)
        elif self.command == "predict":
            by_rank = gather(trainer.predict(module, **common), trainer.world_size)
            if self.folder and trainer.is_global_zero:
                self.predictions = save_predictions(self.folder, by_rank, module, self.data)
        else:
            self.evaluate(self.command, self.origin.path)

    def evaluate(self, stage: str, checkpoint: Path | None = None) -> None:
        """`stage` is validate or test."""
        results = getattr(self.trainer, stage)(self.module, datamodule=self.data, ckpt_path=checkpoint, verbose=False)
        if self._given["fast_dev_run"]:  # it turns the loggers off
            self.logger.latest |= {tag: value for result in results for tag, value in result.items()}

    def _evaluate_final_weights(self) -> None:
        trainer = self.trainer
        # Lightning does not validate when max_steps ends an epoch early.
        stale = self.last_step.validated_at != trainer.global_step
        if (
            stale
            and trainer.enable_validation
            and (not isinstance(self.data, ImageData) or self.data.has_labelled("val"))
        ):
            self.evaluate("validate")
        if self.config.settings.test_after_fit:
            self.evaluate("test")
        for tag, value in self.logger.latest.items():
            if tag.startswith(("val", "test")) and "loss" in tag and not math.isfinite(value):
                raise Diverged(f"The final weights give a {tag} of {value}. Run `harness diagnose`, or lower --lr.")
