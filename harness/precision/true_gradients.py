"""Showing the user's code true gradients, though backward runs on a scaled loss and may leave them narrow."""

import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from inspect import unwrap
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.internals.patching import set_attribute, undo_all, wrap_in_thread
from harness.internals.pytorch import grad_of, gradient_hooks
from harness.optim.casting import map_tensors
from harness.optim.rule import UpdateRule
from harness.user_code import is_in

_ZEROING = (unwrap(Optimizer.zero_grad).__code__, unwrap(nn.Module.zero_grad).__code__)
_listeners: dict[int, Callable[[Tensor], None]] = {}


def hearing_reads(params: Iterable[Tensor], listener: Callable[[Tensor], None]) -> undo_all:
    """Meanwhile `listener(param)` runs before other people's code gets that `.grad`, by whatever name it asks."""
    own = dict.fromkeys(map(id, params), listener)
    _listeners.update(own)
    return undo_all(lambda: [_listeners.pop(key, None) for key in own], set_attribute(nn.Parameter, "grad", _GRAD))


def _read_grad(param: Tensor) -> Tensor | None:
    if grad_of(param) is not None and _looks(sys._getframe(1).f_code) and (listener := _listeners.get(id(param))):
        listener(param)
    return grad_of(param)


@cache
def _looks(caller: CodeType) -> bool:
    return caller not in _ZEROING and not is_in(caller.co_filename, "harness")


_GRAD = property(_read_grad, Tensor.grad.__set__, Tensor.grad.__delete__)  # type: ignore[union-attr]


class ScalerView(torch.amp.GradScaler):
    """What `precision_plugin.scaler` gives code that was written for Lightning's. The update rule does the work."""

    def __init__(self, rule: UpdateRule) -> None:
        super().__init__(enabled=False)
        self.rule = rule

    def is_enabled(self) -> bool:
        return True

    def get_scale(self) -> float:
        return self.rule.counters.read().loss_scale or 1.0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.get_scale()}

    def scale(self, outputs: Any) -> Any:
        self.rule.gradients.prepare()
        return map_tensors(self.rule.scaler.scaled, outputs)

    def unscale_(self, optimizer: Optimizer) -> None:
        self.rule.gradients.reveal()

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        self.unscale_(optimizer)
        return optimizer.step(*args, **kwargs)


def unscaling_for_hooks(params: list[Tensor], scale: Tensor, is_scaled: Callable[[], bool]) -> undo_all:
    """Covers the hooks that these have, and any that a tensor gets meanwhile."""

    def call(hook: Callable[..., Any], gradient: Tensor | None) -> Any:
        if gradient is None or not is_scaled():
            return hook(gradient)
        true = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / scale
        result = hook(true)
        rescaled = ((true if result is None else result) * scale).to(gradient.dtype)
        # A hook that clamps must not hide an overflow.
        return rescaled if gradient.is_sparse else torch.where(gradient.isfinite(), rescaled, gradient)

    def uncover() -> None:
        for hooks in map(gradient_hooks, params):
            hooks.update({key: hook.args[0] for key, hook in hooks.items() if getattr(hook, "func", None) is call})  # type: ignore[attr-defined]

    for hooks in map(gradient_hooks, params):
        hooks.update({key: partial(call, hook) for key, hook in hooks.items()})
    return undo_all(
        uncover,
        wrap_in_thread(Tensor, "register_hook", lambda register, tensor, hook: register(tensor, partial(call, hook))),
    )
