"""What the owner of some networks tells the graphs about them."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from harness.graphs.budget import Budget


class Copies(Protocol):
    """Half-precision stand-ins for fp32 weights."""

    dtype: torch.dtype

    def __call__(self, params: Sequence[Tensor]) -> list[Tensor]: ...

    def widened(self, gradients: Sequence[Tensor]) -> list[Tensor]: ...

    def add_to(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None: ...


@dataclass
class Settings:
    """
    Attributes:
        budget: It has the recorder. None traces and compiles, but captures nothing.
        compile: Whether the stage now running is to be compiled.
        channels_last: Run half-precision convolutions channels-last, inside the graph only.
        copies: Stand in for the weights that autocast would narrow.
        narrow_gradients: Whether the stand-ins' gradients may be left in half precision.
        in_own_backward: Whether the backward pass now running is the owner's, which alone knows of such gradients.
        assign_gradients: Nothing, such as DDP, listens to autograd's accumulation, so `.grad` may be set directly.
        eager: Trace at the first chance, whatever that costs.
        batches_left: In the stage now running, with later epochs' too.
        before_warm_up: Called before a traced graph first runs.
        on_trouble: Is told of each part that gives up, and why.
    """

    device: torch.device
    budget: Budget | None
    compile: Callable[[], bool] = bool
    channels_last: bool = False
    copies: Copies | None = None
    narrow_gradients: Callable[[], bool] = bool
    in_own_backward: Callable[[], bool] = bool
    assign_gradients: bool = True
    eager: bool = False
    batches_left: Callable[[], float] = lambda: math.inf
    before_warm_up: Callable[[], None] = lambda: None
    on_trouble: Callable[[str, BaseException], None] = lambda part, error: None
    compiled: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def warming_up(self) -> AbstractContextManager:
        return self.budget.needs.warming_up() if self.budget else nullcontext()

    def growing(self) -> AbstractContextManager:
        return self.budget.recorder.growing() if self.budget else nullcontext()

    def disown(self) -> None:
        """A loss that the module keeps leads here through autograd, where the garbage collector cannot follow."""
        self.compile = self.narrow_gradients = self.in_own_backward = self.batches_left = bool
        self.before_warm_up, self.on_trouble, self.budget = lambda: None, lambda part, error: None, None
