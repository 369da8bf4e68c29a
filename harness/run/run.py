"""One run of `fit`, `validate`, `test` or `predict`, from options to summary."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from harness import notices
from harness.cluster.takeover import taking_over
from harness.config.options import Options
from harness.errors import Diverged, HarnessError, naming_flags
from harness.export.predictions import save_predictions
from harness.ranks import gather
from harness.report.metrics import stage_of
from harness.run.failures import explained
from harness.run.folder import locked, revision
from harness.run.output import Output
from harness.run.parts import RunParts
from harness.run.summary import hyperparameters, run_label, summarise
from harness.tracking.class_results import save_class_results


class Run(RunParts):
    """Nothing is written until `execute`. `job` marks a new folder as a SLURM job's."""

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
        self._output: Output | None = None
        self._job = job
        super().__init__(command, options, observers, callbacks)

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
            self.folder = self._open(folder, stack.enter_context(ExitStack())) if write else None
            stack.enter_context(self.stop.listening())
            error: BaseException | None = None
            try:
                with self.stop.as_errors(), taking_over(self.trainer, self.stop.signals):
                    self._run_command(then or (lambda: None))
            except BaseException as raised:
                error = explained(raised, self.config)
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
            position = self.fitting and self.fitting.continuation.position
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
            self.fitting.evaluate_kept_weights(trainer, self.evaluate)
        elif self.command == "diagnose":
            if origin.checkpoint:
                module.load_state_dict(origin.checkpoint["state_dict"], strict=module.strict_loading)
            trainer.fit(module, datamodule=self.data)
        elif self.command == "predict":
            by_rank = gather(trainer.predict(module, datamodule=self.data, ckpt_path=origin.path), trainer.world_size)
            if self._output:
                self.predictions = save_predictions(self._locate(), by_rank, module, self.data)
        else:
            self.evaluate(self.command, origin.path)
        then()
        if self.folder:
            save_class_results(self._locate(), trainer, self.logger.experiment if self.logger.writes_events else None)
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
        return bool(self.fitting and not self.fitting.continuation.work_left and finished and self.folder)

    @property
    def _tests_anew(self) -> bool:
        tested = any(stage_of(tag) == "test" for tag in self.origin.summary.get("metrics", {}))
        return self.config.settings.test_after_fit and not tested

    def _summarise(self, error: BaseException | None, said: list[str]) -> None:
        fitting, origin = self.fitting, self.origin
        self.summary = summarise(self.config, self.trainer, self.data, error) | {
            "checkpoint": origin.path and str(origin.path),
            "init_from": self.initial and self.initial.account,
            "ema": self.config.settings.ema if fitting else origin.stored.get("config", {}).get("ema"),
            "best": fitting.best if fitting else None,
            "stopped_early": bool(fitting and fitting.stopped_early),
            "metrics": self.logger.latest,
            "notices": list(dict.fromkeys(said)),
        }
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
