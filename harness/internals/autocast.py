"""Reading and replacing the dispatcher's autocast rules."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch

from harness.internals.patching import Undo, ignoring, undo_all, wrap_in_thread

# Called with the operation, which it may call without autocast getting in the way again, and its arguments.
Rule = Callable[..., Any]
_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


@cache
def _operations() -> frozenset[str]:
    return frozenset(name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))


@cache
def autocast_operations(device_type: str) -> frozenset[str]:
    """Names such as `sum.dim_IntList`, of those that torch has a rule for. Call it before `set_rules`."""
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    return frozenset(name for name in _operations() if has_rule(f"aten::{name}", _KEYS[device_type]))


def set_rules(device_type: str, rules: Mapping[str, Rule | None]) -> Undo:
    """None takes an operation out of autocast."""
    key, library = _KEYS[device_type], torch.library.Library("aten", "IMPL")
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def kernel(rule: Rule, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return rule(operation, *args, **kwargs)

    with ignoring("(?s).*Overriding a previously registered kernel"):
        for name in rules.keys() & _operations():
            packet, _, overload = name.partition(".")
            operation, rule = getattr(getattr(torch.ops.aten, packet), overload or "default"), rules[name]
            chosen = partial(kernel, rule, operation) if rule else torch.library.fallthrough_kernel
            library.impl(name, chosen, key, allow_override=True)
    return library._destroy


def take_cuda_for_cpu() -> Undo:
    """Has `torch.autocast("cuda", ...)` in a user's code govern the CPU, decorators made earlier included."""
    earlier = list[Any]()

    def build_for_cpu(build: Callable[..., None], self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        build(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    def enter_on_cpu(enter: Callable[..., Any], self: Any) -> Any:
        if self.device == "cuda":
            self.device = "cpu"
            earlier.append(self)
        return enter(self)

    def give_back() -> None:
        for context in earlier:
            context.device = "cuda"

    return undo_all(
        wrap_in_thread(torch.autocast, "__init__", build_for_cpu),
        wrap_in_thread(torch.autocast, "__enter__", enter_on_cpu),
        give_back,
    )
