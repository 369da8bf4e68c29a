"""Running torch's own SGD, Adam and AdamW through faster kernels, on their own groups and state."""

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from harness.optim.adam import FusedAdam
from harness.optim.one_pass import OnePassOptimizer, parameters_of
from harness.optim.sgd import FusedSGD
from harness.optim.tables import has_kernels


class _AdamEngine(FusedAdam):
    def _show_group_steps(self) -> None:
        """torch's groups have no step count."""


def can_fuse(optimizer: Optimizer) -> bool:
    # Dampened SGD treats its first step specially, so it cannot start from a zero velocity.
    declined = type(optimizer) not in (SGD, Adam, AdamW) or any(
        group["fused"] is False or group["foreach"] or group["differentiable"] or group.get("dampening")
        for group in optimizer.param_groups
    )
    return not declined and all(param.is_floating_point() and param.is_cuda for param in parameters_of(optimizer))


def suits_engine(optimizer: Optimizer) -> bool:
    """The engine keeps its moments in fp32, which is torch's choice for fp32 parameters alone."""
    plain = not any(group.get("amsgrad") or group["maximize"] for group in optimizer.param_groups)
    return plain and all(
        param.dtype == torch.float32 and has_kernels(param.device) for param in parameters_of(optimizer)
    )


def engine_for(optimizer: Optimizer) -> OnePassOptimizer:
    """A one-pass optimizer with the same arithmetic, to be handed the groups and state of this one."""
    return FusedSGD([{"params": []}], 0) if isinstance(optimizer, SGD) else _AdamEngine([{"params": []}])


def fuse(optimizer: Optimizer) -> None:
    """Turns torch's fused kernel on. Repeated on every step, because loading state or adding a group undoes it."""
    for group in optimizer.param_groups:
        group["fused"] = True
        for param in group["params"]:
            if param.grad is None:
                continue
            state = optimizer.state[param]
            if group.get("momentum") and state.get("momentum_buffer") is None:
                # torch leaves it uninitialised when the first step overflows.
                state["momentum_buffer"] = torch.zeros_like(param)
            for key, value in state.items():
                if not value.is_cuda:
                    state[key] = value.to(param.device)
                elif value.ndim > 1 and value.stride() != param.stride():
                    state[key] = torch.empty_like(param).copy_(value)
