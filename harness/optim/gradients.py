"""Turning gradients from the form that backward leaves, scaled and perhaps narrow, into true fp32 values."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.internals.distributed import is_sharded
from harness.internals.pytorch import grad_of, stored_values, unscale_each
from harness.optim.counters import Counters
from harness.optim.one_pass import parameters_of
from harness.optim.passes import convert, total_norm


def gradients_of(params: Iterable[Tensor]) -> list[Tensor]:
    return [stored_values(param.grad) for param in params if param.grad is not None]


def norm_of(params: Iterable[Tensor], divisor: Tensor | None, device: torch.device) -> Tensor:
    """Of their gradients, over all shards."""
    gradients = (each for each in map(grad_of, params) if each is not None)
    return total_norm((stored_values(each) if each.is_sparse else each for each in gradients), divisor, device)


class Gradients:
    """Tracks which form a module's gradients are in.

    Args:
        optimizers: Gives the current ones.
        is_narrow: Whether a parameter's gradient is narrower than the update needs.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: Callable[[], Iterable[Optimizer]],
        counters: Counters,
        is_narrow: Callable[[Tensor], bool],
    ) -> None:
        self._optimizers, self._scaler, self._is_narrow = optimizers, counters.scaler, is_narrow
        self._params: list[Tensor] = list(module.parameters())
        self.raw, self.sharded = False, any(map(is_sharded, self._params))
        self._divisor, self._divided = counters.zero(), False
        # Noted at once, because the user's own clipping may then turn infinities into numbers.
        self.overflowed: dict[Optimizer | None, Tensor] = defaultdict(counters.zero)
        self._stale: dict[Optimizer | None, Tensor] = defaultdict(counters.zero)

    def _by_owner(self) -> dict[Optimizer | None, list[Tensor]]:
        """Each parameter that has a gradient, once, under its first optimizer."""
        seen: set[int] = set()
        found: dict[Optimizer | None, list[Tensor]] = {}
        for owner in (*self._optimizers(), None):
            params = parameters_of(owner) if owner else self._params
            found[owner] = [param for param in params if param.grad is not None and id(param) not in seen]
            seen.update(map(id, found[owner]))
        return found

    def unowned(self) -> list[Tensor]:
        return self._by_owner()[None]

    @torch.no_grad()
    def prepare(self) -> None:
        """Brings gradients from an earlier backward pass into the form that the next one adds to."""
        if not self.raw and self._scaler.scale is not None:
            self._stale.clear()
            for owner, params in self._by_owner().items():
                if params:
                    self._unscale(params, self._stale[owner], self._scaler.scale)
        self.raw = True

    @torch.no_grad()
    def reveal(self) -> None:
        """Widens and unscales. A dynamic scale is halved here, once, whoever steps on an overflow afterwards."""
        if not self.raw:
            return
        self.raw, owned = False, self._by_owner()
        self._widen([param for params in owned.values() for param in params if self._is_narrow(param)])
        if self._scaler.scale is None:
            return
        inverse, fresh = self._scaler.scale.reciprocal(), []
        for owner, params in owned.items():
            flag = self.overflowed[owner].zero_()
            if params:
                self._unscale(params, flag, inverse)
                fresh.append(flag * (1 - self._stale[owner]) if owner in self._stale else flag)
        if fresh:
            self._scaler.halve(torch.stack(fresh).max() if len(fresh) > 1 else fresh[0])

    def _unscale(self, params: list[Tensor], overflowed: Tensor, inverse: Tensor) -> None:
        unscale_each(gradients_of(params), overflowed, inverse)
        if self.sharded:
            torch.distributed.all_reduce(overflowed, torch.distributed.ReduceOp.MAX)

    def note_divisor(self, divisor: Tensor | None) -> None:
        """An update leaves narrow gradients as they are, since their true values might not fit."""
        self._divided = divisor is not None
        if divisor is not None:
            self._divisor.copy_(divisor)

    @torch.no_grad()
    def show(self, param: Any) -> bool:
        """Makes a narrow gradient an ordinary one, and returns whether it was."""
        if narrow := self._is_narrow(param):
            wide = param.grad.to(param.dtype)
            param.grad = wide.div_(self._divisor) if self._divided and not self.raw else wide
        return narrow

    def _widen(self, params: list[Tensor]) -> None:
        narrow = {param: param.grad for param in params if param.grad is not None}
        for param, grad in narrow.items():
            param.grad = grad.float() if grad.is_sparse else torch.empty_like(grad, dtype=torch.float32)
        if dense := [param for param, grad in narrow.items() if not grad.is_sparse]:
            convert(gradients_of(dense), [narrow[param] for param in dense])
