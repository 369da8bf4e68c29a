"""One run of `fit`, `validate`, `test` or `predict`, from options to summary."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from harness import notices
from harness.callbacks import cadence
from harness.checkpoint.migrations import average_decay
from harness.checkpoint.storage import CHECKPOINT_FORMAT, CheckpointFiles
from harness.checkpoint.weight_files import InitialWeights
from harness.cluster.signals import StopRequest
from harness.config.options import Options
from harness.data.interface import data_info
from harness.errors import Diverged, HarnessError, naming_flags
from harness.export.predictions import predict
from harness.features.averaging import summary_entry
from harness.internals.loops import stopped_early
from harness.report.metrics import stage_of
from harness.run.assembly import build_data, build_module, check_splits
from harness.run.fitting import Fitting
from harness.run.folder import Output, locked, revision
from harness.run.resume import Origin, check_changes, check_weights_fit, has_work_left
from harness.run.summary import explained, hyperparameters, run_label, summarise
from harness.run.trainer_setup import build_trainer, data_request, requeue_signal, taking_over
from harness.step.observers import mark_passive
from harness.tracking.class_results import save_class_results
from harness.tracking.logger import RunLogger
from harness.trainer import as_list


class Run:
    """Building it checks the request and loads the data. Nothing is written until `execute`.

    Args:
        observers: Passive callbacks of the harness's own, which replace default ones of their type.
        callbacks: The user's, beside those that the options describe.
        job: Marks a new folder as a SLURM job's.
    """

    def __init__(
        self,
        command: str,
        options: Options,
        observers: Sequence[Callback] = (),
        callbacks: Sequence[Callback] = (),
        job: str | None = None,
    ) -> None:
        self.summary: dict[str, Any] = {}
        self.predictions: Path | None = None
        self.predict_into: Path | None = None
        self._output: Output | None = None
        self.command, self._request, self._job = command, (options, observers, callbacks), job
        self._prepare()

    def _prepare(self) -> None:
        options, observers, callbacks = self._request
        with naming_flags(), notices.collected() as self._early_notices:
            self.origin = Origin(self.command, options)
            self.config = self.origin.configure()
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
        self.logger = RunLogger(lambda: cadence.logged_step(self.trainer))
        self.stop = StopRequest(requeue_signal(given))
        self.files = CheckpointFiles(self._complete, origin.to_load(fitting))
        self.initial = InitialWeights(origin.initial) if origin.initial else None
        self.fitting = Fitting(config.settings, origin, self.files, self.logger, self.stop) if fitting else None
        own = [*filter(None, [self.initial]), *observers, *(self.fitting.callbacks if self.fitting else ())]
        self.trainer = build_trainer(config, given, list(map(mark_passive, own)), self.files, self.logger)
        self.data = build_data(config, arguments, origin, data_request(config, self.trainer))
        check_splits(config, self.data, self.trainer, continued=bool(fitting and origin.stored))
        self.module = build_module(config, arguments["model"], self.data, origin)
        check_weights_fit(origin, self.module, config.model_choice.name)
        if self.fitting and (position := self.fitting.position):
            self.fitting.work_left = has_work_left(origin, config, position, self.trainer)

    def _complete(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["harness"] = {
            "format": CHECKPOINT_FORMAT,
            "precision": self.config.mode.name,
            "config": self.config.document,
            "metrics": self.logger.latest,
            "data": data_info(self.data).describe() or None,
        }
        if self.fitting:
            checkpoint["harness"] |= {"best": self.fitting.best, "stopped_early": stopped_early(self.trainer)}
        # On another number of devices, each takes another share of the batch than the option asked for.
        share, asked = self.trainer.redealing.batch_size, checkpoint.get("layout", {}).get("given")
        if self._output and share and share != asked == self.config.batch_size:
            checkpoint["harness"]["redealt_batch_size"] = share
            self._output.once_saved = self.config.document_with(share)

    def execute(
        self, folder: Path | None = None, write: bool = True, then: Callable[[], None] | None = None
    ) -> dict[str, Any]:
        """Runs in `folder`, by default the resumed one or a new one. `summary` is set however it ends.

        Args:
            write: If false, there is no folder.
            then: Called when the command is done, before the run is closed.
        """
        with notices.collected() as messages, naming_flags(), ExitStack() as stack:
            self.folder = self._open(folder, stack.enter_context(ExitStack())) if write else None
            stack.enter_context(self.stop.listening())
            error: BaseException | None = None
            try:
                with self.stop.as_errors(), taking_over(self.trainer, self.stop.signals):
                    self._run_command(then or (lambda: None))
            except BaseException as raised:
                error = explained(raised, self.config, self.trainer.redealing.batch_size)
            self.stop.deferred = True  # what is left is writing
            self.files.retry(patiently=True)
            if self.files.failures and not isinstance(error, Diverged):
                error = next(iter(self.files.failures.values()))
            self._summarise(error, [*self._early_notices, *messages])
            try:
                self._close(error)
            except (HarnessError, OSError) as failure:
                notices.notice(str(failure))
                error = error or failure
            if error:
                raise error
        return self.summary

    def _open(self, folder: Path | None, held: ExitStack) -> Path:
        resumed = self.origin.folder if self.fitting and not folder else None
        if self.trainer.is_global_zero:
            if resumed:
                held.enter_context(locked(resumed))
                if revision(resumed) != self.origin.revision:  # whoever held the lock has written since
                    self._prepare()
            self._output = output = Output(self.config.document, Path(self.trainer.default_root_dir), held)
            if resumed:
                output.resume(resumed)
                self.logger.latest |= self.origin.stored.get("metrics", {})
            elif folder:
                output.begin_in(folder)
            else:
                output.begin_new(self.origin.path if self.fitting else None, self._job)
            position = self.fitting and self.fitting.position
            step, draws = position.logged_steps if position else 0, self._given["logger"] is not False
            self.logger.open(output.locate(), output.open_events(run_label(self.config), step) if draws else None)
            self.files.on_saved = output.on_saved
        if self.fitting and self._given["enable_checkpointing"] is not False and not self._given["fast_dev_run"]:
            self.fitting.saver.locate = self._locate
        return self._locate()

    def _locate(self) -> Path:
        return self._output.locate() if self._output else Path()  # other ranks write nothing

    def _run_command(self, then: Callable[[], None]) -> None:
        trainer, module, origin = self.trainer, self.module, self.origin
        if self.fitting:
            self.fitting.train(trainer, module, self.data)
            if self._idle and not self._tests_anew:
                return
            self.fitting.evaluate_kept_weights(trainer, self.evaluate, self.config.trainer_options["health_checks"])
        elif self.command == "diagnose":
            if origin.checkpoint:
                module.load_state_dict(origin.checkpoint["state_dict"], strict=module.strict_loading)
            trainer.fit(module, datamodule=self.data)
        elif self.command == "predict":
            self.predictions = predict(trainer, module, self.data, origin.path, self._locate(), self.predict_into)
        else:
            self.evaluate(self.command, origin.path)
        then()
        if self.folder:
            save_class_results(self._locate(), trainer, self.logger.writer)
        trainer.strategy.barrier()  # the other ranks end with the first

    def evaluate(self, stage: str, checkpoint: Path | None = None) -> None:
        """`stage` is validate or test."""
        results = getattr(self.trainer, stage)(self.module, datamodule=self.data, ckpt_path=checkpoint, verbose=False)
        if self._given["fast_dev_run"]:  # it turns the loggers off
            self.logger.latest |= {tag: value for result in results for tag, value in result.items()}

    @property
    def _idle(self) -> bool:
        """Whether this is a finished run with nothing left to train."""
        finished = self.origin.summary.get("status") == "finished"
        return bool(self.fitting and not self.fitting.work_left and finished and self.folder)

    @property
    def _tests_anew(self) -> bool:
        tested = any(stage_of(tag) == "test" for tag in self.origin.summary.get("metrics", {}))
        return self.config.settings.test_after_fit and not tested

    def _summarise(self, error: BaseException | None, said: list[str]) -> None:
        fitting, origin = self.fitting, self.origin
        self.summary = summarise(self.config, self.trainer, self.data, error) | {
            "checkpoint": origin.path and str(origin.path),
            "init_from": self.initial and self.initial.account,
            "best": fitting.best if fitting else None,
            "stopped_early": bool(fitting and fitting.stopped_early),
            "metrics": self.logger.latest,
            "notices": list(dict.fromkeys(said)),
        }
        if not fitting:
            self.summary |= summary_entry(average_decay(origin.checkpoint or {}))
        if self._idle and not error:
            tests = {tag: value for tag, value in self.logger.latest.items() if stage_of(tag) == "test"}
            earlier = origin.summary | {"metrics": tests | origin.summary.get("metrics", {})}
            self.summary |= {key: value for key, value in earlier.items() if key != "notices"}

    def _close(self, error: BaseException | None) -> None:
        if not (output := self._output):
            return
        trained = bool(self.fitting and self.fitting.last_step.trained)
        self.folder = output.locate()
        if output.leaves_no_trace(error, trained) or (self._idle and not self._tests_anew):
            self.logger.close(None)
            output.take_back()
        else:
            self.logger.close(hyperparameters(self.config, self.summary))
            output.close(self.summary, with_config=not error and not self._idle, patient=not self.files.failures)
