"""Private names of torch's collectives, sharded tensors and FSDP2."""

from collections.abc import Iterator
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, nn

from harness.internals.names import find
from harness.internals.patching import Undo, set_attribute, undo_all
from harness.internals.pytorch import TorchDispatchMode

_REDUCTIONS = ("all", "any", "max", "mean", "min", "norm", "std", "sum", "var")
_READINGS = ("item", "__bool__", "__float__", "__int__")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor, or any other tensor itself. Writing to it writes to the tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def is_sharded(value: object) -> bool:
    return hasattr(value, "_local_tensor")


def whole(tensor: Any) -> Tensor:
    """Every rank must ask."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def placed_as(target: Any, value: Any) -> Any:
    """`value`, sharded if `target` is and whole if not. Each rank takes its part from its own copy."""
    if not is_sharded(target):
        return whole(value)
    if is_sharded(value) or not isinstance(value, Tensor) or not value.ndim:
        return value
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = target.placements if value.shape == target.shape else [Replicate()]
    return distribute_tensor(value.detach().contiguous(), target.device_mesh, placements, src_data_rank=None)


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    target.copy_(placed_as(target, value))


def acting_as_wholes() -> undo_all:
    """Has code that was written for whole tensors mean the same on sharded ones.

    torch would take one rank's part of a sum for the number, and would ignore an assignment to `.data`.
    """
    from torch.distributed.tensor import DTensor

    def reduced(tensor: Tensor, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(tensor, *args, **kwargs)
        return whole(result) if is_sharded(result) and not result.ndim else result

    def read(tensor: Tensor, method: Any) -> Any:
        return method(whole(tensor))

    changes: dict[str, Any] = {"data": property(Tensor.detach, assign)}
    changes |= {name: partialmethod(reduced, getattr(Tensor, name)) for name in _REDUCTIONS}
    changes |= {name: partialmethod(read, getattr(Tensor, name)) for name in _READINGS}
    return undo_all(*(set_attribute(DTensor, name, value) for name, value in changes.items()))


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


class Alone(TorchDispatchMode):
    """Collectives send nothing, and give what they would if every rank held this one's values."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if any(hasattr(kind, "_local_tensor") for kind in types):
            return NotImplemented  # it then comes again, as operations on the parts
        if func.namespace != "c10d":
            return func(*args, **kwargs or {})
        if func._schema.arguments[0].name.startswith("output"):
            source = torch.cat([each.flatten() for each in _leaves(args[1])])
            for target in _leaves(args[0]) if source.numel() else ():
                target.copy_(source.repeat(-(-target.numel() // len(source)))[: target.numel()].view(target.shape))
        work = torch._C._distributed_c10d.FakeWork().boxed()
        return [None, work, (args[0], work)][len(func._schema.returns)]


def _leaves(tensors: Any) -> Iterator[Tensor]:
    yield from [tensors] if isinstance(tensors, Tensor) else (leaf for part in tensors for leaf in _leaves(part))


def shard_over_all_ranks(strategy: Any) -> None:
    """Lightning takes the sizes of the mesh before it knows the number of devices."""
    strategy._data_parallel_size, strategy._tensor_parallel_size = strategy.num_nodes * strategy.num_processes, 1


def forget_mesh(module: Any) -> None:
    module._device_mesh = None


def syncs_batchnorm(trainer: Any) -> bool:
    return trainer._accelerator_connector._layer_sync is not None


def abandon_step(root: Any) -> None:
    """Brings FSDP to where a backward pass would leave it, from any point of a step."""
    state = root._get_fsdp_state()
    state._root_post_backward_final_callback()
    state._state_ctx.iter_forward_root = None


def before_sharding(module: nn.Module) -> Undo:
    """The undo takes away all that `fully_shard` has added by then, but the sharded parameters."""
    before = [(part, type(part), set(vars(part))) for part in module.modules()]

    def is_fsdps(hook: Any) -> bool:
        return getattr(getattr(hook, "hook", hook), "__module__", "").startswith("torch.distributed.fsdp")

    def undo() -> None:
        for part, kind, names in before:
            find("torch.distributed._composable_state._module_state_mapping").pop(part, None)
            part.__class__ = kind
            for name in vars(part).keys() - names:
                if "fsdp" in name or name.startswith("__composable_api"):
                    del vars(part)[name]
            for hooks in (each for name, each in vars(part).items() if "hooks" in name and isinstance(each, dict)):
                for key in [key for key, hook in hooks.items() if is_fsdps(hook)]:
                    del hooks[key]
                    part._forward_pre_hooks_with_kwargs.pop(key, None)

    return undo
