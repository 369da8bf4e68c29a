"""The ways to step an optimizer so that an overflow changes nothing, without waiting for the device where possible."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property, partial
from inspect import signature, unwrap
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer

from harness.internals.distributed import is_sharded
from harness.internals.names import available
from harness.internals.patching import override, undo_all, wrap
from harness.internals.pytorch import grad_of, set_grad, step_hooks
from harness.optim.adam import FusedAdam
from harness.optim.one_pass import Copies, OnePassOptimizer, parameters_of
from harness.optim.sgd import FusedSGD
from harness.optim.tables import capturing, has_kernels

# Our kernel; torch's fused one, which also skips on the device; or the optimizer's own step, after a wait.
Route = Literal["one pass", "fused", "host"]
_DTYPE = attrgetter("dtype")
# torch's optimizers but LBFGS call a closure once, before anything else. So do ours.
_USUAL_STEPS = {
    unwrap(kind.step)
    for kind in (OnePassOptimizer, *vars(torch.optim).values())
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not LBFGS
}


class Stepper:
    """Steps one optimizer.

    Args:
        own_hook: A step hook that does not count as the user's.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device, sparse: bool, own_hook: Callable) -> None:
        self.optimizer, self.device, self.sparse, self._own_hook = optimizer, device, sparse, own_hook
        self.calls_closure_first = unwrap(type(optimizer).step) in _USUAL_STEPS
        self._hooks_known = available("update", optimizer=optimizer)
        self._engine: OnePassOptimizer | None = None
        self._layout: list[Any] = []
        self._route: Route = "host"
        self._device_lrs: list[Tensor] = []
        self._published: list[float | None] = []

    @property
    def route(self) -> Route:
        """Asked on every step, since groups, state and hooks come and go."""
        optimizer = self.optimizer
        if not self._hooks_known:
            return "host"
        hooked = any(hook != self._own_hook for hook in step_hooks(optimizer))
        layout = [
            hooked,
            has_kernels(self.device),
            *((id(group), len(group["params"])) for group in optimizer.param_groups),
        ]
        if layout != self._layout:
            self._layout, self._route = layout, self._choose(hooked)
        return self._route

    def _choose(self, hooked: bool) -> Route:
        optimizer = self.optimizer
        if isinstance(optimizer, OnePassOptimizer):
            self._engine = optimizer
            return "host" if hooked or not self.calls_closure_first else "one pass"
        if self.sparse or not can_fuse(optimizer):
            return "host"
        if not hooked and suits_engine(optimizer):
            # Ours has the same arithmetic, and is handed this one's groups and state.
            self._engine = self._engine or (FusedSGD if isinstance(optimizer, SGD) else FusedAdam)([{"params": []}], 0)
            return "one pass"
        return "host" if any(map(is_sharded, self.parameters)) else "fused"

    @property
    def description(self) -> str:
        how = "" if isinstance(self.optimizer, OnePassOptimizer) else self.route
        return type(self.optimizer).__name__ + {"one pass": "(one pass)", "fused": "(fused=True)"}.get(how, "")

    @cached_property
    def survives_infinities(self) -> bool:
        """Whether a new optimizer of this kind keeps a weight finite on an infinite gradient, as Lion does."""
        kind, weight = type(self.optimizer), torch.nn.Parameter(torch.ones(2, 2, device=self.device))
        weight.grad = torch.full_like(weight, torch.inf)
        with suppress(Exception):  # it may need other arguments, or a closure
            named = signature(kind).parameters
            kind([weight], **{key: value for key, value in self.optimizer.defaults.items() if key in named}).step()
            return bool(weight.isfinite().all())
        return False

    def step(
        self, overflow: Tensor, divisor: Tensor | None, write_back: bool, copies: Copies, **arguments: Any
    ) -> None:
        """By the route last asked for. The divisor and copies are for one pass, and `arguments` for the host."""
        optimizer = self.optimizer
        if self._engine and self._route == "one pass":
            self._engine.param_groups, self._engine.state = optimizer.param_groups, optimizer.state
            with self._capturable():
                self._engine.update(divisor, overflow, write_back, copies)
        elif self._route == "fused":
            fuse(optimizer)
            with (
                override(optimizer, "found_inf", overflow),
                override(optimizer, "grad_scale", None),
                self._capturable(),
            ):
                optimizer.step()
        elif not overflow.item():
            optimizer.step(**arguments)

    def settings(self) -> Hashable:
        """What a graph of the step freezes. The learning rates are not among it."""
        return tuple(
            (key, _frozen(value))
            for group in self.optimizer.param_groups
            for key, value in group.items()
            if (key in self.optimizer.defaults and key != "lr") or (key == "lr" and _on_gpu(value))
        )

    def addresses(self) -> Hashable:
        """Where everything that the step reads and writes now is."""
        params = self.parameters
        grads: list[Any] = list(map(grad_of, params))
        present = tuple(map(is_not, grads, repeat(None)))
        grads = list(compress(grads, present))
        states = [each for each in chain(*map(dict.values, self.optimizer.state.values())) if each is not None]
        places = map(Tensor.data_ptr, chain(compress(params, present), grads, states))
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        return (*sizes, present, *places, *map(_DTYPE, grads), *map(Tensor.stride, grads))

    def publish_learning_rates(self) -> None:
        """Copies changed rates to where a graph reads them. Schedulers keep working on plain numbers."""
        for index, group in enumerate(self.optimizer.param_groups):
            if index == len(self._device_lrs):
                self._device_lrs.append(torch.zeros((), dtype=torch.float32, device=self.device))
                self._published.append(None)
            if not _on_gpu(group["lr"]) and group["lr"] != self._published[index]:
                self._published[index] = float(group["lr"])
                self._device_lrs[index].fill_(float(group["lr"]))

    def _capturable(self) -> undo_all:
        """During a capture, the groups take their rates from the device."""
        undos = []
        if self._device_lrs and capturing(self.device):
            for group, lr in zip(self.optimizer.param_groups, self._device_lrs, strict=False):
                wanted = {"lr": group["lr"] if _on_gpu(group["lr"]) else lr, "capturable": True}
                before = {key: group[key] for key in wanted if key in group}
                group.update({key: wanted[key] for key in before})
                undos.append(partial(group.update, before))
        return undo_all(*undos)

    def release(self) -> None:
        """Leaves a stock optimizer's step counts where torch keeps them."""
        if isinstance(self._engine, FusedAdam) and self._engine is not self.optimizer:
            for group in self.optimizer.param_groups:
                for state in filter(None, map(self.optimizer.state.get, group["params"])):
                    state["step"] = state["step"] if group["fused"] or group["capturable"] else state["step"].cpu()

    @property
    def parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer)


