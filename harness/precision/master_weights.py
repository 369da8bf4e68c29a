"""Master weights for a plain PyTorch loop."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from harness.errors import require
from harness.files import check_format
from harness.internals.patching import override, wrap
from harness.optim.casting import NORMS, Kept, find_kept, run_in_fp32, widen
from harness.optim.counters import Counters
from harness.optim.one_pass import OnePassOptimizer, parameters_of
from harness.optim.passes import convert, follow_weights, followed, placed_like
from harness.optim.rule import UpdateRule
from harness.precision.modes import read_loss_scale

FORMAT = 1


class MasterWeights:
    """Casts the weights that an optimizer trains to half precision in place, and has it update fp32 masters.

    Call `backward(loss)` instead of `loss.backward()`. Afterwards every `.grad` is unscaled and fp32.
    Build schedulers on the optimizer itself, before or after wrapping it.

    Args:
        model: An fp32 model, already on its device. It goes on taking and returning fp32 tensors.
        optimizer: An optimizer over the model's parameters.
        dtype: `torch.float16` or `torch.bfloat16`.
        loss_scale: "dynamic" or a number. By default dynamic for fp16, and none for bf16.
        keep_fp32: Names of submodules or parameters to leave in fp32, as normalisation layers and buffers are.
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
        self._counters = Counters(None if loss_scale is None else read_loss_scale(loss_scale), device)
        kept = find_kept(model, keep_fp32)
        norms = [part for part in model.modules() if isinstance(part, NORMS) or hasattr(part, "running_mean")]
        spared, trained = Kept([*kept.modules, *norms], kept.tensors).every_tensor(), set(parameters_of(optimizer))
        for name, param in model.named_parameters():
            require(
                not nn.parameter.is_lazy(param), f"{name} is lazy. Run the model once before changing its precision."
            )
        narrowed = [param for param in model.parameters() if param in trained and param not in spared]
        self.model, self.optimizer = model, optimizer
        self._masters: dict[Tensor, Tensor] = {
            each: each.detach().float() for each in narrowed if each.is_floating_point()
        }
        self._standing_in = False
        for weight in self._masters:
            weight.grad, weight.data, weight.grad_dtype = None, weight.detach().to(dtype), None
        if isinstance(optimizer, OnePassOptimizer):
            optimizer.masters = self._masters
        else:
            self._keep_state_in_fp32()
        for part in kept.modules:
            wrap(part, "forward", partial(run_in_fp32, device.type, None))
        wrap(model, "forward", partial(_run_in_half, device.type, dtype))
        self._rule = UpdateRule(model, partial(list, [optimizer]), self._counters, self._is_narrow)

    def _is_narrow(self, param: Tensor) -> bool:
        return param in self._masters and param.grad is not None and param.grad.itemsize == 2

    def _keep_state_in_fp32(self) -> None:
        """Of an ordinary optimizer, or one that wraps others. torch casts loaded state to the parameters' dtype."""
        for param, state in self.optimizer.state.items():
            for key, value in state.items() if param in self._masters else ():
                state[key] = value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
        wrap(self.optimizer, "load_state_dict", self._on_masters)

    def _on_masters(self, work: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Meanwhile the parameters are their fp32 masters. What is written to them is rounded into the weights."""
        masters = self._masters
        if self._standing_in or isinstance(self.optimizer, OnePassOptimizer):
            return work(*args, **kwargs)
        halves = [param.data for param in masters]
        masters.update({param: placed_like(param, master) for param, master in masters.items()})
        follow_weights(halves, list(masters.values()))  # a value written to a half weight replaces its master
        for param, master in masters.items():
            param.data = master
        try:
            with override(self, "_standing_in", True):
                return work(*args, **kwargs)
        finally:
            for param, half in zip(masters, halves, strict=True):
                masters[param], param.data = param.data, half
            convert(halves, list(masters.values()))

    @torch.no_grad()
    def _full_precision(self) -> dict[str, Tensor]:
        """The entries of the model's `state_dict` that have a master. On the CPU, to spare the device's memory."""
        return {
            key: followed(self._masters[tensor].cpu(), tensor.cpu())
            for key, tensor in self.model.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and tensor in self._masters
        }

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def loss_scale(self) -> float:
        """Reading it waits for the device."""
        return self._counters.read().loss_scale or 1.0

    @property
    def skipped_steps(self) -> int:
        """Reading it waits for the device."""
        return self._counters.read().skipped_steps

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def backward(self, loss: Tensor, **arguments: Any) -> None:
        """Adds the gradients of `loss` to those already there."""
        self._rule.backward(loss, lambda scaled: scaled.backward(**arguments))

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        """Updates masters and weights, unless a gradient overflowed, and adjusts the scale.

        Args:
            closure: For an optimizer that needs one. It calls this object's `zero_grad` and `backward`.
        """
        if closure:
            self._on_masters(self._rule.step_with_closure, self.optimizer, closure)
        else:
            self._on_masters(self._rule.step, self.optimizer)

    def model_state_dict(self) -> dict[str, Any]:
        """The model's `state_dict` in full precision, as a plain fp32 model loads it."""
        return {**self.model.state_dict(), **self._full_precision()}

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state, the masters and the loss scale."""
        return {
            "format": FORMAT,
            "optimizer": self.optimizer.state_dict(),
            "masters": self._full_precision(),
            **self._counters.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_format("This MasterWeights state", state.get("format"), FORMAT)
        self.optimizer.load_state_dict(state["optimizer"])
        self._counters.load_state_dict(state)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if name in state["masters"]:
                tensor.copy_(self._masters.get(tensor, tensor).copy_(state["masters"][name]))


def _run_in_half(device_type: str, dtype: torch.dtype, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Autocast narrows what the layers take. Inputs are left alone, since they may be targets or positions."""
    with torch.autocast(device_type, dtype, cache_enabled=False):
        return widen(forward(*args, **kwargs))
