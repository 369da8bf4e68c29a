"""Master weights for a plain PyTorch loop."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from harness.errors import require
from harness.files import check_format
from harness.optim.casting import NORMS, cast_floats, find_submodules, run_in_fp32, wrap_forward
from harness.optim.masters import narrow
from harness.optim.rule import UpdateRule
from harness.optim.scaler import LossScaler
from harness.precision.modes import read_loss_scale

FORMAT = 1


class MasterWeights:
    """Casts a model to half precision in place, and has its optimizer update fp32 masters.

    Call `backward(loss)` instead of `loss.backward()`. Afterwards every `.grad` is unscaled and fp32.
    Build schedulers on the optimizer itself, before or after wrapping it.

    Args:
        model: An fp32 model, already on its device. It goes on taking and returning fp32 tensors.
        optimizer: An optimizer over the model's parameters.
        dtype: `torch.float16` or `torch.bfloat16`.
        loss_scale: "dynamic" or a number. By default dynamic for fp16, and none for bf16.
        keep_fp32: Names of submodules to leave in fp32, as normalisation layers are.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        dtype: torch.dtype = torch.float16,
        loss_scale: float | str | None = None,
        keep_fp32: Iterable[str] = (),
    ) -> None:
        require(dtype in (torch.float16, torch.bfloat16), f"dtype must be torch.float16 or bfloat16, not {dtype}.")
        require(not isinstance(optimizer, LBFGS), "LBFGS cannot use master weights. Train it in fp32.")
        if loss_scale is None and dtype == torch.float16:
            loss_scale = "dynamic"
        device = next(model.parameters()).device
        scaler = LossScaler(None if loss_scale is None else read_loss_scale(loss_scale), device)
        kept = find_submodules(model, keep_fp32)
        self.optimizer = optimizer
        self._masters = narrow(model, dtype, [*kept, *(part for part in model.modules() if isinstance(part, NORMS))])
        for part in kept:
            wrap_forward(part, partial(run_in_fp32, device.type, None))
        wrap_forward(model, partial(_run_in_half, device.type, dtype))
        self._rule = UpdateRule(model, [optimizer], scaler, self._masters)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def loss_scale(self) -> float:
        """Reading it waits for the device."""
        return self._rule.read().loss_scale or 1.0

    @property
    def skipped_steps(self) -> int:
        """Reading it waits for the device."""
        return self._rule.read().skipped_steps

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def backward(self, loss: Tensor, **arguments: Any) -> None:
        """Adds the gradients of `loss` to those already there."""
        self._rule.backward(loss, lambda scaled: scaled.backward(**arguments))

    def step(self) -> None:
        """Updates masters and weights, unless a gradient overflowed, and adjusts the scale."""
        self._rule.step(self.optimizer)

    def model_state_dict(self) -> dict[str, Any]:
        """The model's `state_dict` in full precision, as a plain fp32 model loads it."""
        return {**self._masters.module.state_dict(), **self._masters.full_precision()}

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state, the masters and the loss scale."""
        return {
            "format": FORMAT,
            "optimizer": self.optimizer.state_dict(),
            "masters": self._masters.full_precision(),
            **self._rule.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_format("This MasterWeights state", state.get("format"), FORMAT)
        self.optimizer.load_state_dict(state["optimizer"])
        self._rule.load_state_dict(state)
        for name, tensor in self._masters.module.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor) and tensor in self._masters.weights:
                tensor.copy_(self._masters.weights[tensor].copy_(state["masters"][name]))


def _run_in_half(device_type: str, dtype: torch.dtype, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, dtype, cache_enabled=False):
        return cast_floats(forward(*cast_floats(args, dtype), **cast_floats(kwargs, dtype)), torch.float32)