def _on_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _frozen(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.data_ptr() if value.is_cuda else float(value)
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def zeroing_quickly(optimizer: Optimizer) -> undo_all:
    """torch's own `zero_grad` spends longer on its span for the profiler than on a small model's gradients."""
    is_torchs = getattr(optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad
    return wrap(optimizer, "zero_grad", _zero_grad) if is_torchs else undo_all()


def _zero_grad(method: Any, set_to_none: bool = True) -> None:
    if set_to_none:
        for param in parameters_of(method.__self__):
            set_grad(param, None)
    else:
        method(False)


def can_fuse(optimizer: Optimizer) -> bool:
    # Dampened SGD treats its first step specially, so it cannot start from a zero velocity.
    declined = type(optimizer) not in (SGD, Adam, AdamW) or any(
        group["fused"] is False or group["foreach"] or group["differentiable"] or group.get("dampening")
        for group in optimizer.param_groups
    )
    return not declined and all(param.is_floating_point() and param.is_cuda for param in parameters_of(optimizer))


def suits_engine(optimizer: Optimizer) -> bool:
    """The engine keeps its moments in fp32, which is torch's choice for fp32 parameters alone."""
    plain = not any(group.get("amsgrad") or group["maximize"] for group in optimizer.param_groups)
    return plain and all(
        param.dtype == torch.float32 and has_kernels(param.device) for param in parameters_of(optimizer)
    )


def fuse(optimizer: Optimizer) -> None:
    """Turns torch's fused kernel on. Repeated on every step, because loading state or adding a group undoes it."""
    for group in optimizer.param_groups:
        group["fused"] = True
        for param in group["params"]:
            if param.grad is None:
                continue
            state = optimizer.state[param]
            if group.get("momentum") and state.get("momentum_buffer") is None:
                # torch leaves it uninitialised when the first step overflows.
                state["momentum_buffer"] = torch.zeros_like(param)
            for key, value in state.items():
                if not value.is_cuda:
                    state[key] = value.to(param.device)
                elif value.ndim > 1 and value.stride() != param.stride():
                    state[key] = torch.empty_like(param).copy_(value)
