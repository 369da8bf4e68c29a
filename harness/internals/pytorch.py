"""Private names of torch."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.internals.names import find
from harness.internals.patching import Undo, wrap_in_thread

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = find("torch.utils._python_dispatch.TorchDispatchMode") or object
__all__ = ["TorchDispatchMode"]

_LAYER_HOOKS = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GRADIENT_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
grad_of: Callable[[Tensor], Tensor | None] = Tensor.grad.__get__  # type: ignore[union-attr]
set_grad: Callable[[Tensor, Any], None] = Tensor.grad.__set__  # type: ignore[union-attr]
add_each: Callable[[Any, Any], None] = find("torch._foreach_add_")
copy_each: Callable[[Any, Any], None] = find("torch._foreach_copy_")
multiply_each: Callable[[Any, Tensor], None] = find("torch._foreach_mul_")
is_mutating: Callable[[Any], bool] = attrgetter("_schema.is_mutable")
# The module's own dictionary, which is far quicker to read than its attributes.
buffers_of: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
parameters_by_name: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")


def adjust_scale(scale: Tensor, clean_steps: Tensor, overflow: Tensor, interval: int) -> None:
    """Halves it on an overflow, and doubles it after `interval` clean steps."""
    torch._amp_update_scale_(scale, clean_steps, overflow, 2.0, 0.5, interval)


def lasting_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Uninitialised memory that outlives a step. Among a step's activations, it would keep their blocks reserved."""
    with torch.inference_mode(False):
        if tensor.is_cuda and not torch.cuda.is_current_stream_capturing():
            # Streams share no blocks, and nothing is ever launched on this one.
            with suppress(torch.OutOfMemoryError), torch.cuda.stream(_idle_stream(tensor.device)):
                return torch.empty_like(tensor.detach(), dtype=dtype)
        return torch.empty_like(tensor.detach(), dtype=dtype)


@cache
def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def zero_each(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


def unscale_each(tensors: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """Multiplies by `inverse`, and sets `found_inf` to 1 on meeting an infinity or NaN."""
    for dtype in {tensor.dtype for tensor in tensors}:
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        if dtype == torch.bfloat16 or dtype.is_complex:  # torch's kernel lacks these
            multiply_each(alike, inverse)
        else:
            torch._amp_foreach_non_finite_check_and_unscale_(alike, found_inf, inverse)


class LayerState:
    """Everything that stock layers' forward passes depend on, but their tensors' values. It is quick to check."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._layers = list(layers)
        hooks = list(chain.from_iterable(map(_LAYER_HOOKS, self._layers)))
        held = [table for each in self._layers for table in (each._parameters, each._buffers)]
        self._tensors = [each for table in held for each in table.values() if each is not None]
        tables = [*hooks, *held, *(table for each in self._layers for table in (vars(each), each._modules))]
        self._views = [table.values() for table in tables]
        self._objects, self._facts = self._read()
        self.hooked = any(hooks) or self._facts[0] or self._facts[1]

    def _read(self) -> tuple[list[Any], list[Any]]:
        kinds, tensors = list(map(type, self._layers)), self._tensors
        hooked = nn.modules.module._has_any_global_hook(), any_gradient_hooks(tensors)
        objects = [*chain.from_iterable(self._views), *kinds, *map(attrgetter("forward"), kinds)]
        return objects, [*hooked, *map(Tensor.data_ptr, tensors), *map(attrgetter("requires_grad"), tensors)]

    def holds(self) -> bool:
        objects, facts = self._read()
        return facts == self._facts and len(objects) == len(self._objects) and all(map(is_, objects, self._objects))


def stored_values(gradient: Tensor) -> Tensor:
    """Of a sharded one, this rank's."""
    return gradient._values() if gradient.is_sparse else getattr(gradient, "_local_tensor", gradient)


class SkipsByItself:
    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self.unscales_in_step()

    def unscales_in_step(self) -> bool:
        """Whether a stock GradScaler should leave unscaling and skipping to `step`."""
        return True


def step_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    """What `optimizer.step()` runs besides its class's method and a scheduler's bookkeeping."""
    own, shared = vars(optimizer).get("step"), sys.modules[Optimizer.__module__]
    by_scheduler = hasattr(own, "_wrapped_by_lr_sched") and getattr(own, "__wrapped__", None) is type(optimizer).step
    tables = (
        *(optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks),
        *(shared._global_optimizer_pre_hooks, shared._global_optimizer_post_hooks),
    )
    return [hook for table in tables for hook in table.values()] + ([own] if own and not by_scheduler else [])


def gradient_hooks(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    """Those of `register_hook`. Autograd reads this very dictionary."""
    return tensor._backward_hooks or {}


def any_gradient_hooks(tensors: Iterable[Tensor]) -> bool:
    return any(chain.from_iterable(map(_GRADIENT_HOOKS, tensors)))


def call_after_synchronize(listener: Callable[[], None]) -> Undo:
    """torch's own debug mode does not report these explicit waits."""

    def synchronize(original: Callable[..., None], device: Any = None) -> None:
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(0)  # so that a release which does report it is not heard twice
        try:
            original(device)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        listener()

    return wrap_in_thread(torch.cuda, "synchronize", synchronize)


def count_as_stepped(optimizer: Optimizer) -> None:
    """Keeps schedulers from warning that they ran first, when the optimizer's step was skipped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
