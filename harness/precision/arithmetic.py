"""What a mode changes about a module and its forward pass, on a CPU too, which has few fast half-precision kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from harness.internals.patching import override, set_shared, undo_all, wrap
from harness.internals.pytorch import TorchDispatchMode, is_mutating
from harness.internals.trainer import declare_dtype
from harness.optim.casting import cast_floats, cast_module, find_kept, run_in_fp32, widen
from harness.precision.autocast import apply_rules
from harness.precision.modes import Mode

_HALVES = {torch.float16, torch.bfloat16}
# Under inference mode the composite operations, such as conv2d and linear, arrive whole.
_NAMES = (
    "convolution convolution_backward conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "mm addmm bmm baddbmm linear matmul"
)
_PRODUCTS = {getattr(torch.ops.aten, name) for name in _NAMES.split()}


class Arithmetic:
    """The mixed and master modes leave the module's own tensors in fp32. The true modes and 64 convert them."""

    def __init__(self, mode: Mode, device_type: str) -> None:
        self.mode, self.device_type = mode, device_type
        self._weights, self._compute = getattr(torch, mode.weights), getattr(torch, mode.compute)
        self._autocast = mode.autocast
        self._emulated, self._emulating = mode.half and device_type == "cpu", False

    @contextmanager
    def applied_to(self, module: nn.Module, keep_fp32: Sequence[str], wide_targets: bool = False) -> Iterator[None]:
        kept, mode = find_kept(module, keep_fp32), self.mode
        with ExitStack() as undo:
            if self._weights != torch.float32:
                cast_module(module, self._weights, kept.every_tensor())
                declare_dtype(module, self._weights)
                if keep_fp32:  # without the casts at their edges, the parts would not fit together
                    undo.callback(module.float)
            if mode.half:
                # An fp32 tensor among half ones widens what it touches, and autocast narrows that again.
                self._autocast = mode.autocast or bool(kept.tensors) or wide_targets
                if self._autocast:
                    undo.callback(apply_rules(self.device_type, spare_constants=mode.masters))
                in_fp32 = partial(run_in_fp32, self.device_type)
                for part in kept.modules:
                    undo.callback(wrap(part, "forward", partial(in_fp32, None if mode.autocast else self._weights)))
                for metric in (part for part in module.modules() if isinstance(part, Metric)):
                    for method in ("update", "compute"):
                        undo.callback(wrap(metric, method, torch.compiler.disable(self._run_metric)))
                # The inference shortcut of torch's transformer layers ignores CPU autocast and our wrappers.
                mha = torch.backends.mha
                undo.callback(set_shared(mha, mha.get_fastpath_enabled, mha.set_fastpath_enabled, False))
            yield

    def _run_metric(self, *args: object, **kwargs: object) -> object:
        with _default_dtype(torch.float32):
            return run_in_fp32(self.device_type, None, *args, **kwargs)  # type: ignore[arg-type]

    def forward(self) -> AbstractContextManager:
        return self._context(self._weights, self._autocast, dtype=self._compute, cache_enabled=False)

    def outside_forward(self) -> AbstractContextManager:
        """For backward and step, which manual optimization calls from within the forward context."""
        in_autocast = self._autocast and torch.is_autocast_enabled(self.device_type)
        return self._context(torch.float32, in_autocast, enabled=False)

    def _context(self, default_dtype: torch.dtype, sets_autocast: bool, **options: Any) -> AbstractContextManager:
        autocast = partial(torch.autocast, self.device_type, **options) if sets_autocast else nullcontext
        return self._around(autocast, default_dtype) if self._emulated or self._weights != torch.float32 else autocast()

    @contextmanager
    def _around(self, autocast: Callable[[], Any], default_dtype: torch.dtype) -> Iterator[None]:
        with autocast(), ExitStack() as stack:
            if self._weights != torch.float32:
                stack.enter_context(_default_dtype(default_dtype))
            if self._emulated and not self._emulating:
                stack.enter_context(override(self, "_emulating", True))
                stack.enter_context(EmulatedHalf())
            yield


def _default_dtype(dtype: torch.dtype) -> undo_all:
    return set_shared("default dtype", torch.get_default_dtype, torch.set_default_dtype, dtype)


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
