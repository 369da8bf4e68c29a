"""Half-precision copies of a module's fp32 weights, which stand in during traced forward and backward passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from harness.internals.patching import override, undo_all
from harness.internals.pytorch import lasting_like
from harness.optim.passes import add_to, convert


class WorkingCopies:
    """The module keeps its fp32 parameters, so whatever reads or writes them between steps needs no special case.

    A write through `.data` leaves no sign, so copies are made anew, in one launch, each time that they are used.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.of: dict[Tensor, Tensor] = {}
        self._kept_current = False

    def __call__(self, params: Sequence[Tensor]) -> list[Tensor]:
        """The copies, up to date."""
        new = [param for param in params if not _mirrors(self.of.get(param), param)]
        self.of.update({param: lasting_like(param, self.dtype) for param in new})
        stale = new if self._kept_current else params
        convert([self.of[param] for param in stale], stale)
        return [self.of[param] for param in params]

    def refresh(self) -> None:
        self(list(self.of))

    def kept_current(self) -> undo_all:
        """For steps in which only the update writes the weights, and writes the copies with them."""
        return override(self, "_kept_current", True)

    @property
    def written_by_update(self) -> dict[Tensor, Tensor]:
        return self.of if self._kept_current else {}

    add_to = staticmethod(add_to)

    @staticmethod
    def widened(gradients: Sequence[Tensor]) -> list[Tensor]:
        wide = [torch.empty_like(gradient, dtype=torch.float32) for gradient in gradients]
        convert(wide, gradients)
        return wide


def _mirrors(copy: Tensor | None, param: Tensor) -> bool:
    return copy is not None and copy.shape == param.shape and copy.device == param.device
