"""`harness.Trainer`: typed arguments to plugins."""

import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import lightning.pytorch as pl
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from harness import notices
from harness.callbacks import GpuMemory, StepTimer, bottleneck
from harness.data.interface import is_streamed
from harness.errors import require, setting
from harness.features.health import Health
from harness.features.thawing import Thawing
from harness.internals.trainer import own_precision, tolerating_new_tf32_switch
from harness.precision.modes import find_mode, read_loss_scale
from harness.precision.plugin import ModePrecision
from harness.precision.switches import Switches
from harness.step.replay import Replay
from harness.step.waits import NoWaits
from harness.tracking.record import SUMMARY_FORMAT, Record, machine

_TIMERS = (StepTimer, GpuMemory)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def as_list(given: Any) -> list[Any]:
    return (
        [] if given is None or isinstance(given, bool) else list(given) if isinstance(given, list | tuple) else [given]
    )


def takes_modes(strategy: object) -> bool:
    """Sharded strategies and XLA bring precision plugins of their own."""
    if isinstance(strategy, str):
        return strategy.lower().startswith(("auto", "ddp", "single_device"))
    return isinstance(strategy, DDPStrategy | SingleDeviceStrategy) and not type(strategy).__name__.startswith(
        ("DeepSpeed", "XLA", "SingleDeviceXLA")
    )


def _recorded(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(method)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        trainer: Any = args[0]
        trainer._command, trainer._error = method.__name__, None
        with notices.collected(trainer._notices), tolerating_new_tf32_switch():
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
        **kwargs: Any,
    ) -> None:
        callbacks, plugins = as_list(kwargs.pop("callbacks", None)), as_list(kwargs.pop("plugins", None))
        may_autotune = kwargs.get("benchmark") is None and not kwargs.get("deterministic")
        self._switches, self._record = Switches(channels_last, tf32, may_autotune), Record()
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
        self._precision: ModePrecision | None = None
        self._replay: Replay | None = None
        own: list[pl.Callback] = [self._record, Thawing(), *timers]
        if rival := _rival_precision(precision, plugins, kwargs.get("strategy", "auto")):
            asked = {"loss_scale": loss_scale, "keep_fp32": keep_fp32, "cuda_graph": cuda_graph, "compile": compile}
            asked |= {"channels_last": channels_last, "tf32": tf32 is not None, "precision": "master" in str(precision)}
            for name, value in asked.items():
                require(not value, f"This {name} cannot apply, since {rival} takes charge of precision. Drop one.")
            with notices.collected(self._notices):
                notices.notice(f"{rival} takes charge of precision, so the speed-ups and health checks are off.")
            kwargs["precision"] = precision
        else:
            mode = find_mode(32 if precision is None else precision)
            require(mode.name != "64" or not keep_fp32, f"keep_fp32 cannot apply to {setting('precision', '64')}.")
            # Lightning's summary then counts 32 bits a weight, which is right.
            warnings.filterwarnings("ignore", r"Precision \S+-master is not supported by the model summary")
            scale = None if loss_scale is None else read_loss_scale(loss_scale)
            self._precision = ModePrecision(mode, scale, as_list(keep_fp32), self._switches.applied)
            self._replay = Replay(self._precision, cuda_graph, compile, channels_last is None, may_autotune)
            plugins.insert(0, self._precision)
            # Health waits for the device on logging steps, so the timers do their work before it.
            own += [NoWaits(self._precision), self._replay, Health(self._precision)]
        super().__init__(callbacks=[*own, *callbacks], plugins=plugins or None, **kwargs)
        device = self.strategy.root_device.type
        require(
            device == "cuda" or not cuda_graph,
            f"{setting('cuda_graph', True)} needs a CUDA GPU, and this run is not on one.",
        )
        require(device != "mps" or self.precision != "64-true", "Apple's GPUs have no fp64. Use the CPU, or 32.")

    fit = _recorded(pl.Trainer.fit)
    validate = _recorded(pl.Trainer.validate)
    test = _recorded(pl.Trainer.test)
    predict = _recorded(pl.Trainer.predict)

    @property
    def summary(self) -> dict[str, Any]:
        """What the calls so far really did, under the keys of summary.json. It waits for the device."""
        precision, module = self._precision, self.lightning_module
        rule = getattr(precision, "rule", None)
        callbacks = self.callbacks  # type: ignore[attr-defined]
        timing = next((each.summary() for each in callbacks if isinstance(each, StepTimer)), {})
        memory = next((each.latest for each in callbacks if isinstance(each, GpuMemory)), {})
        environment = machine(self) | self._switches.used | {"cuda_graph": False, "compile": False}
        for name, used in (self._replay.used if self._replay else {}).items():
            environment[name] = environment[name] or used
        environment["emulated"] = bool(precision and precision.mode.half and self.strategy.root_device.type == "cpu")
        status, error = self._error or ("finished" if self._command else None, None)
        return {
            "format": SUMMARY_FORMAT,
            "command": self._command,
            "status": status,
            "error": error,
            "precision": precision.mode.name if precision else self.precision,
            "loss_scale": precision.loss_scale if precision and rule else None,
            "model": None if module is None else type(module).__name__,
            "optimizers": [stepper.description for stepper in rule.steppers] if rule else [],
            "manual_optimization": module is not None and not module.automatic_optimization,
            "steps": self.global_step,
            "skipped_steps": rule.counters.read().skipped_steps if rule else 0,
            "metrics": self._record.metrics | memory,
            "train_seconds": self._record.train_seconds,
            "timed_from_step": self._record.first_step,
            "timing": timing,
            "bottleneck": bottleneck.bottleneck(timing, environment),
            "environment": environment,
            "replay": self._replay.report() if self._replay else None,
            "notices": list(self._notices),
        }


def _rival_precision(precision: object, plugins: list[Any], strategy: Any) -> str | None:
    """What stock Lightning has been told to use in place of the modes, if anything."""
    plugin = next((each for each in plugins if isinstance(each, Precision)), None) or own_precision(strategy)
    if plugin:
        return type(plugin).__name__
    if str(precision).startswith("transformer-engine"):
        return "Transformer Engine"
    return (
        None
        if takes_modes(strategy)
        else f"The strategy {strategy if isinstance(strategy, str) else type(strategy).__name__}"
    )
