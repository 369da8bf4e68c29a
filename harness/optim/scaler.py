"""The loss scale, kept and adjusted on the device."""

from typing import Any, Literal

import torch
from torch import Tensor

from harness.internals.pytorch import adjust_scale

LossScale = float | Literal["dynamic"] | None

FIRST_SCALE = 2.0**16
LARGEST_SCALE = 2.0**24
# A dynamic scale stops falling here, and then counts as collapsed.
COLLAPSED_SCALE = 0.5
GROWTH_INTERVAL = 2000


class LossScaler:
    """No scale, a static one, or a dynamic one that halves on overflow and doubles after 2000 clean steps."""

    def __init__(self, setting: LossScale, device: torch.device) -> None:
        self.dynamic = setting == "dynamic"
        first = FIRST_SCALE if self.dynamic else setting
        self.scale = None if first is None else torch.tensor(first, dtype=torch.float32, device=device)
        self.clean_steps = torch.zeros((), dtype=torch.int32, device=device)

    def scaled(self, loss: Tensor) -> Tensor:
        if self.scale is None:
            return loss
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.scale

    def adjust(self, overflow: Tensor, halved: Tensor | None = None) -> None:
        """Counts a step. `halved` is 1 if `halve` has already answered its overflow."""
        if self.dynamic:
            assert self.scale is not None
            if halved is not None:
                self.scale *= 1 + halved  # for the next line to take back
            adjust_scale(self.scale, self.clean_steps, overflow, 2.0, 0.5, GROWTH_INTERVAL)
            self.scale.clamp_(COLLAPSED_SCALE, LARGEST_SCALE)

    def halve(self, overflow: Tensor) -> None:
        """If `overflow` is 1."""
        if self.dynamic:
            assert self.scale is not None
            self.scale.div_(1 + overflow).clamp_(min=COLLAPSED_SCALE)

    def state_dict(self) -> dict[str, Any]:
        if self.scale is None or not self.dynamic:
            return {}
        return {"scale": self.scale.item(), "clean_steps": self.clean_steps.item()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scale is not None and self.dynamic and state:
            self.scale.fill_(state["scale"])
            self.clean_steps.fill_(state["clean_steps"])
