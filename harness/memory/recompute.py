"""`recompute`: blocks keep only their inputs, and run again in the backward pass."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import Enum
from functools import partial
from inspect import ismodule
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from harness.errors import either, require
from harness.graphs.delivery import copies_of
from harness.graphs.passes.recomputation import sparing_buffers
from harness.graphs.shapes import tensors_in
from harness.internals.autograd import version
from harness.internals.patching import Undo, override, set_shared
from harness.internals.pytorch import buffers_of
from harness.models.blocks import count_layers, repeated_blocks
from harness.notices import notice
from harness.optim.casting import find_kept, map_tensors, named_root
from harness.scoped import Scoped

# A chain with no blocks in it is recomputed in runs of this many convolutions or matrix products.
_RUN = 2


class Recompute(Scoped):
    """
    Args:
        names: Of the blocks. If there are none, the blocks are those that repeat.

    Attributes:
        blocks: The names of those that the last fit recomputed.
    """

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names, self.blocks = names, list[str]()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Not before, so that a callback's copy of the module is a plain one."""
        root = named_root(pl_module)
        chosen = set(_named(pl_module, self.names) if self.names else find_blocks(root))
        option = either("--recompute", "recompute")
        require(chosen, f"{option} found no block to recompute. Give it the names of submodules, or drop it.")
        names = {part: name or "the network" for name, part in root.named_modules() if part in chosen}
        self.blocks = list(names.values())
        for block, name in names.items():
            self.undo.callback(_install(block, name))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.undo.close()


def find_blocks(network: nn.Module) -> list[nn.Module]:
    """Those that repeat, and chains of layers, such as VGG's, that have none."""
    blocks = repeated_blocks(network)
    holders = {part for part in network.modules() if not set(blocks).isdisjoint(part.modules())}
    chains = [part for part in network.modules() if part not in holders and _is_long_chain(part)]
    return _outermost(blocks + chains) or repeated_blocks(network, least_layers=1)


def _named(module: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    found: list[nn.Module] = []
    for part in find_kept(module, names, "recompute").modules:
        # As a whole, a stage would have all of its activations back at once.
        is_stage = type(part) is nn.Sequential and all(count_layers(child) > 1 for child in part)
        found += part.children() if is_stage else [part]
    return _outermost(found)


def _outermost(parts: list[nn.Module]) -> list[nn.Module]:
    inside = {inner for part in parts for inner in part.modules() if inner is not part}
    return [part for part in parts if part not in inside]


def _is_long_chain(part: nn.Module) -> bool:
    is_chain = type(part).forward is nn.Sequential.forward and "forward" not in vars(part)
    return is_chain and sum(count_layers(layer) > 0 for layer in part.children()) >= 2 * _RUN


def _install(block: nn.Module, name: str) -> Undo:
    if not _is_long_chain(block) or type(block) is not nn.Sequential:
        return override(block, "forward", _Recomputed(block.forward, [block], name).run)
    layers = list(block)
    starts = [0, *[at for at, layer in enumerate(layers) if count_layers(layer)][_RUN::_RUN], len(layers)]
    runs = [layers[start:end] for start, end in pairwise(starts)]
    return override(
        block, "forward", partial(_in_turn, [_Recomputed(partial(_in_turn, run), run, name).run for run in runs])
    )


def _in_turn(steps: Sequence[Callable[[Any], Any]], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


class _Recomputed:
    """The second run has the first one's random numbers and buffers, and leaves no mark on either."""

    def __init__(self, forward: Callable[..., Any], parts: Sequence[nn.Module], name: str) -> None:
        self.forward, self.name = forward, name
        self.owners = [layer for part in parts for layer in part.modules() if buffers_of(layer)]
        self.spares_inputs: bool | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or self.spares_inputs is False:
            return self.forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return checkpoint(partial(self.forward, **kwargs), *args, use_reentrant=False, context_fn=sparing_buffers)
        if self.spares_inputs is None:
            return self._run_on_copies(args, kwargs)
        return self._checkpoint(self.forward, args, kwargs)

    def _checkpoint(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        again, given = _Rewound(self.owners), [(args, kwargs)]
        # The block may add to a cache that it is given, and its caller to a list, as DenseNet does.
        before = _as_it_is(given[0])

        def run(*_: Any) -> Any:
            args, kwargs = given.pop() if given else _as_it_is(before)
            return forward(*args, **kwargs)

        # torch takes the device, whose random state it keeps, from the positional arguments.
        return checkpoint(run, *tensors_in(before), use_reentrant=False, context_fn=lambda: (nullcontext(), again))

    def _run_on_copies(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The first call shows whether the block overwrites an input, as one that begins with an in-place ReLU does."""
        given, used = list[Tensor](), list[Tensor]()

        def copied(into: list[Tensor], tensor: Tensor) -> Tensor:
            twin = tensor.clone()
            into.append(twin if into is used else tensor)
            return twin

        def forward(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_tensors(partial(copied, used if self.spares_inputs is None else []), (args, kwargs))
            return self.forward(*args, **kwargs)

        output = self._checkpoint(forward, *map_tensors(partial(copied, given), (args, kwargs)))
        written = [(tensor, twin) for tensor, twin in zip(given, used, strict=True) if version(twin)]
        self.spares_inputs = not written
        given.clear()
        used.clear()
        for tensor, twin in written:
            tensor.copy_(twin)
        if written:
            notice(f"'{self.name}' overwrites its input, so it is not recomputed.")
        return output


def _as_it_is(value: Any, depth: int = 6) -> Any:
    """A copy of the containers and plain objects in it, around the same tensors."""
    if not depth or isinstance(value, Tensor | Enum) or callable(value) or ismodule(value):
        return value
    inner = partial(_as_it_is, depth=depth - 1)
    if type(value) in (tuple, list):
        return type(value)(map(inner, value))
    if type(value) is dict:
        return {key: inner(each) for key, each in value.items()}
    if not hasattr(value, "__dict__"):
        return copy.copy(value) if isinstance(value, list | dict) else value
    twin = copy.copy(value)
    vars(twin).update(inner(vars(value)))
    return twin


class _Rewound:
    """While it is entered, the layers have copies of their buffers as those were when it was made."""

    def __init__(self, owners: list[nn.Module]) -> None:
        tables = list(map(buffers_of, owners))
        self._places = [(table, name) for table in tables for name, each in table.items() if each is not None]
        self._values, self._dtype = copies_of(self._read()), torch.get_default_dtype()

    def _read(self) -> list[Any]:
        return [table[name] for table, name in self._places]

    def _write(self, values: list[Tensor]) -> None:
        for (table, name), value in zip(self._places, values, strict=True):
            table[name] = value

    def __enter__(self) -> None:
        self._own = self._read()
        self._write(copies_of(self._values))
        self._undo = set_shared("default dtype", torch.get_default_dtype, torch.set_default_dtype, self._dtype)

    def __exit__(self, *_: object) -> None:
        self._write(self._own)
        self._undo()
