"""`torch.compile` and channels-last, applied so that a module's class and `state_dict` stay as they are."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from harness.errors import require
from harness.internals.pytorch import allow_compilations


def use_channels_last(module: nn.Module) -> bool:
    """Convolutions follow their weights' layout, so the inputs need not change. Returns whether there were any."""
    weights = [param for param in module.parameters() if not nn.parameter.is_lazy(param) and param.ndim == 4]
    for weight in weights:
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return bool(weights)


def compile_module(module: LightningModule) -> list["Compiled"]:
    """Compiles the methods named in `compiled_methods`, or else each child that has parameters.

    `training_step` itself stays in Python, so `self.log`, metrics and manual optimization work as written.
    """
    targets: list[tuple[nn.Module, str]] = [(module, name) for name in getattr(module, "compiled_methods", ())]
    targets = targets or [(child, "forward") for child in _trainable_children(module)]
    require(targets, "--compile needs a submodule with parameters, and this module has none.")
    allow_compilations(8 * len(targets))  # they share the code of `call` below, and so one limit
    for owner, name in targets:
        setattr(owner, name, Compiled(getattr(owner, name), module))
    return [getattr(owner, name) for owner, name in targets]


def _trainable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _trainable_children(child)
        elif any(True for _ in child.parameters()):
            yield child


class Compiled:
    """Evaluation and an epoch's short last batch run eagerly: compiling them too costs more than it saves."""

    def __init__(self, function: Callable[..., Any], module: LightningModule) -> None:
        # torch skips its own modules' code unless a function of ours calls it.
        def call(*args: Any, **kwargs: Any) -> Any:
            return torch.compiler.is_compiling(), function(*args, **kwargs)

        self.eager, self.compiled, self.module = function, torch.compile(call), module
        self.sizes: set[int] = set()
        self.ran_compiled = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # one target calls another
            return self.eager(*args, **kwargs)
        trainer = self.module.trainer
        size = next((len(value) for value in args if isinstance(value, Tensor) and value.ndim), 0)
        if not trainer.training or (trainer.is_last_batch and self.sizes and size not in self.sizes):
            return self.eager(*args, **kwargs)
        self.sizes.add(size)
        traced, result = self.compiled(*args, **kwargs)
        self.ran_compiled |= traced
        return result
