"""`harness.Trainer`: typed arguments to plugins."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import lightning.pytorch as pl

from harness import notices
from harness.callbacks import GpuMemory, StepTimer, bottleneck
from harness.data.interface import is_streamed
from harness.features.health import Health
from harness.features.thawing import Thawing
from harness.internals.patching import ignoring
from harness.step.assembly import StepAssembly
from harness.step.observers import mark_passive
from harness.tracking.record import SUMMARY_FORMAT, Record, machine

_TIMERS = (StepTimer, GpuMemory)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def as_list(given: Any) -> list[Any]:
    return (
        [] if given is None or isinstance(given, bool) else list(given) if isinstance(given, list | tuple) else [given]
    )


def _recorded(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(method)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        trainer: Any = args[0]
        trainer._command, trainer._error = method.__name__, None
        # Lightning's model summary then counts 32 bits a weight, which is right.
        with notices.collected(trainer._notices), ignoring(r"Precision \S+-master is not supported by the model"):
            try:
                return method(*args, **kwargs)
            except BaseException as error:
                stopped = isinstance(error, KeyboardInterrupt | SystemExit)
                trainer._error = (getattr(error, "run_status", "interrupted" if stopped else "failed"), str(error))
                raise
            finally:
                trainer._record.keep_metrics(trainer)

    return call


class Trainer(pl.Trainer):
    """Lightning's Trainer, with every precision mode, the speed-ups, the health checks and two timing callbacks.

    Args:
        precision: 32, 64, 16-mixed, bf16-mixed, 16-master, bf16-master, 16-true, bf16-true, or apex's O0 to O3.
        loss_scale: "dynamic" or a number. By default dynamic in 16-mixed and 16-master, and otherwise none.
        keep_fp32: Names of submodules, parameters or buffers to keep in fp32 in a half mode. * matches any text.
        cuda_graph: By default, whatever is safe to replay as CUDA graphs is. True stops if nothing can be.
        compile: Compile the training step with torch.compile.
        channels_last: By default wherever it is safe and helps. True converts the module's own weights.
        tf32: Let fp32 convolutions and matrix products round to TF32. By default torch's choice, convolutions only.
        health_checks: Stop when training has diverged. If false, steps that overflow are still skipped.
    """

    def __init__(
        self,
        *,
        precision: str | int | None = None,
        loss_scale: float | str | None = None,
        keep_fp32: Sequence[str] | str | None = None,
        cuda_graph: bool | None = None,
        compile: bool = False,
        channels_last: bool | None = None,
        tf32: bool | None = None,
        health_checks: bool = True,
        **kwargs: Any,
    ) -> None:
        callbacks, kwargs["plugins"] = as_list(kwargs.pop("callbacks", None)), as_list(kwargs.get("plugins"))
        self._record = Record()
        self._notices: list[str] = []
        self._command: str | None = None
        self._error: tuple[str, str] | None = None
        timers = [each for each in callbacks if isinstance(each, _TIMERS)]
        callbacks = [each for each in callbacks if not isinstance(each, _TIMERS)]
        if not kwargs.get("barebones"):
            timers += [kind() for kind in _TIMERS if not any(isinstance(each, kind) for each in timers)]
        for timer in timers:
            if isinstance(timer, StepTimer):
                timer._is_streamed = is_streamed
        with notices.collected(self._notices):
            self._step = step = StepAssembly(
                kwargs, precision, loss_scale, as_list(keep_fp32), cuda_graph, compile, channels_last, tf32
            )
            super().__init__(callbacks=callbacks, **kwargs)
            own: list[pl.Callback] = [mark_passive(self._record)]
            if step.attach(self):
                own += [mark_passive(Thawing()), *timers]
        if step.precision:  # it waits for the device on logging steps, so the timers do their work before it
            own.append(mark_passive(Health(step.precision, health_checks)))
        self.callbacks[:0] = own  # type: ignore[attr-defined]

    fit = _recorded(pl.Trainer.fit)
    validate = _recorded(pl.Trainer.validate)
    test = _recorded(pl.Trainer.test)
    predict = _recorded(pl.Trainer.predict)

    @property
    def summary(self) -> dict[str, Any]:
        """What the calls so far really did, under the keys of summary.json. It waits for the device."""
        step, module = self._step.summary(self), self.lightning_module
        callbacks = self.callbacks  # type: ignore[attr-defined]
        timing = next((each.summary() for each in callbacks if isinstance(each, StepTimer)), {})
        memory = next((each.latest for each in callbacks if isinstance(each, GpuMemory)), {})
        environment = machine(self) | step["environment"]
        status, error = self._error or ("finished" if self._command else None, None)
        return {
            "format": SUMMARY_FORMAT,
            "command": self._command,
            "status": status,
            "error": error,
            **step,
            "model": None if module is None else type(module).__name__,
            "manual_optimization": module is not None and not module.automatic_optimization,
            "steps": self.global_step,
            "metrics": self._record.metrics | memory,
            "train_seconds": self._record.train_seconds,
            "timed_from_step": self._record.first_step,
            "timing": timing,
            "bottleneck": bottleneck.bottleneck(timing, environment),
            "environment": environment,
            "notices": list(self._notices),
        }
