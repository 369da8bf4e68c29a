"""`harness.Trainer`: typed arguments to a Strategy, a precision plugin and callbacks.

An option is declared here alone. Its flag, config key, help and resume rule follow from the signature and docstring.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence, ValuesView
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, get_args

import lightning.pytorch as pl
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO, LayerSync, Precision, TorchCheckpointIO
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy

from harness import notices
from harness.callbacks import GpuMemory, StepTimer, bottleneck
from harness.checkpoint.resuming import Resuming
from harness.checkpoint.storage import AtomicCheckpointIO
from harness.cluster.evaluation import ExactEvaluation
from harness.cluster.fsdp2 import FSDP2Strategy
from harness.cluster.noise import OwnNoise
from harness.cluster.redealing import Redealing
from harness.errors import require
from harness.features.averaging import MovingAverage
from harness.features.health import Health
from harness.features.pitfalls import Pitfalls
from harness.features.thawing import Thawing
from harness.internals.connectors import defaults_from_environment, report_from_workers
from harness.internals.patching import ignoring
from harness.memory.advice import MemoryAdvice
from harness.memory.micro_batches import MicroBatches
from harness.memory.recompute import Recompute
from harness.report.results import SUMMARY_FORMAT
from harness.scoped import Scoped
from harness.step.assembly import StepAssembly
from harness.step.observers import mark_passive
from harness.step.strategy import takes_modes
from harness.tracking.record import Record, machine

Arguments = ParamSpec("Arguments")
T = TypeVar("T")
# A run's stored value of such an option does not apply when the run is evaluated or exported.
TrainingOnly = Annotated[T, "training only"]
Plugin = Precision | ClusterEnvironment | CheckpointIO | LayerSync
_TIMERS = (StepTimer, GpuMemory)


def as_list(given: Any) -> list[Any]:
    """Hydra's lists are sequences of another kind."""
    if isinstance(given, Sequence | Iterator | ValuesView | set) and not isinstance(given, str):
        return list(given)
    return [] if given is None or isinstance(given, bool) else [given]


def _recorded(method: Callable[Arguments, T]) -> Callable[Arguments, T]:
    @wraps(method)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        trainer: Any = args[0]
        # Lightning's model summary then counts 32 bits a weight, which is right.
        with trainer.record.call(trainer, method.__name__), ignoring(r"Precision \S+-master is not supported by the"):
            try:
                return method(*args, **kwargs)
            finally:  # Lightning's tuners take the callbacks away, and may fail before they put them back
                for callback in trainer.own_callbacks:
                    if isinstance(callback, Scoped):
                        callback.undo.close()

    return call


