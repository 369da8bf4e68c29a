"""Applying torch's `fully_shard` to a module that knows nothing of it, for one call of the Trainer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric

from harness.errors import require
from harness.internals.distributed import (
    abandon_step,
    acting_as_wholes,
    before_sharding,
    is_sharded,
    is_view,
    local,
    whole,
)
from harness.internals.patching import override, wrap
from harness.internals.pytorch import copy_each, gradient_hooks, parameters_by_name
from harness.models.blocks import repeated_blocks
from harness.optim.casting import map_tensors, widen

# Autocast narrows these layers' weights anyway.
_PRODUCTS = (
    *(nn.Linear, nn.MultiheadAttention, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_LARGE_LAYER = 2**20
_MOST_IN_FP32 = 0.1


class _Root(nn.Module):
    """The unit of all that is in no block. A module's own `forward` cannot be it, since a step need not call that."""

    def __init__(self, module: nn.Module, taken_from_blocks: Iterable[Tensor]) -> None:
        super().__init__()
        self.module, self.taken_from_blocks = module, nn.ParameterList(taken_from_blocks)

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Shards:
    """Each block is gathered only while it runs, and the rest of the module while any of it does.

    Args:
        half: What the blocks' convolutions and matrix products are gathered in, if not as they are.
        kept: Tensors that are never gathered in that.
    """

    def __init__(self, module: nn.Module, mesh: Any, device: torch.device, half: Any, kept: set[Tensor]) -> None:
        self.module, self.undo, self._held = module, ExitStack(), False
        self._caller: nn.Module | None = None
        tables = map(parameters_by_name, module.modules())
        self._places = [(table, name, each) for table in tables for name, each in table.items() if each is not None]
        # FSDP takes no scalars, and a metric runs when it likes.
        self._unsharded = {param for param in module.parameters() if not param.ndim or not param.is_floating_point()}
        self._unsharded |= {each for part in module.modules() if isinstance(part, Metric) for each in part.parameters()}
        for tensor in (*module.parameters(), *module.buffers()):  # as DDP does, and one at a time on the device
            shared = tensor.detach().to(device).contiguous()
            dist.broadcast(shared, 0)
            tensor.data = shared.to(tensor.device)
        # FSDP settles a unit's dtypes when it first runs, from the weights that are being trained.
        frozen = [param for param in module.parameters() if param not in self._unsharded and not param.requires_grad]
        for param in frozen:
            param.requires_grad = True
        self.undo.callback(before_sharding(module))
        self._root = self._shard(blocks := _blocks(module), mesh, half, kept)
        module.to(device)
        self.of = {param: table[name] for table, name, param in self._places}
        self._root(bool)
        gathered = {self.of[param]: table[name] for table, name, param in self._places}
        self._outside_blocks = [_Gathered(*pair) for pair in gathered.items() if pair[0] is not pair[1]]
        self._root.reshard()
        for param in frozen:
            self.of[param].requires_grad = param.requires_grad = False
        for param, shard in self.of.items():
            vars(shard).update(vars(param))  # such as a mark that spares it from weight decay
        self._unchecked = [each for pair in self.of.items() if pair[0] is not pair[1] for each in pair]
        inner = {part for block in blocks for part in block.modules() if part is not block}
        for part in module.modules():
            if part not in inner and any(map(is_sharded, part.parameters())):
                self.undo.enter_context(part.register_forward_pre_hook(self._before_call, prepend=True))
                self.undo.enter_context(part.register_forward_hook(self._after_call, always_call=True))
        self.undo.enter_context(acting_as_wholes())
        self.undo.enter_context(wrap(module, "log", _log_whole))

    def _shard(self, blocks: list[nn.Module], mesh: Any, half: Any, kept: set[Tensor]) -> Any:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        def make_unit(unit: nn.Module, ignored: set[Any], **options: Any) -> nn.Module:
            wholes = [param for param in unit.parameters() if param not in ignored and not is_sharded(param)]
            fully_shard(unit, mesh=mesh, ignored_params=ignored, **options)
            for param in wholes:  # they are on the device now. Code that still holds one may read only its shape.
                param.grad, param.data = None, torch.full((), torch.nan, dtype=param.dtype).expand(param.shape)
            return unit

        taken: list[Tensor] = []
        for block in blocks:
            wide = _staying_wide(block, kept) if half else None
            taken += wide or ()
            dtype = None if wide is None else half
            self.undo.callback(wrap(block, "forward", partial(_run_block, block, dtype and mesh.device_type)))
            policy = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
            make_unit(block, {*self._unsharded, *(wide or ())}, mp_policy=policy)
        return make_unit(_Root(self.module, taken), self._unsharded, reshard_after_forward=False)

    def adopt(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """A module may have listed its parameters before they were sharded."""
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"][:] = [self.of.get(param, param) for param in group["params"]]

    def run(self, step: Callable[[], Any], backward_follows: bool) -> Any:
        """With the weights that are in no block gathered, for code that reads them without calling their layer."""
        outputs = []
        self._held = True
        self._root(lambda: outputs.append(step()))
        self._release(for_good=not backward_follows or outputs[0] is None)
        return outputs[0]

    def _before_call(self, part: nn.Module, _: tuple) -> None:
        if not self._held:
            self._held, self._caller = True, part
            self._root(bool)

    def _after_call(self, part: nn.Module, *_: Any) -> None:
        if part is self._caller:
            self._release(for_good=True)

    @torch.no_grad()
    def _release(self, for_good: bool) -> None:
        """What the step wrote to gathered weights goes to their shards."""
        self._held, self._caller = False, None
        if self._outside_blocks:
            copy_each(*zip(*(each.shard_and_part() for each in self._outside_blocks), strict=True))
        if for_good:
            self._root.reshard()

    def backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        """Ends as DDP's does: all ranks have the mean of the gradients, and the first rank's buffers."""
        hooked = any(map(gradient_hooks, self._unchecked))
        require(not hooked, "Under fsdp2 a hook on a weight's gradient would never run. Use on_after_backward.")
        self._unchecked = []
        with override(self, "_held", True):
            run(self._root(lambda: loss))
        if dist.get_world_size() > 1:
            gradients = [param.grad for param in self.of if param in self._unsharded and param.grad is not None]
            _together(gradients, lambda flat: dist.all_reduce(flat.div_(dist.get_world_size())))
            _together(self.module.buffers(), partial(dist.broadcast, src=0))

    def abandon_step(self) -> None:
        self._held, self._caller = False, None
        abandon_step(self._root)

    def close(self, gather: bool) -> None:
        """If `gather`, which all ranks must agree on, the module is left as a plain one on the CPU."""
        self._root.reshard()
        self.undo.close()
        for param, shard in self.of.items() if gather else ():
            shard.grad = None
            if shard is not param:
                param.data = whole(shard.detach()).cpu()
                param.requires_grad_(shard.requires_grad)
        for table, name, param in self._places if gather else ():
            table[name] = param


class _Gathered:
    """A weight's shard, and the whole that FSDP puts in its place. That keeps its memory object from step to step."""

    def __init__(self, shard: Tensor, param: Tensor) -> None:
        self.shard, self.param, self.home = shard, param, param.data
        start = dist.get_rank() * -(-len(param) // dist.get_world_size())
        self.part = self.home[start : start + len(local(shard))]

    def shard_and_part(self) -> tuple[Tensor, Tensor]:
        if self.param.data_ptr() != self.home.data_ptr():  # its `.data` was assigned to
            self.param.data = self.home.copy_(self.param.data)
        return local(self.shard).data, self.part


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Those that repeat, and the large layers of a chain. A weight can be in one unit only."""
    blocks = repeated_blocks(module)
    inside = {part for block in blocks for part in block.modules()}
    chains = [part for part in module.modules() if type(part) is nn.Sequential and part not in inside]
    layers = [layer for chain in chains for layer in chain if isinstance(layer, _PRODUCTS) and layer not in inside]
    large = [layer for layer in layers if sum(map(Tensor.numel, layer.parameters())) >= _LARGE_LAYER]
    uses = Counter(param for _, param in module.named_parameters(remove_duplicate=False))

    def stands_alone(block: nn.Module) -> bool:
        own = Counter(param for _, param in block.named_parameters(remove_duplicate=False))
        return all(uses[param] == count for param, count in own.items())

    return list(filter(stands_alone, blocks + large))


def _staying_wide(block: nn.Module, kept: set[Tensor]) -> list[Tensor] | None:
    """Such as its norms' weights, which the root then takes. None if they are much of the block."""
    layers = [part for part in block.modules() if isinstance(part, _PRODUCTS)]
    named = (each for layer in layers for each in layer.named_parameters(recurse=False))
    narrowed = {param for name, param in named if name.endswith(("weight", "bias"))} - kept
    wide: list[Tensor] = [each for each in block.parameters() if each not in narrowed and each.ndim]
    size = sum(map(Tensor.numel, wide))
    return wide if size <= max(_LARGE_LAYER / 16, _MOST_IN_FP32 * sum(map(Tensor.numel, narrowed))) else None


def _log_whole(log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    log(name, whole(value), *args, **kwargs)


def _run_block(block: nn.Module, half_on: str | None, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as undo:
        if half_on and not torch.is_autocast_enabled(half_on):  # as in a hook, whose inputs are fp32
            for table in map(parameters_by_name, block.modules()):
                undo.callback(table.update, dict(table))
                table.update(widen(dict(table)))
        output = forward(*args, **kwargs)
    # Writing to a view would lose the hook that gathers the block for its backward pass.
    return map_tensors(lambda tensor: tensor.clone() if tensor.requires_grad and is_view(tensor) else tensor, output)


@torch.no_grad()
def _together(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """In one message for each dtype."""
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor.data)
    for alike in by_dtype.values():
        collective(flat := torch.cat([each.flatten() for each in alike]))
        parts = flat.split([each.numel() for each in alike])
        copy_each(alike, [part.view(each.shape) for part, each in zip(parts, alike, strict=True)])
