"""Private names of torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

copy_each = torch._foreach_copy_
multiply_each = torch._foreach_mul_
adjust_scale = torch._amp_update_scale_


def unscale_each(tensors: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """Multiplies by `inverse`, and sets `found_inf` to 1 on meeting an infinity or NaN."""
    for dtype in {tensor.dtype for tensor in tensors}:
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        if dtype == torch.bfloat16 or dtype.is_complex:  # torch's kernel lacks these
            multiply_each(alike, inverse)
        else:
            torch._amp_foreach_non_finite_check_and_unscale_(alike, found_inf, inverse)


def stored_values(gradient: Tensor) -> Tensor:
    return gradient._values() if gradient.is_sparse else gradient


def skips_by_itself(optimizer: Optimizer | type[Optimizer]) -> bool:
    """Whether `step` honours `found_inf` and `grad_scale`, as GradScaler asks of fused optimizers."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


class SkipsByItself:
    _step_supports_amp_scaling = True


def count_as_stepped(optimizer: Optimizer) -> None:
    """Keeps schedulers from warning that they ran first, when the optimizer's step was skipped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def allow_compilations(count: int) -> None:
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, count)