class Trainer(pl.Trainer):
    """Lightning's Trainer, with every precision mode, the speed-ups, the health checks and two timing callbacks.

    Args:
        precision: 32, 64, 16-mixed, bf16-mixed, 16-master, bf16-master, 16-true, bf16-true, or apex's O0 to O3.
        loss_scale: dynamic or a number. By default dynamic in 16-mixed and 16-master, and otherwise none.
        keep_fp32: Names of submodules, parameters or buffers to keep in fp32 in a half mode. * matches any text.
        cuda_graph: By default, whatever is safe to replay as CUDA graphs is. True stops if nothing can be.
        compile: Compile the training step with torch.compile.
        channels_last: By default wherever it is safe and helps. True converts the module's own weights.
        tf32: Let fp32 convolutions and matrix products round to TF32. By default torch's choice, convolutions only.
        health_checks: Stop when training has diverged. If false, steps that overflow are still skipped.
        micro_batch: The most samples that go through the module at once, or auto. A batch still makes one update.
        recompute: Save memory by running blocks again in the backward pass: the repeated ones, or those named.
        ema: The decay of a moving average of the weights, such as 0.999. The average is what is evaluated and kept.
    """

    callbacks: list[Callback]
    datamodule: pl.LightningDataModule | None

    @defaults_from_environment
    def __init__(
        self,
        *,
        precision: str | int | None = None,
        loss_scale: TrainingOnly[float | str | None] = None,
        keep_fp32: Sequence[str] | str | None = None,
        cuda_graph: TrainingOnly[bool | None] = None,
        compile: TrainingOnly[bool] = False,
        channels_last: bool | None = None,
        tf32: bool | None = None,
        health_checks: TrainingOnly[bool] = True,
        ema: TrainingOnly[float | None] = None,
        micro_batch: int | Literal["auto"] | None = None,
        recompute: TrainingOnly[bool | Sequence[str] | str] = False,
        # The rest are Lightning's, written out for editors and LightningCLI.
        accelerator: str | Accelerator = "auto",
        strategy: str | Strategy = "auto",
        devices: list[int] | str | int = "auto",
        num_nodes: int = 1,
        logger: Logger | Iterable[Logger] | bool | None = None,
        callbacks: list[Callback] | Callback | None = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: str | timedelta | dict[str, int] | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0.0,
        val_check_interval: int | float | str | timedelta | dict[str, int] | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: int | float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | Literal["warn"] | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: Profiler | str | None = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        plugins: Plugin | list[Plugin] | None = None,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: str | Path | None = None,
        enable_autolog_hparams: bool = True,
        model_registry: str | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _LIGHTNINGS and name != "precision"}
        given |= {"callbacks": as_list(callbacks), "plugins": as_list(plugins)}
        given["strategy"] = FSDP2Strategy() if str(strategy).lower() == "fsdp2" else strategy
        timers = [each for each in given["callbacks"] if isinstance(each, _TIMERS)]
        given["callbacks"] = [each for each in given["callbacks"] if not isinstance(each, _TIMERS)]
        timers += [kind() for kind in _TIMERS if not barebones and not any(isinstance(each, kind) for each in timers)]
        require(ema is None or takes_modes(strategy), "ema cannot apply under this strategy. Use ddp or fsdp2.")
        self.ema, self.record, self._pitfalls = ema, Record(), Pitfalls()
        self.is_filler_batch, self.redealing = False, Redealing()
        first: list[Callback] = [self.record]
        last: list[Callback] = [
            self.redealing,
            Resuming(),
            OwnNoise(),
            ExactEvaluation(),
            self._pitfalls,
            MemoryAdvice(),
        ]
        last += [] if ema is None else [MovingAverage(ema)]
        self.micro_batches = None if micro_batch is None else MicroBatches(micro_batch)
        self.recompute = Recompute(as_list(recompute)) if recompute else None
        last += filter(None, (self.micro_batches, self.recompute))
        saving = {"micro_batch": micro_batch, "recompute": recompute}
        with notices.collected(self.record.notices):
            self._step = step = StepAssembly(
                given, precision, loss_scale, as_list(keep_fp32), cuda_graph, compile, channels_last, tf32, saving
            )
            super().__init__(**given)
            if step.attach(self):
                first.append(Thawing())
                report_from_workers(self)
            else:
                require(ema is None, "ema cannot apply with this version of torch or Lightning. Drop it.")
                timers, last = [], []
        if step.precision:  # it waits for the device on logging steps, so the timers do their work before it
            last.insert(0, Health(step.precision, health_checks))
        self.own_callbacks = [*map(mark_passive, first), *timers, *map(mark_passive, last)]
        self.callbacks = with_tuners_first([*self.own_callbacks, *self.callbacks])
        chosen = any(isinstance(each, CheckpointIO) for each in given["plugins"])
        if type(self.strategy.checkpoint_io) is TorchCheckpointIO and not chosen:
            self.strategy.checkpoint_io = AtomicCheckpointIO()

    __init__.__doc__ = pl.Trainer.__init__.__doc__
    fit = _recorded(pl.Trainer.fit)
    validate = _recorded(pl.Trainer.validate)
    test = _recorded(pl.Trainer.test)
    predict = _recorded(pl.Trainer.predict)

    @property
    def summary(self) -> dict[str, Any]:
        """What the calls so far really did, under the keys of summary.json. It waits for the device."""
        record, module = self.record, self.lightning_module
        outcome = {"command": record.command, "status": record.status, "error": record.error}
        if record.from_worker:
            return record.from_worker | outcome
        step = self._step.summary(self)
        timing = next((each.summary() for each in self.callbacks if isinstance(each, StepTimer)), {})
        memory = next((each.latest for each in self.callbacks if isinstance(each, GpuMemory)), {})
        environment = machine(self) | step["environment"]
        return {
            "format": SUMMARY_FORMAT,
            **outcome,
            **step,
            "model": None if module is None else type(module).__name__,
            "manual_optimization": module is not None and not module.automatic_optimization,
            "steps": self.global_step + self._pitfalls.count_raw_steps(self),
            "ema": self.ema,
            "micro_batch": self.micro_batches and self.micro_batches.size,
            "recompute": self.recompute.blocks if self.recompute else [],
            "metrics": record.metrics | memory,
            "train_seconds": record.train_seconds,
            "timed_from_step": record.first_step,
            "timing": timing,
            "bottleneck": bottleneck.bottleneck(timing, environment, self.datamodule),
            "environment": environment,
            "notices": list(record.notices),
        }


def with_tuners_first(callbacks: list[Callback]) -> list[Callback]:
    """As Lightning orders them."""
    return sorted(callbacks, key=lambda each: not isinstance(each, BatchSizeFinder | LearningRateFinder))


_LIGHTNINGS = inspect.signature(pl.Trainer).parameters
_DECLARED = inspect.signature(Trainer).parameters
TRAINING_OPTIONS = [name for name, each in _DECLARED.items() if "training only" in get_args(each.annotation)]
# The harness's own, with plain types.
OPTIONS = {
    name: each.replace(annotation=get_args(each.annotation)[0]) if name in TRAINING_OPTIONS else each
    for name, each in _DECLARED.items()
    if name not in _LIGHTNINGS
}
