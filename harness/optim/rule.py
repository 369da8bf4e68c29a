"""The one update rule: unscale, check, clip, step, copy back, adjust the scale. It decides on the device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.internals.pytorch import copy_each, count_as_stepped, multiply_each, stored_values, unscale_each
from harness.optim.casting import RUNNING_NORMS
from harness.optim.masters import Masters
from harness.optim.one_pass import OnePassOptimizer, parameters_of
from harness.optim.passes import keep_finite, total_norm
from harness.optim.scaler import LossScaler
from harness.optim.stepping import Stepper


class Reading(NamedTuple):
    """The rule's counters, as of the last step."""

    loss_scale: float | None
    skipped_steps: int
    skips_in_a_row: int
    bad_losses_in_a_row: int
    grad_norm: float


@dataclass
class _Check:
    norm: Tensor
    overflow: Tensor
    divisor: Tensor | None


class UpdateRule:
    """Serves automatic and manual optimization, eager and graphed, and plain loops.

    Outside `backward`, every `.grad` holds true values, in fp32 where the weight has a master. The exception is a
    `private` rule, for a model that no other code looks at: gradients stay scaled and narrow, and the optimizer's
    kernel unscales and clips them as it reads them.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        scaler: LossScaler,
        masters: Masters | None,
        *,
        private: bool = False,
        accumulate_in_fp32: bool = False,
    ) -> None:
        self.module, self.scaler, self.masters = module, scaler, masters
        self.device = device = scaler.clean_steps.device
        self.private = private and all(isinstance(optimizer, OnePassOptimizer) for optimizer in optimizers)
        # Cleared to measure or inspect the forward and backward passes alone.
        self.updates = True
        # While this is a list, updates are put in it instead of being run.
        self.postponed: list[Callable[[], None]] | None = None
        sparse = any(getattr(part, "sparse", False) is True for part in module.modules())
        self.steppers = {optimizer: Stepper(optimizer, device, sparse) for optimizer in optimizers}
        self._params: list[Tensor] = list(module.parameters())
        self._half = masters.weights if masters else {}
        for param in self._half:
            param.grad_dtype = torch.float32 if accumulate_in_fp32 else None
        for optimizer in optimizers:
            if isinstance(optimizer, OnePassOptimizer):
                optimizer.shared = not self.private
                optimizer.masters = self._half or optimizer.masters
            elif masters:
                masters.adopt(optimizer)
        self._norms = [part for part in module.modules() if isinstance(part, RUNNING_NORMS)]
        self._backups = [tensor.clone() for tensor in self._running_statistics()]
        zeros = partial(torch.zeros, (), dtype=torch.float32, device=device)
        self._skipped, self._bad_losses, self._ignored = zeros(), zeros(), zeros()
        # Noted after each backward pass, because the user's own clipping may then turn infinities into numbers.
        self._overflowed = {optimizer: zeros() for optimizer in optimizers}
        self._streaks = {optimizer: zeros() for optimizer in optimizers}
        self._grad_norms = {optimizer: zeros() for optimizer in optimizers}
        self._checks: dict[Optimizer, _Check] = {}

    def backward(self, loss: Tensor, run: Callable[[Tensor], object]) -> None:
        """Has `run` backpropagate the scaled loss. A loss that is not finite leaves no trace in running statistics."""
        self._checks.clear()
        if not self.private:
            self._rescale()
        run(self.scaler.scaled(loss))
        if not self.private:
            self._unscale()
        with torch.no_grad():
            bad = _not_finite(loss if loss.ndim == 0 else loss.sum())
            torch.addcmul(bad, self._bad_losses, bad, out=self._bad_losses)
            keep_finite(self._running_statistics(), self._backups, bad)

    @torch.no_grad()
    def clip_by_norm(self, optimizer: Optimizer, limit: float) -> Tensor:
        """Returns the norm from before clipping."""
        again = optimizer in self._checks
        check = self._check(optimizer)
        norm = total_norm(_gradients(optimizer), check.divisor, self.device) if again else check.norm
        factor = (limit / (norm + 1e-6)).clamp(max=1.0)
        if self.private:
            check.divisor = factor.reciprocal() if check.divisor is None else check.divisor / factor
        elif gradients := _gradients(optimizer):
            multiply_each(gradients, factor)
        return norm

    @torch.no_grad()
    def clip_by_value(self, optimizer: Optimizer, limit: float) -> None:
        assert not self.private, "scaled gradients cannot be clamped"
        self._check(optimizer)
        nn.utils.clip_grad_value_(parameters_of(optimizer), limit)

    @torch.no_grad()
    def step(self, optimizer: Optimizer, **arguments: Any) -> None:
        check = self._check(optimizer)
        del self._checks[optimizer]
        if not self.private and self.scaler.scale is not None:
            check.overflow = torch.maximum(check.overflow, self._overflowed[optimizer])
        self._skipped += check.overflow
        torch.addcmul(check.overflow, self._streaks[optimizer], check.overflow, out=self._streaks[optimizer])
        if self.postponed is None:
            self._update(optimizer, check, arguments)
        else:
            self.postponed.append(partial(self._update, optimizer, check, arguments))

    def _update(self, optimizer: Optimizer, check: _Check, arguments: dict[str, Any]) -> None:
        if self.updates:
            standing_in = self.masters and not isinstance(optimizer, OnePassOptimizer)
            if standing_in:
                self._widen()  # for a gradient that did not come through `backward`
            with self.masters.standing_in(optimizer) if self.masters and standing_in else nullcontext():
                self.steppers[optimizer].step(check.overflow, check.divisor, **arguments)
        else:
            count_as_stepped(optimizer)
        self.scaler.adjust(check.overflow)

    def _check(self, optimizer: Optimizer) -> _Check:
        if optimizer not in self._checks:
            divisor = self.scaler.scale if self.private else None
            norm = total_norm(_gradients(optimizer), divisor, self.device)
            self._grad_norms[optimizer].copy_(norm)
            self._checks[optimizer] = _Check(norm, _not_finite(norm), divisor)
        return self._checks[optimizer]

    def _with_gradients(self) -> dict[Optimizer | None, list[Tensor]]:
        """Each parameter that has a gradient, once, under its first optimizer."""
        seen: set[int] = set()
        found: dict[Optimizer | None, list[Tensor]] = {}
        for owner in (*self.steppers, None):
            params = parameters_of(owner) if owner else self._params
            found[owner] = [param for param in params if param.grad is not None and id(param) not in seen]
            seen.update(map(id, found[owner]))
        return found

    @torch.no_grad()
    def _rescale(self) -> None:
        """Brings gradients from an earlier backward pass into the form that the next one adds to."""
        if self.scaler.scale is None and not self._half:
            return
        params = [param for owned in self._with_gradients().values() for param in owned]
        if params and self.scaler.scale is not None:
            multiply_each([stored_values(_grad(param)) for param in params], self.scaler.scale)
        for param in params:
            if param in self._half:
                param.grad = _grad(param).to(param.grad_dtype or param.dtype)

    @torch.no_grad()
    def _unscale(self) -> None:
        self._widen()
        if self.scaler.scale is not None:
            inverse = self.scaler.scale.reciprocal()
            for owner, params in self._with_gradients().items():
                flag = self._overflowed[owner].zero_() if owner else self._ignored
                unscale_each([stored_values(_grad(param)) for param in params], flag, inverse)

    def _widen(self) -> None:
        narrow = {param: param.grad for param in self._half if param.grad is not None and param.grad.itemsize == 2}
        for param, grad in narrow.items():
            param.grad = grad.float() if grad.is_sparse else torch.empty_like(grad, dtype=torch.float32)
        if dense := [param for param, grad in narrow.items() if not grad.is_sparse]:
            copy_each([_grad(param) for param in dense], [narrow[param] for param in dense])

    def _running_statistics(self) -> list[Tensor]:
        pairs = ((norm.running_mean, norm.running_var) for norm in self._norms)
        return [tensor for pair in pairs for tensor in pair if tensor is not None]

    def read(self) -> Reading:
        """Waits for the device."""
        count = len(self.steppers)
        scale = self._skipped if self.scaler.scale is None else self.scaler.scale
        values = [scale, self._skipped, self._bad_losses, *self._streaks.values(), *self._grad_norms.values()]
        scale_value, skipped, bad_losses, *rest = torch.stack(values).tolist()
        return Reading(
            loss_scale=None if self.scaler.scale is None else scale_value,
            skipped_steps=int(skipped),
            skips_in_a_row=int(max(rest[:count], default=0)),
            bad_losses_in_a_row=int(bad_losses),
            grad_norm=sum(norm * norm for norm in rest[count:]) ** 0.5,
        )

    def bookkeeping(self) -> list[Tensor]:
        """The rule's own tensors that a step changes."""
        scale = [] if self.scaler.scale is None else [self.scaler.scale]
        counters = [self._skipped, self._bad_losses, *self._overflowed.values(), *self._streaks.values()]
        return [*scale, self.scaler.clean_steps, *counters, *self._backups]

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "skipped_steps": int(self._skipped.item())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state["scaler"])
        self._skipped.fill_(state["skipped_steps"])


def _not_finite(scalar: Tensor) -> Tensor:
    """1.0 or 0.0, in two launches where `isfinite` and a cast take six."""
    return (scalar * 0).nan_to_num_(nan=1.0).float()


def _grad(param: Tensor) -> Tensor:
    assert param.grad is not None
    return param.grad


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [stored_values(param.grad) for param in parameters_of(optimizer) if param.grad is not None]
