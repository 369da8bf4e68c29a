"""TorchDynamo traces a backward pass's Python with the forward pass, too early to see what is set between them."""

import inspect
import math
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from harness.internals.patching import Undo, undo_all, wrap_in_thread
from harness.user_code import file_of, is_in

_UNCHANGING = (torch.Tensor, int, float, str, type(None), torch.device, torch.dtype)


def refuse_late_reads(refuse: Callable[[str], Any]) -> Undo:
    """No gradient hooks, and a custom Function's `backward` may use only the tensors and numbers saved for it."""
    from torch._dynamo.variables import TensorVariable  # slow to import
    from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable as Apply

    def trace_if_closed(trace_backward: Callable[..., Any], variable: Any, tx: Any, ctx: Any, *rest: Any) -> Any:
        saved = tx.output.side_effects.store_attr_mutations.get(ctx, {})
        if any(map(_can_change, saved.values())) or _reaches_state(variable.bwd_fn, set()):
            refuse("its backward pass reads values from outside")
        return trace_backward(variable, tx, ctx, *rest)

    return undo_all(
        wrap_in_thread(Apply, "trace_backward_graph", trace_if_closed),
        wrap_in_thread(TensorVariable, "_method_register_hook", lambda *_: refuse("it hooks a gradient")),
    )


def _can_change(variable: Any) -> bool:
    kind = variable.python_type()
    return any(map(_can_change, variable.items)) if issubclass(kind, tuple) else not issubclass(kind, _UNCHANGING)


def _reaches_state(value: Any, seen: set[FunctionType]) -> bool:
    """Whether it is anything but torch, math, or a function whose globals and closure lead only to those."""
    if not isinstance(value, FunctionType):
        named = isinstance(value, ModuleType | BuiltinFunctionType | type)
        return not named or not (inspect.getmodule(value) is math or is_in(file_of(value), "torch"))
    if value in seen:
        return False
    seen.add(value)
    reached = [cell.cell_contents for cell in value.__closure__ or ()]
    if is_in(value.__code__.co_filename, "torch"):  # perhaps a decorator around the user's function
        reached = [each for each in reached if isinstance(each, FunctionType)]
    else:
        reached += [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
        reached += [each for each in value.__defaults__ or () if not isinstance(each, _UNCHANGING)]
    return any(_reaches_state(each, seen) for each in reached)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()
