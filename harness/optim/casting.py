"""Which parts of a model stay in fp32, and the casts at their edges."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.errors import unknown

RUNNING_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
NORMS = (*RUNNING_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def map_tensors(convert: Callable[[Tensor], Tensor], data: Any) -> Any:
    """Keeps each container's class. Lightning's and torch's own walkers refuse or pass over frozen dataclasses."""
    if isinstance(data, Tensor):
        return convert(data)
    if isinstance(data, tuple | list):
        parts = [map_tensors(convert, part) for part in data]
        return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
    if isinstance(data, Mapping):
        mapping = copy.copy(data) if isinstance(data, MutableMapping) and type(data) is not dict else {}
        for key in data:
            mapping[key] = map_tensors(convert, data[key])
        return mapping
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        data = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(data, field.name, map_tensors(convert, getattr(data, field.name)))
    return data


def cast_floats(data: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, data)


def widen(data: Any) -> Any:
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype in (torch.half, torch.bfloat16) else tensor, data)


def named_root(module: nn.Module) -> nn.Module:
    """What layer names start from. A module that only wraps a network points to it, so names are the network's own."""
    return getattr(module, "wrapped_network", module)


class Kept(NamedTuple):
    """What `keep_fp32` names."""

    modules: list[nn.Module]
    tensors: list[Tensor]

    def every_tensor(self) -> set[Tensor]:
        return {*self.tensors, *(tensor for part in self.modules for tensor in (*part.parameters(), *part.buffers()))}


def find_kept(module: nn.Module, patterns: Iterable[str], option: str = "keep_fp32") -> Kept:
    """The submodules, parameters and buffers with these names, which may hold `*`."""
    root = named_root(module)
    modules = {name: child for name, child in root.named_modules() if name}
    tensors = dict([*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)])
    found: dict[nn.Module, None] = {}
    alone: list[Tensor] = []
    for pattern in patterns:
        matches = [child for name, child in modules.items() if fnmatchcase(name, pattern)]
        named = [tensor for name, tensor in tensors.items() if fnmatchcase(name, pattern)]
        if not matches and not named:
            raise unknown(f"submodule, parameter or buffer in {option}", pattern, [*modules, *tensors])
        # A list or dictionary of modules is never called itself.
        found.update((inner, None) for match in matches for inner in _callable_parts(match))
        alone += named
    inside = Kept(list(found), []).every_tensor()
    return Kept(list(found), [tensor for tensor in alone if tensor not in inside])


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [part for child in module.children() for part in _callable_parts(child)]
    return [module]


def cast_module(module: nn.Module, dtype: torch.dtype, spared: set[Tensor]) -> None:
    """As `module.to(dtype)`, but for `spared`."""
    for param in module.parameters():
        if param.is_floating_point() and param not in spared:
            param.grad = None
            param.data = param.data.to(dtype)
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            if buffer.is_floating_point() and buffer not in spared:
                setattr(owner, name, buffer.to(dtype))


def run_in_fp32(device_type: str, output: torch.dtype | None, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Under autocast the result stays in fp32 (`output` is None), since it may be what fp16 cannot hold."""
    with torch.autocast(device_type, enabled=False):
        result = forward(*widen(args), **widen(kwargs))
    return result if output is None else cast_floats(result, output)
