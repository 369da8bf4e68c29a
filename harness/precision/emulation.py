"""Half precision on a CPU, most of which have no fast fp16 or bf16 kernels."""

from typing import Any

import torch
from torch import Tensor

from harness.internals.pytorch import TorchDispatchMode, is_mutating
from harness.optim.casting import cast_floats, widen

_HALVES = {torch.float16, torch.bfloat16}
# Under inference mode the composite operations, such as conv2d and linear, arrive whole.
_NAMES = (
    "convolution convolution_backward conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "mm addmm bmm baddbmm linear matmul"
)
_PRODUCTS = {getattr(torch.ops.aten, name) for name in _NAMES.split()}


class EmulatedHalf(TorchDispatchMode):
    """Runs convolutions and matrix products in fp32 on the half operands, then rounds the result.

    A GPU also accumulates in fp32, so values round and overflow alike. The timings are not alike.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in _PRODUCTS and not kwargs.keys() & {"out", "out_dtype"} and _half_of(args):
            return _in_fp32(func, args, kwargs)
        try:
            return func(*args, **kwargs)
        except NotImplementedError:  # a kernel that only a GPU has
            if not _half_of(args) or is_mutating(func):
                raise
        return _in_fp32(func, args, kwargs)


def _half_of(args: tuple) -> torch.dtype | None:
    dtypes = {argument.dtype for argument in args if isinstance(argument, Tensor) and argument.is_floating_point()}
    return next(iter(dtypes)) if len(dtypes) == 1 and dtypes <= _HALVES else None


def _in_fp32(func: Any, args: tuple, kwargs: dict) -> Any:
    half = _half_of(args)
    assert half is not None
    return cast_floats(func(*widen(args), **kwargs), half)
