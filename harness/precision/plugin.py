"""A Lightning Precision plugin that gives any module any mode, through the one update rule."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer, do_nothing_closure
from lightning.pytorch.plugins import Precision
from torch import Tensor, nn
from torch.optim import LBFGS, Adam, Optimizer

from harness.errors import InputError, either, setting
from harness.graphs.delivery import reached_by_autograd
from harness.internals.patching import override
from harness.internals.trainer import after_backward_hooks
from harness.notices import notice
from harness.optim.casting import cast_floats
from harness.optim.counters import Counters
from harness.optim.one_pass import OnePassOptimizer, parameters_of
from harness.optim.rule import UpdateRule
from harness.optim.stepping import zeroing_quickly
from harness.optim.tables import why_no_kernels
from harness.optim.working_copies import WorkingCopies
from harness.precision.arithmetic import Arithmetic
from harness.precision.modes import LossScale, Mode, find_mode
from harness.precision.true_gradients import ScalerView, hearing_reads, unscaling_for_hooks

_UNCHANGED = Arithmetic(find_mode(32), "cpu")  # outside the Trainer's calls


class ModePrecision(Precision):
    """Runs a module in one of the precision modes. Checkpoints file its state under this class's name.

    Args:
        mode: A row of the table of modes.
        loss_scale: None for the mode's default.
        keep_fp32: Names of submodules, parameters and buffers that stay in fp32.
        observe: Finds whether the user's code runs `in_step`, where it may read gradients, or `between_steps`.
    """

    trainer: Trainer
    rule: UpdateRule
    observers: Any

    def __init__(
        self, mode: Mode, loss_scale: LossScale, keep_fp32: Sequence[str], observe: Callable[[Trainer], Any]
    ) -> None:
        self.mode, self.keep_fp32, self._observe = mode, keep_fp32, observe
        self.precision = mode.name if mode.half else f"{mode.name}-true"  # type: ignore[assignment]
        self.loss_scale = loss_scale or mode.default_scale
        self.weights_dtype: torch.dtype = getattr(torch, mode.weights)
        self.compute_dtype: torch.dtype = getattr(torch, mode.compute)
        self.device = torch.device("cpu")
        self.counters: Counters | None = None
        self.copies: WorkingCopies | None = None
        self.scaler: ScalerView | None = None
        self.shards: Any = None  # set while the module is sharded
        self.in_pieces = self.in_backward = self._autograd_adds = self._gradients_read = self._exact_targets = False
        self._arithmetic, self._undo = _UNCHANGED, ExitStack()

    @property
    def emulated(self) -> bool:
        return self.mode.half and self.device.type == "cpu"

    def convert_module(self, module: nn.Module) -> nn.Module:
        assert isinstance(module, LightningModule)
        self.trainer = module.trainer
        self.device = self.trainer.strategy.root_device
        self._arithmetic = Arithmetic(self.mode, self.device.type)
        # A Classifier keeps its loss in fp32 itself. Another module must be helped to mix fp32 targets with the rest.
        own, data = getattr(module, "exact_targets", False), getattr(self.trainer, "datamodule", None)
        wide_targets = not own and self.mode.half and getattr(data, "exact_targets", False)
        self._exact_targets = own or wide_targets
        self._undo.enter_context(self._arithmetic.applied_to(module, self.keep_fp32, wide_targets))
        self.copies = WorkingCopies(self.compute_dtype) if self.mode.autocast else None
        return module

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        trainer, module = self.trainer, self.trainer.lightning_module
        self.look_for_observers()
        if trainer.state.fn != "fit":
            return model, optimizers, lr_schedulers
        self.counters = self.counters or Counters(self.loss_scale, self.device)
        self.counters.forget_optimizers()
        if self.device.type == "cuda" and (reason := why_no_kernels(self.device)):
            notice(reason)
        self.rule = UpdateRule(module, partial(getattr, trainer, "optimizers"), self.counters)
        self._undo.callback(self._release_optimizers)
        if (scale := self.rule.scaler.scale) is not None:
            self.scaler = ScalerView(self.rule)
            self._undo.callback(unscaling_for_hooks(list(module.parameters()), scale, lambda: self.in_backward))
        for optimizer in optimizers:
            self._refuse_unworkable(optimizer)
            if module.automatic_optimization:
                self._undo.callback(zeroing_quickly(optimizer))
            else:
                self._undo.callback(optimizer.register_step_pre_hook(self.rule.before_raw_step).remove)
            if self.device.type == "cuda" and self.rule.stepper(optimizer).route == "host":
                notice(
                    f"{type(optimizer).__name__} cannot skip an overflow on the device, so each step waits for it. "
                    "SGD, Adam, AdamW and FusedAdam avoid that, unless foreach=True or fused=False is set."
                )
        return model, optimizers, lr_schedulers

    def _release_optimizers(self) -> None:
        for stepper in self.rule.steppers:
            stepper.release()

    def look_for_observers(self) -> None:
        self.observers, self._callbacks = self._observe(self.trainer), list(self.trainer.callbacks)  # type: ignore[attr-defined]

    def _refuse_unworkable(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, LBFGS) and self.loss_scale:
            raise InputError(f"LBFGS cannot use loss scaling. Use {setting('precision', '32')}, 64 or a bf16 mode.")
        eps = optimizer.defaults.get("eps")
        underflows = isinstance(optimizer, Adam) or (isinstance(eps, float) and eps < 2**-24)
        narrow = any(param.dtype == torch.float16 for param in parameters_of(optimizer))
        if underflows and narrow and not isinstance(optimizer, OnePassOptimizer):
            raise InputError(
                f"{type(optimizer).__name__} in 16-true turns the weights to NaN, because its fp16 state underflows. "
                f"Use {setting('precision', '16-master')}, 16-mixed or bf16-true, or "
                f"{either('the fused_adam optimizer (harness.FusedAdam)', 'harness.FusedAdam')}."
            )

    def convert_input(self, data: Any) -> Any:
        if self.weights_dtype == torch.float32:
            return data
        if self._exact_targets and isinstance(data, tuple | list):
            return [*cast_floats(data[:1], self.weights_dtype), *data[1:]]
        return cast_floats(data, self.weights_dtype)

    def forward_context(self) -> Any:
        return self._arithmetic.forward()

    def autocast_context_manager(self) -> AbstractContextManager:
        """As Lightning's MixedPrecision has."""
        return torch.autocast(self.device.type, self.compute_dtype, self.mode.autocast, cache_enabled=False)

    @contextmanager
    def showing_true_gradients(self, lent: bool) -> Iterator[None]:
        """Whoever reads a `.grad` meanwhile gets an ordinary one. One that is `lent` would be overwritten later."""
        owned: dict[Tensor, Tensor] = {}

        def before_read(param: Any) -> None:
            self._gradients_read |= self.rule.gradients.show(param)
            if lent and not self.rule.stepping and owned.get(param) is not param.grad:
                owned[param] = param.grad = param.grad.clone()

        params, self._gradients_read = list(self.trainer.lightning_module.parameters()), False
        try:
            with (
                hearing_reads(params, before_read) if lent or (self.mode.masters and not self.shards) else nullcontext()
            ):
                yield
        finally:
            for param in params:
                self.rule.gradients.show(param)

    @property
    def gradients_watched(self) -> bool:
        """Whether anything will look at the gradients before the update has read them."""
        if self._callbacks != self.trainer.callbacks:  # type: ignore[attr-defined]
            self.look_for_observers()
        observers = self.observers
        midway = observers.between_steps and self.trainer.accumulate_grad_batches > 1
        return observers.in_step or self._gradients_read or midway

    @property
    def gradients_may_stay_narrow(self) -> bool:
        """Whatever is added to a half-precision gradient is rounded to it, and a small term is lost."""
        added_to = self._autograd_adds or self.in_pieces or self.trainer.accumulate_grad_batches > 1
        return self.mode.masters and not added_to and not self.gradients_watched

    def backward(  # type: ignore[override]
        self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        run = partial(self._run_backward, lambda scaled: model.backward(scaled, *args, **kwargs))
        if self.mode.masters and self.copies and self.copies.of:
            self._autograd_adds = reached_by_autograd(tensor, self.copies.of)
        with self._arithmetic.outside_forward():
            self.rule.backward(tensor, run, self.gradients_watched)
            by_hand = not model.automatic_optimization and self.loss_scale
            if by_hand and not all(stepper.calls_closure_first for stepper in self.rule.steppers):
                self.rule.blank_overflows()  # as SAM's first_step, such an optimizer may move weights outside `step`

    def backward_piece(self, loss: Tensor) -> None:
        """Only adds to the gradients. The `backward` of the batch's last piece does the checks for all."""
        with self._arithmetic.outside_forward():
            self.rule.gradients.prepare()
            self._run_backward(self.trainer.lightning_module.backward, self.rule.scaler.scaled(loss))

    def _run_backward(self, run: Callable[[Tensor], None], scaled: Tensor) -> None:
        with override(self, "in_backward", True):
            self.shards.backward(scaled, run) if self.shards else run(scaled)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        arithmetic, losses = self._arithmetic, []

        def evaluate() -> Any:
            with nullcontext() if model.automatic_optimization else arithmetic.forward():
                losses.append(closure())
            after_backward_hooks(self.trainer, optimizer)
            return losses[-1]

        unusual = not self.rule.stepper(optimizer).calls_closure_first
        wants_closure = unusual and _takes_closure(optimizer)
        if wants_closure and closure is not do_nothing_closure:
            with arithmetic.outside_forward():
                self.rule.step_with_closure(optimizer, evaluate, **kwargs)
        else:
            evaluate()
            kwargs |= {"closure": closure} if wants_closure else {}
            copies = self.copies.written_by_update if self.copies else None
            with arithmetic.outside_forward():
                self.rule.step(optimizer, self.observers.between_steps, copies, **kwargs)
        return losses[-1] if losses else None

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self.rule.clip_by_norm(_unwrapped(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self.rule.clip_by_value(_unwrapped(optimizer), clip_val)

    def state_dict(self) -> dict[str, Any]:
        return self.counters.state_dict() if self.counters else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.counters and self.trainer.state.fn == "fit":
            self.counters.load_state_dict(state_dict)

    def teardown(self) -> None:
        self._undo.close()
        self._arithmetic, self.copies = _UNCHANGED, None


def _takes_closure(optimizer: Optimizer) -> bool:
    parameters = inspect.signature(type(optimizer).step).parameters
    return "closure" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _unwrapped(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
