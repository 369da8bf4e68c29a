"""Half precision on a CPU, most of which have no fast fp16 or bf16 kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.internals.pytorch import TorchDispatchMode

_HALVES = (torch.float16, torch.bfloat16)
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
        if func.overloadpacket in _PRODUCTS and not kwargs.keys() & {"out", "out_dtype"}:
            dtypes = {argument.dtype for argument in args if isinstance(argument, Tensor)}
            if len(dtypes) == 1 and (half := dtypes.pop()) in _HALVES:
                result = func(*_each(args, Tensor.float), **kwargs)
                return result.to(half) if isinstance(result, Tensor) else _each(result, lambda part: part.to(half))
        return func(*args, **kwargs)


def _each(values: tuple, convert: Callable[[Tensor], Tensor]) -> tuple:
    return tuple(convert(value) if isinstance(value, Tensor) else value for value in values)
