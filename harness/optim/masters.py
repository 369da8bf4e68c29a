"""For a plain loop: half-precision weights, and the fp32 originals that the optimizer updates."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.optim.passes import convert, follow_weights, followed, placed_like


class Masters:
    """Narrows `params` in place, and keeps their fp32 values. A value written to a half weight replaces its master."""

    def __init__(self, params: Iterable[Tensor], dtype: torch.dtype) -> None:
        self.weights = {param: param.detach().float() for param in params}
        self._standing_in = False
        for param in self.weights:
            param.grad = None
            param.data = param.detach().to(dtype)
            param.grad_dtype = None

    def adopt(self, optimizer: Optimizer) -> None:
        """Has an ordinary optimizer, or one that wraps others, load and keep its state in fp32."""
        for param, state in optimizer.state.items():
            if param in self.weights:
                state.update({key: value.float() for key, value in state.items() if _is_float_tensor(value)})
        # torch casts loaded state to the dtype of the parameters.
        load = optimizer.load_state_dict

        def load_in_fp32(state_dict: dict[str, Any]) -> None:
            with self.standing_in():
                load(state_dict)

        optimizer.load_state_dict = load_in_fp32  # type: ignore[method-assign]

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Meanwhile the parameters are their fp32 masters. What is written to them is rounded into the weights."""
        if self._standing_in:
            yield
            return
        params = list(self.weights)
        halves = [param.data for param in params]
        self.weights.update({param: placed_like(param, self.weights[param]) for param in params})
        follow_weights(halves, list(self.weights.values()))
        for param in params:
            param.data = self.weights[param]
        self._standing_in = True
        try:
            yield
        finally:
            self._standing_in = False
            for param, half in zip(params, halves, strict=True):
                self.weights[param], param.data = param.data, half
            convert(halves, list(self.weights.values()))

    @torch.no_grad()
    def full_precision(self, module: nn.Module) -> dict[str, Tensor]:
        """The entries of the module's `state_dict` that have a master. On the CPU, to spare the device's memory."""
        return {
            key: followed(self.weights[tensor].cpu(), tensor.cpu())
            for key, tensor in module.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and tensor in self.weights
        }


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
