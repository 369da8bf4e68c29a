"""The loss scale, and what the update rule counts, kept on the device."""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.internals.patching import undo_all
from harness.internals.pytorch import adjust_scale

FIRST_SCALE = 2.0**16
LARGEST_SCALE = 2.0**24
# A dynamic scale stops falling here, and then counts as collapsed.
COLLAPSED_SCALE = 0.5
GROWTH_INTERVAL = 2000


class LossScaler:
    """No scale, a static one, or a dynamic one that halves on overflow and doubles after 2000 clean steps."""

    def __init__(self, setting: float | str | None, device: torch.device) -> None:
        self.dynamic = setting == "dynamic"
        first = FIRST_SCALE if self.dynamic else setting
        self.scale: Any = None if first is None else torch.tensor(first, dtype=torch.float32, device=device)
        self.clean_steps = torch.zeros((), dtype=torch.int32, device=device)

    def scaled(self, loss: Tensor) -> Tensor:
        if self.scale is None:
            return loss
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.scale

    def adjust(self, overflow: Tensor, halved: Tensor | None = None) -> None:
        """Counts a step. `halved` is 1 if `halve` has already answered its overflow."""
        if self.dynamic:
            if halved is not None:
                self.scale *= 1 + halved  # for the next line to take back
            adjust_scale(self.scale, self.clean_steps, overflow, GROWTH_INTERVAL)
            self.scale.clamp_(COLLAPSED_SCALE, LARGEST_SCALE)

    def halve(self, overflow: Tensor) -> None:
        """If `overflow` is 1."""
        if self.dynamic:
            self.scale.div_(1 + overflow).clamp_(min=COLLAPSED_SCALE)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale.item(), "clean_steps": self.clean_steps.item()} if self.dynamic else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.dynamic and state:
            self.scale.fill_(state["scale"])
            self.clean_steps.fill_(state["clean_steps"])


class Reading(NamedTuple):
    """As of the last step."""

    loss_scale: float | None
    skipped_steps: int
    skips_in_a_row: int
    bad_losses_in_a_row: int
    grad_norm: float


def not_finite(scalar: Tensor) -> Tensor:
    """1.0 or 0.0, in two launches where `isfinite` and a cast take six."""
    return (scalar * 0).nan_to_num_(nan=1.0).float()


class Counters:
    """The loss scale, skipped steps, bad losses and gradient norms. They outlive any one set of optimizers."""

    def __init__(self, loss_scale: float | str | None, device: torch.device) -> None:
        self.device, self.scaler = device, LossScaler(loss_scale, device)
        self._skipped, self._bad_losses = self.zero(), self.zero()
        self.raw_steps = 0  # of optimizers that the user's code steps directly
        self._streaks: dict[Optimizer, Tensor] = defaultdict(self.zero)
        self.norms: dict[Optimizer, Tensor] = defaultdict(self.zero)

    def zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device=self.device)

    def forget_optimizers(self) -> None:
        self._streaks.clear()
        self.norms.clear()
        self._bad_losses.zero_()

    def count_loss(self, bad: Tensor) -> None:
        torch.addcmul(bad, self._bad_losses, bad, out=self._bad_losses)

    def count_step(self, optimizer: Optimizer, overflow: Tensor) -> None:
        self._skipped += overflow
        torch.addcmul(overflow, self._streaks[optimizer], overflow, out=self._streaks[optimizer])

    def read(self) -> Reading:
        """Waits for the device."""
        scale, count = self.scaler.scale, len(self._streaks)
        values = [self._skipped if scale is None else scale, self._skipped, self._bad_losses]
        scale_value, skipped, bad_losses, *rest = torch.stack(
            [*values, *self._streaks.values(), *self.norms.values()]
        ).tolist()
        return Reading(
            loss_scale=None if scale is None else scale_value,
            skipped_steps=int(skipped),
            skips_in_a_row=int(max(rest[:count], default=0)),
            bad_losses_in_a_row=int(bad_losses),
            grad_norm=sum(norm * norm for norm in rest[count:]) ** 0.5,
        )

    def preserved(self) -> undo_all:
        tensors = [self.scaler.scale, self.scaler.clean_steps, self._skipped, self._bad_losses, *self._streaks.values()]
        return undo_all(*(partial(tensor.copy_, tensor.clone()) for tensor in tensors if tensor is not None))

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "skipped_steps": int(self._skipped.item())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state["scaler"])
        self._skipped.fill_(state["skipped_steps"])
