"""Half-precision weights, and the fp32 originals that the optimizer updates."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.errors import require
from harness.internals.pytorch import copy_each
from harness.optim.passes import follow_weights, followed


def placed_like(param: Tensor, tensor: Tensor) -> Tensor:
    """`tensor` on the device and in the memory order of `param`; itself if it already is."""
    if tensor.stride() == param.stride() and tensor.device == param.device:
        return tensor
    placed = torch.empty_like(param, dtype=tensor.dtype)
    # A parameter with gaps in memory has strides that no new tensor shares.
    return tensor if placed.stride() == tensor.stride() and placed.device == tensor.device else placed.copy_(tensor)


def narrow(module: nn.Module, dtype: torch.dtype, kept: Iterable[nn.Module]) -> "Masters":
    """Casts `module` in place, except `kept` and whatever shares their tensors. Returns the values from before."""
    spared = {tensor for part in kept for tensor in (*part.parameters(), *part.buffers())}
    masters = Masters(module)
    for name, param in module.named_parameters():
        require(not nn.parameter.is_lazy(param), f"{name} is lazy. Run the model once before changing its precision.")
        if param.is_floating_point() and param not in spared:
            masters.weights[param] = param.detach().float()
            param.grad = None
            param.data = param.detach().to(dtype)
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            if buffer.is_floating_point() and buffer not in spared:
                masters.buffers[owner, name] = buffer.float()
                setattr(owner, name, buffer.to(dtype))
    return masters


class Masters:
    """The fp32 values behind a module's half tensors. A value written to a half tensor replaces its master."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.weights: dict[Tensor, Tensor] = {}
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}

    def adopt(self, optimizer: Optimizer) -> None:
        """Keeps the state of an ordinary optimizer in fp32, now and when it is loaded."""
        for param, state in optimizer.state.items():
            if param in self.weights:
                state.update({key: value.float() for key, value in state.items() if _is_float_tensor(value)})
        # torch casts loaded state to the dtype of the parameters that it finds in the groups.
        load = optimizer.load_state_dict

        def load_in_fp32(state_dict: dict[str, Any]) -> None:
            with self._swapped_in(optimizer):
                load(state_dict)

        optimizer.load_state_dict = load_in_fp32  # type: ignore[method-assign]

    @contextmanager
    def standing_in(self, optimizer: Optimizer) -> Iterator[None]:
        """Has the optimizer work on the masters, given fp32 gradients, and rounds its result into the weights."""
        params = [
            param
            for group in optimizer.param_groups
            for param in group["params"]
            if param.grad is not None and param in self.weights
        ]
        with self._swapped_in(optimizer):
            masters = [self.weights[param] for param in params]
            with torch.no_grad():
                follow_weights(params, masters)
            for param, master in zip(params, masters, strict=True):
                master.grad = param.grad
            try:
                yield
            finally:
                for master in masters:
                    master.grad = None
        if params:
            with torch.no_grad():
                copy_each(params, masters)

    @contextmanager
    def _swapped_in(self, optimizer: Optimizer) -> Iterator[None]:
        swaps = {}
        for group in optimizer.param_groups:
            for param in filter(self.weights.__contains__, group["params"]):
                # A frozen parameter's master stays off the device until it thaws.
                if param.requires_grad or param.grad is not None:
                    self.weights[param] = placed_like(param, self.weights[param])
                swaps[param] = self.weights[param]
        _swap(optimizer, swaps)
        try:
            yield
        finally:
            _swap(optimizer, {master: param for param, master in swaps.items()})

    @torch.no_grad()
    def full_precision(self) -> dict[str, Tensor]:
        """The entries of the module's `state_dict` that have a master, in fp32."""
        originals = {getattr(owner, name): value for (owner, name), value in self.buffers.items()} | self.weights
        return {
            key: _current(originals[tensor], tensor)
            for key, tensor in self.module.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and tensor in originals
        }

    @torch.no_grad()
    def restore(self) -> None:
        """Turns the module back into an fp32 one that holds the masters' values."""
        for param, master in self.weights.items():
            param.grad = None
            param.data = _current(master, param).to(param.device)
            param.grad_dtype = torch.float32
        for (owner, name), original in self.buffers.items():
            buffer = getattr(owner, name)
            setattr(owner, name, _current(original, buffer).to(buffer.device))
        self.weights.clear()
        self.buffers.clear()


def _current(master: Tensor, half: Tensor) -> Tensor:
    """Worked out on the CPU, so that saving does not raise the device's peak memory."""
    return followed(master.cpu(), half.cpu()) if master.shape == half.shape else half.cpu().float()


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _swap(optimizer: Optimizer, swaps: dict[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [swaps.get(param, param) for param in group["params"]]
    for old, new in swaps.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
