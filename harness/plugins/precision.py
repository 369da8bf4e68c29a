"""A Lightning Precision plugin that gives any module any mode, through the one update rule."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from torch import Tensor, nn
from torch.optim import LBFGS, Adam, Optimizer

from harness.errors import InputError, require
from harness.internals.trainer import after_backward_hooks
from harness.notices import notice
from harness.optim.casting import NORMS, cast_floats, find_submodules, run_in_fp32, wrap_forward
from harness.optim.masters import Masters, narrow
from harness.optim.one_pass import OnePassOptimizer, parameters_of
from harness.optim.rule import UpdateRule
from harness.optim.scaler import LossScaler
from harness.precision.emulation import EmulatedHalf
from harness.precision.modes import LossScale, Mode


class ModePrecision(Precision):
    """Runs a module in one of the precision modes.

    Args:
        mode: A row of the table of modes.
        loss_scale: None for the mode's default.
        keep_fp32: Names of submodules that stay in fp32.
        private: No code but the harness's looks at gradients or weights during training; see `UpdateRule`.
    """

    trainer: Trainer
    rule: UpdateRule

    def __init__(
        self, mode: Mode, loss_scale: LossScale = None, keep_fp32: Sequence[str] = (), private: bool = False
    ) -> None:
        require(mode.weights != "float64" or not keep_fp32, "keep_fp32 cannot apply to --precision 64.")
        self.mode, self.keep_fp32, self.private = mode, keep_fp32, private
        self.precision = mode.name if mode.half else f"{mode.name}-true"  # type: ignore[assignment]
        self.loss_scale = loss_scale or mode.default_scale
        self.weights_dtype: torch.dtype = getattr(torch, mode.weights)
        self.compute_dtype: torch.dtype = getattr(torch, mode.compute)
        self.masters: Masters | None = None
        self.device = torch.device("cpu")
        self._undo: list[Callable[[], object]] = []
        self._emulating = False

    @property
    def emulated(self) -> bool:
        return self.mode.half and self.device.type == "cpu"

    def convert_module(self, module: nn.Module) -> nn.Module:
        assert isinstance(module, LightningModule)
        self.trainer = module.trainer
        self.device = self.trainer.strategy.root_device
        kept = find_submodules(module, self.keep_fp32)
        output = None if self.mode.autocast else self.weights_dtype
        self._undo += [wrap_forward(part, partial(run_in_fp32, self.device.type, output)) for part in kept]
        if self.mode.masters:
            norms = [part for part in module.modules() if isinstance(part, NORMS)]
            self.masters = narrow(module, self.weights_dtype, [*kept, *norms])
            self._undo.append(self.masters.restore)
        elif self.weights_dtype.itemsize == 2:
            narrow(module, self.weights_dtype, kept)
        elif self.weights_dtype == torch.float64:
            module.double()
        if self.mode.half:
            # The inference shortcut of torch's transformer layers ignores CPU autocast and our wrappers.
            shortcut = torch.backends.mha.get_fastpath_enabled()
            self._undo.append(partial(torch.backends.mha.set_fastpath_enabled, shortcut))
            torch.backends.mha.set_fastpath_enabled(False)
        return module

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        trainer = self.trainer
        if trainer.state.fn == "fit":
            for optimizer in optimizers:
                self._refuse_unworkable(optimizer)
            self.rule = UpdateRule(
                trainer.lightning_module,
                optimizers,
                LossScaler(self.loss_scale, self.device),
                self.masters,
                private=self.private and trainer.gradient_clip_algorithm != "value",
                # DDP's buckets have the weights' dtype.
                accumulate_in_fp32=trainer.accumulate_grad_batches > 1 and trainer.world_size == 1,
            )
            for stepper in self.rule.steppers.values():
                if self.device.type == "cuda" and not stepper.decides_on_device:
                    notice(
                        f"{stepper.description} cannot skip an overflow on the device, so each step waits for the GPU. "
                        "SGD, Adam, AdamW and FusedAdam avoid that, unless foreach=True or fused=False is set."
                    )
        return model, optimizers, lr_schedulers

    def _refuse_unworkable(self, optimizer: Optimizer) -> None:
        name = type(optimizer).__name__
        if isinstance(optimizer, LBFGS) and (self.loss_scale or self.mode.masters):
            raise InputError("LBFGS cannot use loss scaling or master weights. Use --precision 32, 64 or bf16-mixed.")
        if self.mode.masters or isinstance(optimizer, OnePassOptimizer):
            return
        eps = optimizer.defaults.get("eps")
        underflows = isinstance(optimizer, Adam) or (isinstance(eps, float) and eps < 2**-24)
        if underflows and any(param.dtype == torch.float16 for param in parameters_of(optimizer)):
            raise InputError(
                f"{name} in 16-true turns the weights to NaN, because its fp16 state underflows. "
                "Use --precision 16-master, 16-mixed or bf16-true, or the fused_adam optimizer (harness.FusedAdam)."
            )

    def convert_input(self, data: Any) -> Any:
        return data if self.weights_dtype == torch.float32 else cast_floats(data, self.weights_dtype)

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.mode.autocast:
                # With half weights, autocast still lifts losses to fp32 and narrows tensors made inside the step.
                stack.enter_context(torch.autocast(self.device.type, self.compute_dtype, cache_enabled=False))
            elif self.weights_dtype != torch.float32:
                stack.enter_context(_default_dtype(self.weights_dtype))
            stack.enter_context(self._emulation())
            yield

    @contextmanager
    def _emulation(self) -> Iterator[None]:
        outer, self._emulating = self._emulating, self.emulated
        try:
            with EmulatedHalf() if self.emulated and not outer else nullcontext():
                yield
        finally:
            self._emulating = outer

    def _outside_forward(self) -> AbstractContextManager:
        """Under manual optimization, backward and step are called from within the forward context."""
        return torch.autocast(self.device.type, enabled=False) if self.mode.autocast else _default_dtype(torch.float32)

    def backward(  # type: ignore[override]
        self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        def run(scaled: Tensor) -> None:
            with self._emulation():
                model.backward(scaled, *args, **kwargs)

        with self._outside_forward():
            self.rule.backward(tensor, run)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        if isinstance(optimizer, LBFGS) and self.rule.updates:  # it calls the closure itself, many times
            return super().optimizer_step(optimizer, model, closure, **kwargs)  # type: ignore[arg-type]
        loss = closure()
        after_backward_hooks(self.trainer, optimizer)
        with self._outside_forward():
            self.rule.step(optimizer, **kwargs)
        return loss

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self.rule.clip_by_norm(self._unwrapped(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self.rule.clip_by_value(self._unwrapped(optimizer), clip_val)

    def _unwrapped(self, optimizer: Any) -> Optimizer:
        return optimizer if optimizer in self.rule.steppers else optimizer.optimizer

    def state_dict(self) -> dict[str, Any]:
        return self.rule.state_dict() if hasattr(self, "rule") else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if hasattr(self, "rule"):
            self.rule.load_state_dict(state_dict)

    def teardown(self) -> None:
        while self._undo:
            self._undo.pop()()
        self.masters = None


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
