"""Chooses what is replayed or compiled in a call of the Trainer, and keeps an account of it."""

import gc
import math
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
from harness.errors import InputError, require, setting
from harness.graphs import recorder
from harness.graphs.budget import Budget
from harness.graphs.keyed_work import KeyedWork
from harness.graphs.networks import Networks, holds_compiled
from harness.graphs.obstacles import UNSEEN, explain, let_go, line_of
from harness.graphs.settings import Settings
from harness.graphs.shapes import SEVERAL, tensors_in
from harness.internals.names import available
from harness.internals.overhead import skip_batch_transfer
from harness.internals.patching import ignoring, set_attribute, set_shared
from harness.internals.trainer import Step, compiled_by_user, intercept_step
from harness.modules.classifier import Classifier
from harness.modules.manual import ManualModule
from harness.notices import notice
from harness.precision.plugin import ModePrecision
from harness.step.account import Account
from harness.step.held_logs import HeldLogs
from harness.step.observers import has_fixed_python
from harness.step.whole_step import WholeStep

# With cuda_graph=True, the batches after which something must have been replayed.
_PATIENCE = 100
# An evaluation with fewer batches, outside `fit`, is over before a trace has paid for itself.
_WORTH_TRACING = 100


class Replay:
    """
    Args:
        cuda_graph: None replays whatever is safe to. True also stops if nothing is.
        choose_layout: Convolutions may run channels-last inside the graphs.
        may_autotune: cuDNN's autotuning is left to the harness.
    """

    def __init__(
        self, precision: ModePrecision, cuda_graph: bool | None, compile: bool, choose_layout: bool, may_autotune: bool
    ) -> None:
        self.precision, self.cuda_graph, self.compile = precision, cuda_graph, compile
        self.choose_layout, self.may_autotune = choose_layout, may_autotune
        self.account, self.whole_steps = Account(), True
        self._installed = False
        self._settings: Any = None
        self._networks: Networks | None = None
        self._traced: list[Networks] = []
        self._whole: WholeStep | None = None
        self._autotuning = ExitStack()

    def begin(self, trainer: Trainer, undo: ExitStack) -> None:
        """When any stage begins. The first sets up what lasts until `undo` is closed."""
        if not self._installed:
            undo.callback(vars(self).update, _installed=False, _networks=None, _whole=None, _settings=None, undo=None)
            self._installed, self.undo = True, undo
            self._install(trainer, trainer.lightning_module)
        self._before_other_code()
        if self._whole:
            loader = trainer.train_dataloader
            if trainer.training and isinstance(loader, ImageLoader) and loader.maker.in_place:
                self._whole.owns_batches = True
                undo.callback(skip_batch_transfer(trainer))

    def _install(self, trainer: Trainer, module: LightningModule) -> None:
        precision, device, fitting = self.precision, trainer.strategy.root_device, trainer.state.fn == "fit"
        self._trainer, self._batches, self._shapes = trainer, 0, set[tuple]()
        self._first_step = trainer.global_step
        compiling = self.compile and fitting and not precision.emulated
        if self.compile and fitting and not compiling:
            notice("Compilation is off: a CPU emulates half precision, and that cannot be compiled.")
        worthwhile = fitting or _evaluation_batches(trainer) >= _WORTH_TRACING
        wanted = worthwhile if self.cuda_graph is None else self.cuda_graph
        if device.type == "cuda" and (wanted or compiling) and not available("cuda graphs"):
            self._refuse_if_asked(compiling)
            return
        weak = weakref.proxy(self)  # autograd's nodes hold the recorder
        graphs = recorder.recorder_for(device, lambda: weak._leave_out_of_timings()) if wanted else None
        if not graphs and not compiling:
            return
        if not available("replay", module=module):
            self._refuse_if_asked(compiling)
            return
        if graphs:
            self.undo.callback(graphs.forget_scratch)
        distributed = isinstance(trainer.strategy, DDPStrategy)
        self._settings = settings = Settings(
            device,
            Budget(graphs) if graphs else None,
            compile=lambda: compiling and trainer.training,
            channels_last=self.choose_layout and not has_fixed_python(module) and graphs is not None,
            copies=precision.copies,
            narrow_gradients=lambda: fitting and not distributed and precision.gradients_may_stay_narrow,
            assign_gradients=not distributed,
            in_own_backward=lambda: precision.in_backward,
            eager=bool(self.cuda_graph),
            batches_left=lambda: _batches_left(trainer),
            before_warm_up=self._before_warm_up,
            on_trouble=self._on_trouble,
        )
        self.undo.callback(self._autotuning.close)
        self.undo.enter_context(ignoring("Grad strides do not match"))  # DDP's, of 1×1 kernels
        if graphs and fitting and self.whole_steps and has_fixed_python(module) and not distributed:
            self._replay_whole_steps(trainer, module, settings, compiling)
        if not compiled_by_user(module):
            self._replay_networks(module, settings, compiling)
        if settings.budget and precision.copies:
            settings.budget.holders.append(precision.copies.of.clear)
        if fitting:
            self.undo.callback(intercept_step(trainer, self._step, inside=True))
        if graphs and fitting:
            # Waking autograd's own thread costs more than the few nodes that a replayed step leaves to it.
            self.undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            self.undo.enter_context(precision.rule.launched_by(updates := KeyedWork(graphs)))
            self.undo.enter_context(self.account.following(updates))

    def _refuse_if_asked(self, compiling: bool) -> None:
        require(not (self.cuda_graph or compiling), "These libraries cannot replay or compile. Drop that option.")

    def _step(self, step: Step, batch: Any) -> dict[str, Any]:
        if budget := self._settings.budget:
            budget.begin_step()
            if (taken := self._trainer.global_step - self._first_step) <= len(self._trainer.optimizers):
                budget.for_update = self.precision.rule.scratch_bytes(first=not taken)
        if self._batches < _PATIENCE and self._settings.device.type == "cuda":
            self._notice_changing_shapes(batch)
        output = self._whole(step, batch) if self._whole else None
        output = step(batch) if output is None else output
        self._autotuning.close()
        if budget:
            budget.end_step()
        self._batches += 1
        if self.cuda_graph and self._batches <= _PATIENCE and not self.account.replays_training():
            self._insist()
        if self._trainer.is_last_batch or self._trainer.global_step == self._trainer.max_steps:
            self._before_other_code()
        return output

    def _notice_changing_shapes(self, batch: Any) -> None:
        """cuDNN's attention plans for each new shape, which takes longer than a step. torch's other kernels do not."""
        if len(self._shapes) < SEVERAL:
            self._shapes.add(tuple(each.shape for each in tensors_in(batch)))
            if len(self._shapes) == SEVERAL:
                cuda = torch.backends.cuda
                if cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled():
                    self.undo.callback(
                        set_shared("cuDNN attention", cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp, False)
                    )

    def _before_other_code(self) -> None:
        if self._whole:
            self._whole.interrupt()
        if budget := self._settings and self._settings.budget:
            budget.before_other_work()

    def _insist(self) -> None:
        gate = self._networks and self._networks.gate
        hopeful = (gate and gate.hopeful) or (self._whole and self._whole.hopeful)
        if not hopeful or self._batches == _PATIENCE:
            raise InputError(
                f"No part of this module can run as a CUDA graph: {self.account.first_obstacle()}. "
                f"Change that, or pass {setting('cuda_graph', False)}."
            )
        if gate:
            gate.hopeful = 0

    def _replay_whole_steps(
        self, trainer: Trainer, module: LightningModule, settings: Settings, compiling: bool
    ) -> None:
        assert settings.budget is not None
        traced, copies = None, settings.copies if self.precision.mode.masters else None
        if compiling or self.precision.mode.masters:
            uncaptured = replace(settings, budget=None, copies=copies)
            traced = self._own(Networks(module, [Classifier.compiled_methods[0]], uncaptured, with_parts=False))
        self._whole = whole = WholeStep(
            trainer, self.precision, settings.budget, traced, lambda error: self._on_trouble("the step", error)
        )
        self.undo.callback(whole.release)
        self.undo.enter_context(self.account.following(whole))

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

    def _own(self, networks: Networks) -> Networks:
        self._traced.append(networks)
        self.undo.callback(self._traced.remove, networks)
        self.undo.callback(networks.close)
        self.undo.enter_context(self.account.following(networks))
        return networks

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Around each training, validation, test and prediction step."""
        training = self._networks is not None and self._trainer.training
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
            self._autotuning.callback(set_attribute(torch.backends.cudnn, "benchmark", True))
            self.account.autotuned = True

    def _on_trouble(self, part: str, error: BaseException) -> None:
        budget = self._settings.budget
        self._leave_out_of_timings()
        if isinstance(error, torch.OutOfMemoryError):
            let_go(error)
            self.account.hold_back(
                "everything", "the graphs do not fit the GPU's memory beside the rest of a step", None
            )
            self._settings.budget = None
            for networks in self._traced if not self.compile else ():
                networks.step_aside()
            if self._whole:
                self._whole.stop()
            if budget:
                gc.collect()  # a checkpoint's frames refer to each other
                budget.drop()
        else:
            obstacle = explain(error)
            self.account.hold_back(part, obstacle.reason, obstacle.source)

    def say_what_is_missing(self) -> None:
        if self._networks and self._settings.budget and not self._whole:
            self._networks.explain_the_rest()
            if self._batches >= _PATIENCE // 4 and not any(map(self.account.report().get, ("training", "held_back"))):
                self.account.hold_back("the step", UNSEEN, line_of(self._trainer.lightning_module.training_step))
        if self.compile and not self.precision.emulated and not self.account.used["compile"]:
            notice(f"Nothing was compiled: {self.account.first_obstacle()}.")


def _batches_left(trainer: Trainer) -> float:
    if trainer.state.fn != "fit":
        return _evaluation_batches(trainer)
    epochs = math.inf if (trainer.max_epochs or -1) < 0 else trainer.max_epochs - trainer.current_epoch  # type: ignore[operator]
    if not trainer.training:
        return epochs * _evaluation_batches(trainer)
    steps = trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf
    return min(epochs * trainer.num_training_batches, steps * trainer.accumulate_grad_batches)


def _evaluation_batches(trainer: Trainer) -> float:
    stage = "test" if trainer.testing else "predict" if trainer.predicting else "val"
    counts = getattr(trainer, f"num_{stage}_batches")
    return sum(counts) if isinstance(counts, list) else counts
