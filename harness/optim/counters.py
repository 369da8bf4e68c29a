"""What the update rule counts, kept on the device."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.optim.scaler import LossScale, LossScaler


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

    def __init__(self, loss_scale: LossScale, device: torch.device) -> None:
        self.device, self.scaler = device, LossScaler(loss_scale, device)
        self._skipped, self._bad_losses = self.zero(), self.zero()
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

    @contextmanager
    def preserved(self) -> Iterator[None]:
        scale = [] if self.scaler.scale is None else [self.scaler.scale]
        tensors = [*scale, self.scaler.clean_steps, self._skipped, self._bad_losses, *self._streaks.values()]
        values = [tensor.clone() for tensor in tensors]
        try:
            yield
        finally:
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "skipped_steps": int(self._skipped.item())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state["scaler"])
        self._skipped.fill_(state["skipped_steps"])
