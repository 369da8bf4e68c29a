"""torch's SGD arithmetic, in one pass over memory."""

from typing import Any

from torch import Tensor

from harness.errors import require
from harness.optim.one_pass import Group, Kernel, OnePassOptimizer


class FusedSGD(OnePassOptimizer):
    """SGD with momentum and no dampening. Its velocity starts at zero, so an overflow on the first step is safe."""

    def __init__(
        self, params: Any, lr: float, momentum: float = 0.0, weight_decay: float = 0.0, nesterov: bool = False
    ) -> None:
        require(min(lr, momentum, weight_decay) >= 0, "lr, momentum and weight_decay cannot be negative.")
        require(momentum or not nesterov, "nesterov needs a momentum above 0.")
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov})

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _call_kernel(self, kernel: Kernel, group: Group, params: list[Tensor], skip: Tensor | None) -> bool:
        rule = "sgd" if not group["momentum"] else "nesterov" if group["nesterov"] else "momentum"
        return kernel(rule, (float(group["momentum"]),), None)

    def _update(self, group: Group, state: dict[str, Tensor], weight: Tensor, grad: Tensor) -> None:
        if group["weight_decay"]:
            grad = grad.add(weight, alpha=group["weight_decay"])
        if momentum := group["momentum"]:
            velocity = state["momentum_buffer"].mul_(momentum).add_(grad)
            grad = grad.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        if isinstance(group["lr"], Tensor):
            weight.addcmul_(grad, group["lr"], value=-1)
        else:
            weight.add_(grad, alpha=-group["lr"])
