"""Which operations run in half precision: CUDA's autocast rules, on a CPU too, with two kinds kept in fp32."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.internals.autocast import Rule, autocast_operations, set_rules, take_cuda_for_cpu
from harness.internals.names import available
from harness.internals.patching import Undo, undo_all

# CUDA's rules. Any other operation that it has a rule for runs in fp32.
_NARROWED = """
_convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm addmv addr
baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
scaled_dot_product_attention
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"
# On a GPU these reach cuDNN, whose rule narrows them.
_RECURRENT = "gru.data gru.input lstm.data lstm.input rnn_relu.data rnn_relu.input rnn_tanh.data rnn_tanh.input"
# What CUDA's autocast bans, or leaves in a dtype that it has no kernel for. The prefixes are of the CPU's fp32 rules.
_BANNED = "binary_cross_entropy complex det linalg_det linalg_pinv linalg_slogdet logdet slogdet"
_BANNED_PREFIXES = """
_lu_ cholesky ctc_loss fft_ geqrf inverse linalg_ lu_solve nanquantile orgqr ormqr pinverse polar quantile stft svd
trace triangular_solve view_as_complex
"""
_PRODUCTS = ("bmm", "einsum", "matmul", "mm", "mv")
# The dispatcher has one set of rules for all threads, and fits in different modes may overlap.
_sparing: dict[int, bool] = {}


def apply_rules(device_type: str, spare_constants: bool) -> Undo:
    """Changes torch's autocast for this kind of device, until undone.

    Args:
        spare_constants: Products of fp32 tensors that no gradient passes through, such as targets and tables, stay in
            fp32. Otherwise only their outer products do, which are position tables, and gain nothing from fp16.
    """
    if device_type not in ("cpu", "cuda") or not available("autocast"):
        return lambda: None
    on_cpu, on_cuda = autocast_operations("cpu"), autocast_operations("cuda")
    banned = {name for name in on_cpu - on_cuda if name.startswith(tuple(_BANNED_PREFIXES.split()))}
    own: dict[str, Rule | None] = dict.fromkeys([*banned, *_BANNED.split()], _in_fp32)
    own |= dict.fromkeys(_PRODUCTS, partial(_product, device_type, spare_constants))
    thread = threading.get_ident()
    _sparing[thread], forget = spare_constants, partial(_sparing.pop, thread, None)
    if device_type == "cuda":
        return undo_all(set_rules("cuda", own), forget)
    rules: dict[str, Rule | None] = dict.fromkeys(on_cpu)
    rules |= {name: _cuda_rule(name.partition(".")[0]) for name in on_cuda}
    rules |= dict.fromkeys(_RECURRENT.split(), _recurrent)
    return undo_all(set_rules("cpu", rules | own), take_cuda_for_cpu(), forget)


def _cuda_rule(name: str) -> Rule:
    return partial(_narrowed, "cpu") if name in _NARROWED.split() else _widest if name in _WIDEST.split() else _in_fp32


def _castable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(part, dtype) for part in value]
    return value.to(dtype) if _castable(value) else value


def _operands(args: Any) -> Iterator[Tensor]:
    for value in args:
        yield from _operands(value) if isinstance(value, list | tuple) else [value] if _castable(value) else ()


def _run_in(dtype: torch.dtype, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operation(*_cast(args, dtype), **{name: _cast(value, dtype) for name, value in kwargs.items()})


_in_fp32 = partial(_run_in, torch.float32)


def _narrowed(device_type: str, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _run_in(torch.get_autocast_dtype(device_type), operation, *args, **kwargs)


def _widest(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    wide = any(operand.dtype == torch.float32 for operand in _operands(args))
    return _in_fp32(operation, *args, **kwargs) if wide else _narrowed("cpu", operation, *args, **kwargs)


def _recurrent(operation: Any, *args: Any) -> Any:
    """Rounds what goes in and what comes out. Few CPUs have half-precision kernels for these."""
    half = torch.get_autocast_dtype("cpu")
    return tuple(_cast(_in_fp32(operation, *_cast(args, half)), half))


def _product(device_type: str, spare_constants: bool, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = list(_operands(args))
    constant = all(each.dtype == torch.float32 and not each.requires_grad for each in operands)
    elsewhere = any(each.device.type != device_type for each in operands if each.ndim)
    # The threads of autograd, which recompute what was checkpointed, follow the latest fit.
    if elsewhere or (constant and (_sparing.get(threading.get_ident(), spare_constants) or _is_outer(*args))):
        return operation(*args, **kwargs)
    return _narrowed(device_type, operation, *args, **kwargs)


def _is_outer(first: Any, *_: Any) -> bool:
    if isinstance(first, str):  # an einsum that sums over no index
        inputs, arrow, output = first.partition("->")
        letters = list(filter(str.isalpha, inputs))
        return set(letters) <= set(output) if arrow else len(set(letters)) == len(letters)
    return first.shape[-1] == 1
