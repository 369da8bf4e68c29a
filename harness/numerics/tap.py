"""Sees the tensors that pass through each layer, forward and backward."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from harness.optim.casting import named_root

# Called with the layer's name, the tensor's role and the tensor.
Observer = Callable[[str, str, Tensor], None]


def layers(module: nn.Module) -> dict[str, nn.Module]:
    """The submodules that compute: leaves, and any with parameters of their own."""
    return {
        name: part
        for name, part in named_root(module).named_modules()
        if name
        and not isinstance(part, Metric)
        and (next(part.children(), None) is None or next(part.parameters(recurse=False), None) is not None)
    }


def floats(values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(values, Tensor, found.append, allow_frozen=True)
    return [tensor for tensor in found if tensor.is_floating_point() and not tensor.is_sparse]


@contextmanager
def tapped(module: nn.Module, observe: Observer) -> Iterator[None]:
    """The roles are input, activation, activation_grad (of the layer's output), input_grad and weight_grad."""

    def see(name: str, role: str, tensor: Tensor) -> None:
        with torch.autocast(tensor.device.type, enabled=False):
            observe(name, role, tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach())

    def watch(name: str, role: str, gradient_role: str, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            see(name, role, tensor)
            if tensor.requires_grad:
                # Hooks on tensors, unlike those on modules, survive in-place activations.
                stack.callback(tensor.register_hook(partial(see, name, gradient_role)).remove)

    def before(name: str, layer: nn.Module, args: tuple) -> None:
        watch(name, "input", "input_grad", floats(args))

    def after(name: str, layer: nn.Module, args: tuple, output: Any) -> None:
        watch(name, "activation", "activation_grad", floats(output))

    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for name, layer in layers(module).items():
            stack.callback(layer.register_forward_pre_hook(partial(before, name)).remove)
            stack.callback(layer.register_forward_hook(partial(after, name)).remove)
            for param in layer.parameters(recurse=False):
                if param.requires_grad:
                    stack.callback(param.register_hook(partial(see, name, "weight_grad")).remove)
        yield


@contextmanager
def around_layers(layers: dict[str, nn.Module], context: Callable[[str], AbstractContextManager]) -> Iterator[None]:
    """Each layer's forward runs in `context(name)`."""
    running: list[ExitStack] = []

    def enter(name: str, *_: Any) -> None:
        running.append(ExitStack())
        running[-1].enter_context(context(name))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(layer.register_forward_hook(lambda *_: running.pop().close(), always_call=True))
        yield
