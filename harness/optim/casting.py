"""Which parts of a model stay in fp32, and the casts at their edges."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from harness.errors import unknown

RUNNING_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
NORMS = (*RUNNING_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def cast_floats(data: Any, dtype: torch.dtype) -> Any:
    return apply_to_collection(data, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def named_root(module: nn.Module) -> nn.Module:
    """What layer names start from. A module that only wraps a network points to it, so names are the network's own."""
    return getattr(module, "wrapped_network", module)


def find_submodules(module: nn.Module, patterns: Iterable[str]) -> list[nn.Module]:
    """The submodules with these names, which may hold `*`."""
    named = {name: child for name, child in named_root(module).named_modules() if name}
    found: dict[nn.Module, None] = {}
    for pattern in patterns:
        matches = [child for name, child in named.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise unknown("submodule in keep_fp32", pattern, named)
        # A list or dictionary of modules is never called itself.
        found.update((inner, None) for match in matches for inner in _callable_parts(match))
    return list(found)


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [part for child in module.children() for part in _callable_parts(child)]
    return [module]


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Callable[[], object]:
    """Routes calls through `wrapper(forward, *args, **kwargs)`, and returns a function that undoes it."""
    own = vars(module).get("forward")
    module.forward = partial(wrapper, module.forward)
    return partial(delattr, module, "forward") if own is None else partial(setattr, module, "forward", own)


def run_in_fp32(device_type: str, output: torch.dtype | None, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Under autocast the result stays in fp32 (`output` is None), since it may be what fp16 cannot hold."""
    with torch.autocast(device_type, enabled=False):
        result = forward(*cast_floats(args, torch.float32), **cast_floats(kwargs, torch.float32))
    return result if output is None else cast_floats(result, output)
