"""Handing gradients to parameters, in as few launches and as little Python as autograd's rules allow."""

from collections.abc import Container, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from harness.graphs.settings import Settings
from harness.internals.autograd import backward_fills_every_grad
from harness.internals.pytorch import add_each, any_gradient_hooks

_REQUIRES_GRAD = attrgetter("requires_grad")
Gradients = list[Tensor | None]


def laid_out_like(target: Tensor, gradient: Tensor) -> Tensor:
    """With the strides that autograd gives a `.grad`."""
    if gradient.stride() == target.stride():
        return gradient
    placed = torch.empty_like(target, dtype=gradient.dtype)
    same_order = all(
        size == 1 or ours == theirs
        for size, ours, theirs in zip(target.shape, gradient.stride(), placed.stride(), strict=True)
    )
    return gradient.as_strided(placed.shape, placed.stride()) if same_order else placed.copy_(gradient)


def widened(targets: Sequence[Tensor], gradients: Gradients, settings: Settings) -> Gradients:
    narrow = [at for at, each in enumerate(gradients) if each is not None and each.dtype != targets[at].dtype]
    if not narrow:
        return gradients
    assert settings.copies is not None
    wide = dict(zip(narrow, settings.copies.widened([gradients[at] for at in narrow]), strict=True))  # type: ignore[misc]
    return [wide.get(at, each) for at, each in enumerate(gradients)]


def deliver(targets: Sequence[Tensor], gradients: Gradients, settings: Settings, narrow: bool) -> Gradients:
    """Sets or adds to the parameters' `.grad` where nothing could tell. Returns what is left for autograd to do.

    Args:
        narrow: Some of the gradients may be in half precision.
    """
    params = [at for at, each in enumerate(gradients) if each is not None and type(targets[at]) is nn.Parameter]
    plain = settings.assign_gradients and backward_fills_every_grad()
    weights = [targets[at] for at in params]
    if not plain or any_gradient_hooks(weights) or not all(map(_REQUIRES_GRAD, weights)):
        return widened(targets, gradients, settings) if narrow else gradients
    adding = [at for at in params if targets[at].grad is not None]
    if narrow and (adding or not settings.narrow_gradients()):
        gradients = widened(targets, gradients, settings)
        earlier = [targets[at] for at in adding]
        for param, gradient in zip(earlier, widened(earlier, [each.grad for each in earlier], settings), strict=True):
            param.grad = gradient
    if adding:
        add_each([targets[at].grad for at in adding], [gradients[at] for at in adding])  # type: ignore[misc]
    for at in params:
        param, gradient, gradients[at] = targets[at], gradients[at], None
        if not adding or param.grad is None:
            if narrow and param.grad_dtype is not None:
                param.grad_dtype = None
            param.grad = gradient
    return gradients


def reached_by_autograd(loss: Tensor, weights: Container[Tensor]) -> bool:
    """Whether autograd itself will add to any of their gradients, as for a penalty on the weights."""
    waiting, seen = [loss.grad_fn] if loss.grad_fn else [], set()
    while waiting:
        node = waiting.pop()
        for source, _ in node.next_functions:
            if (leaf := getattr(source, "variable", None)) is not None:
                if not getattr(node, "delivers", False) and leaf in weights:
                    return True
            elif source is not None and source not in seen:
                seen.add(source)
                waiting.append(source)
    return False


class StandIn(torch.autograd.Function):
    """Gives the working copies of some parameters, and passes their gradients on."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, *params: Tensor) -> tuple[Tensor, ...]:
        assert settings.copies is not None
        ctx.settings, ctx.params, ctx.delivers = settings, params, True
        ctx.set_materialize_grads(False)
        # Through .data, since a second call before backward makes the copies anew, with the same values.
        copies = tuple(copy.data for copy in settings.copies(params))
        ctx.mark_non_differentiable(
            *(copy for copy, param in zip(copies, params, strict=True) if not param.requires_grad)
        )
        return copies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple:
        pairs = list(zip(ctx.params, gradients, strict=True))
        if torch.is_grad_enabled():  # they are to be differentiated in turn
            return None, *(None if each is None else each.float() for _, each in pairs)
        placed = [None if each is None else laid_out_like(param, each) for param, each in pairs]
        return None, *deliver(ctx.params, unshared(placed, ()), ctx.settings, narrow=True)


def unshared(gradients: Gradients, others: Sequence[Tensor]) -> Gradients:
    """Autograd may give one tensor as two gradients, or pass on one that it was given. A `.grad` must be its own."""
    taken, own = {tensor.data_ptr() for tensor in others}, Gradients()
    for gradient in gradients:
        own.append(gradient.clone() if gradient is not None and gradient.data_ptr() in taken else gradient)
        taken |= set() if gradient is None else {gradient.data_ptr()}
    return own
