"""Chooses what is replayed or compiled in a call of the Trainer, and keeps an account of it."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from harness.callbacks import GpuMemory, StepTimer
from harness.data.batches.loader import ImageLoader
from harness.errors import InputError, setting
from harness.graphs import recorder
from harness.graphs.keyed_work import SteadyWork
from harness.graphs.networks import Networks, holds_compiled
from harness.graphs.obstacles import explain
from harness.graphs.settings import Settings
from harness.internals.ddp import keep_gradients_in_buckets, wrap_in_quick_ddp
from harness.internals.overhead import skip_batch_transfer
from harness.internals.trainer import Step, compiled_by_user, intercept_step
from harness.modules.classifier import Classifier
from harness.modules.manual import ManualModule
from harness.notices import notice
from harness.precision.plugin import ModePrecision
from harness.scoped import Scoped
from harness.step.account import Account
from harness.step.held_logs import HeldLogs
from harness.step.observers import Observers, has_own_network
from harness.step.whole_step import WholeStep

# With cuda_graph=True, the batches after which something must have been replayed.
_PATIENCE = 100
# An evaluation with fewer batches, outside `fit`, is over before a trace has paid for itself.
_WORTH_TRACING = 100


class Replay(Scoped):
    """
    Args:
        cuda_graph: None replays whatever is safe to. True also stops if nothing is.
        choose_layout: Convolutions may run channels-last inside the graphs.
        may_autotune: cuDNN's autotuning is left to the harness.
    """

    def __init__(
        self, precision: ModePrecision, cuda_graph: bool | None, compile: bool, choose_layout: bool, may_autotune: bool
    ) -> None:
        super().__init__()
        self.precision, self.cuda_graph, self.compile = precision, cuda_graph, compile
        self.choose_layout, self.may_autotune = choose_layout, may_autotune
        self.account = Account()
        self._installed = False
        self._networks: Networks | None = None
        self._whole: WholeStep | None = None
        self._autotuning = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if stage != "fit" or self.cuda_graph is False or not isinstance(strategy, DDPStrategy):
            return
        self.undo.callback(wrap_in_quick_ddp(strategy))
        if strategy.root_device.type == "cuda":
            self.undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Grad strides do not match")  # of 1×1 kernels, during the warm-up
            if not Observers.of(trainer).read_gradients:
                self.undo.callback(keep_gradients_in_buckets(strategy))

    def _install(self, trainer: Trainer, module: LightningModule) -> None:
        if self._installed:
            if self._whole:
                self._whole.interrupt()
            return
        self._installed = True
        self.undo.callback(vars(self).update, _installed=False, _networks=None, _whole=None, _settings=None)
        precision, device, fitting = self.precision, trainer.strategy.root_device, trainer.state.fn == "fit"
        self._trainer, self._batches = trainer, 0
        compiling = self.compile and fitting and not precision.emulated
        if self.compile and fitting and not compiling:
            notice("Compilation is off: a CPU emulates half precision, and that cannot be compiled.")
        worthwhile = fitting or _evaluation_batches(trainer) >= _WORTH_TRACING
        wanted = worthwhile if self.cuda_graph is None else self.cuda_graph
        weak = weakref.proxy(self)  # autograd's nodes hold the recorder
        graphs = recorder.recorder_for(device, lambda: weak._leave_out_of_timings()) if wanted else None
        if not graphs and not compiling:
            return
        distributed = isinstance(trainer.strategy, DDPStrategy)
        self._settings = settings = Settings(
            device,
            graphs,
            compile=lambda: compiling and trainer.training,
            channels_last=self.choose_layout and not has_own_network(module) and graphs is not None,
            copies=precision.copies,
            narrow_gradients=lambda: fitting and not distributed and precision.gradients_may_stay_narrow,
            assign_gradients=not distributed,
            plain_backward=lambda: fitting and not distributed and precision.observers.plain_backward,
            taps_activations=precision.observers.tap_activations,
            eager=bool(self.cuda_graph),
            before_warm_up=self._before_warm_up,
            on_trouble=self._on_trouble,
        )
        self.undo.callback(self._autotuning.close)
        if graphs and fitting and has_own_network(module) and not distributed:
            self._replay_whole_steps(trainer, module, settings, compiling)
        if not compiled_by_user(module):
            self._replay_networks(module, settings, compiling)
        if graphs and fitting:
            # Waking autograd's own thread costs more than the few nodes that a replayed step leaves to it.
            self.undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            self.undo.enter_context(precision.rule.launched_by(updates := SteadyWork(graphs)))
            self.undo.enter_context(self.account.following(updates))

    def _replay_whole_steps(
        self, trainer: Trainer, module: LightningModule, settings: Settings, compiling: bool
    ) -> None:
        assert settings.recorder is not None
        traced, copies = None, settings.copies if self.precision.mode.masters else None
        if compiling or self.precision.mode.masters:
            uncaptured = replace(settings, recorder=None, copies=copies)
            traced = self._own(Networks(module, [Classifier.compiled_methods[0]], uncaptured, with_parts=False))
        self._whole = whole = WholeStep(
            trainer, self.precision, settings.recorder, traced, lambda error: self._on_trouble("the step", error)
        )
        self.undo.callback(whole.release)
        self.undo.enter_context(self.account.following(whole))

        def run(step: Step, batch: Any) -> dict[str, Any]:
            output = whole(step, batch)
            return step(batch) if output is None else output

        self.undo.callback(intercept_step(trainer, run))

    def _replay_networks(self, module: LightningModule, settings: Settings, compiling: bool) -> None:
        names: list[str] = []
        self._logs = HeldLogs(module, while_tracing_only=True) if compiling else None
        if not holds_compiled(module):
            # With the loss, unless the step also does the optimizing.
            step = (
                ["training_loss"]
                if isinstance(module, ManualModule)
                else ["training_step"] * module.automatic_optimization
            )
            names = list(getattr(module, "compiled_methods", step))[:1] if compiling else []
            names += ["forward"] if is_overridden("forward", module) else []
        self._networks = self._own(Networks(module, names, settings))
        self.undo.enter_context(self.precision.around_steps(self._replaying))

    def _own(self, networks: Networks) -> Networks:
        self.undo.callback(networks.close)
        self.undo.enter_context(self.account.following(networks))
        return networks

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        training = self._trainer.training
        if self._networks is None or (self._whole and self._whole.running):
            yield
        elif self._logs and training:
            with self._networks.replaying(training), self._logs.holding():
                yield
            self._logs.flush()
        else:
            with self._networks.replaying(training):
                yield

    def _before_warm_up(self) -> None:
        self._autotune()
        self._leave_out_of_timings()
        for callback in self._trainer.callbacks if self._settings.compile() else ():  # type: ignore[attr-defined]
            if isinstance(callback, GpuMemory):
                callback.leave_out_batch()  # Inductor autotunes too

    def _leave_out_of_timings(self) -> None:
        for callback in self._trainer.callbacks if self._trainer.training else ():  # type: ignore[attr-defined]
            if isinstance(callback, StepTimer):
                callback.warm_up_again()

    def _autotune(self) -> None:
        """For the rest of this batch only. Its shapes have proved steady, and others may never come again."""
        settings = self._settings
        if (
            self.may_autotune
            and settings.device.type == "cuda"
            and settings.compile()
            and not torch.backends.cudnn.benchmark
        ):
            self._autotuning.callback(setattr, torch.backends.cudnn, "benchmark", False)
            torch.backends.cudnn.benchmark = self.account.autotuned = True

    def _on_trouble(self, part: str, error: BaseException) -> None:
        graphs = self._settings.recorder
        self._leave_out_of_timings()
        if isinstance(error, torch.OutOfMemoryError) and graphs:
            self._settings.recorder = None
            self.account.hold_back("everything", "the graphs do not fit the GPU's memory beside an eager step", None)
            if self._networks:
                self._networks.release()
            if self._whole:
                self._whole.stop()
            error.__traceback__ = None  # its frames hold the graphs
            graphs.give_back_memory()
        else:
            obstacle = explain(error)
            self.account.hold_back(part, obstacle.reason, obstacle.source)

    on_validation_start = on_test_start = on_predict_start = on_train_epoch_start = _install  # type: ignore[assignment]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install(trainer, pl_module)
        loader = trainer.train_dataloader
        if self._whole and isinstance(loader, ImageLoader) and loader.maker.in_place:
            self._whole.owns_batches = True
            self.undo.callback(skip_batch_transfer(trainer))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._autotuning.close()
        self._batches += 1
        if self.cuda_graph and self._batches <= _PATIENCE and not self.account.replays_training():
            gate = self._networks and self._networks.gate
            hopeful = (gate and gate.hopeful) or (self._whole and self._whole.hopeful)
            if not hopeful or self._batches == _PATIENCE:
                raise InputError(
                    f"No part of this module can run as a CUDA graph: {self.account.first_obstacle()}. "
                    f"Change that, or pass {setting('cuda_graph', False)}."
                )
            if gate:
                gate.hopeful = 0

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.compile and not self.precision.emulated and not self.account.used["compile"]:
            notice(f"Nothing was compiled: {self.account.first_obstacle()}.")
        self.undo.close()

    @property
    def used(self) -> dict[str, bool]:
        return self.account.used

    def report(self) -> dict[str, Any]:
        return self.account.report()


def _evaluation_batches(trainer: Trainer) -> float:
    stage = "test" if trainer.testing else "predict" if trainer.predicting else "val"
    counts = getattr(trainer, f"num_{stage}_batches")
    return sum(counts) if isinstance(counts, list) else counts
