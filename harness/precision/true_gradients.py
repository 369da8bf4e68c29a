"""Showing hooks on tensors true gradients, though backward runs on a scaled loss."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.internals.patching import Undo, replace_in_class
from harness.internals.pytorch import gradient_hooks


class TrueGradientHooks:
    def __init__(self, scale: Tensor) -> None:
        self._scale, self._scaled = scale, False

    def install(self, params: Iterable[Tensor]) -> Undo:
        """Covers the hooks that these have, and any that a tensor gets from now on."""
        params, register = list(params), Tensor.register_hook
        for hooks in map(gradient_hooks, params):
            hooks.update({key: partial(self._call, hook) for key, hook in hooks.items()})
        restore = replace_in_class(
            Tensor, "register_hook", lambda tensor, hook: register(tensor, partial(self._call, hook))
        )

        def undo() -> None:
            restore()
            for hooks in map(gradient_hooks, params):
                hooks.update({key: hook.args[0] for key, hook in hooks.items() if self._is_ours(hook)})  # type: ignore[attr-defined]

        return undo

    def _is_ours(self, hook: Callable[..., Any]) -> bool:
        return isinstance(hook, partial) and hook.func == self._call

    @contextmanager
    def scaled(self) -> Iterator[None]:
        self._scaled = True
        try:
            yield
        finally:
            self._scaled = False

    def _call(self, hook: Callable[..., Any], gradient: Tensor | None) -> Any:
        if gradient is None or not self._scaled:
            return hook(gradient)
        true = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / self._scale
        result = hook(true)
        rescaled = ((true if result is None else result) * self._scale).to(gradient.dtype)
        # A hook that clamps must not hide an overflow.
        return rescaled if gradient.is_sparse else torch.where(gradient.isfinite(), rescaled, gradient)
