"""Handing gradients to parameters, in as few launches and as little Python as autograd's rules allow."""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor, nn

from harness.graphs.settings import Settings
from harness.internals.autograd import backward_fills_every_grad, holders, storage_id
from harness.internals.pytorch import add_each, any_gradient_hooks, copy_each, grad_of, lasting_like, set_grad

_REQUIRES_GRAD, _GRAD_DTYPE = attrgetter("requires_grad"), attrgetter("grad_dtype")
Gradients = list[Tensor | None]


class Homes:
    """Where a network's graphs leave its weights' gradients. That memory is then lent out as `.grad`."""

    def __init__(self) -> None:
        self.of: dict[Tensor, Tensor] = {}
        self.lends = True
        self._own_holders: dict[int, int] = {}
        self._storages: list[Any] = []

    def provide(self, weights: Iterable[Tensor], move_in: bool) -> None:
        """The last eager step's gradients `move_in`, since they would keep much of that step's memory reserved."""
        for weight in weights:
            if weight not in self.of:
                self.of[weight] = home = lasting_like(weight, weight.dtype)
                self.watch([home])
                if move_in and self.lends and (old := grad_of(weight)) is not None and not old.requires_grad:
                    set_grad(weight, home.copy_(old).detach() if old.dtype == home.dtype and not old.is_sparse else old)

    def watch(self, gradients: Sequence[Tensor]) -> None:
        """Call while nobody else holds them."""
        self._storages += map(Tensor.untyped_storage, gradients)  # so that no other takes the same id
        ids = list(map(storage_id, gradients))
        self._own_holders |= zip(ids, holders(ids), strict=True)

    def reclaim(self, weights: Sequence[Tensor], addresses: Sequence[int], storages: Sequence[int]) -> bool:
        """Moves any `.grad` out of the memory that a replay overwrites. False if something else still holds some."""
        if any_given(map(grad_of, weights)):
            _move_out(weights, addresses)
        return not self.lends or holders(storages) == list(map(self._own_holders.get, storages))

    def abandon(self) -> None:
        """Leaves the memory to whoever still holds it."""
        self.of, self._own_holders, self._storages = {}, {}, []


def any_given(gradients: Iterable[Tensor | None]) -> bool:
    """Without a loop in Python, since it is asked of every weight on every step."""
    return any(map(is_not, gradients, repeat(None)))


def are_at(weights: Sequence[Tensor], addresses: list[int]) -> bool:
    """Whether every one has its `.grad` there."""
    return bool(weights) and grad_of(weights[0]) is not None and addresses == list(map(_address, map(grad_of, weights)))


def _move_out(weights: Sequence[Tensor], addresses: Sequence[int]) -> None:
    rows = zip(weights, map(grad_of, weights), addresses, strict=True)
    held: dict[Tensor, Any] = {weight: grad for weight, grad, address in rows if _address(grad) == address}
    deque(map(set_grad, held, copies_of(list(held.values()))), 0)


def _address(tensor: Tensor | None) -> int:
    return -1 if tensor is None or tensor.is_sparse else tensor.data_ptr()


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(tensor) for tensor in tensors]
    if copies:
        copy_each(copies, list(tensors))
    return copies


def copy_into(targets: Sequence[Tensor], sources: Sequence[Tensor], each: Callable = copy_each) -> None:
    """Between any dtypes and layouts. One launch serves many tensors only if they are alike in both."""
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        source = _restrided(target, source)
        groups[target.dtype, source.dtype, target.stride() == source.stride()].append((target, source))
    for pairs in groups.values():
        each(*map(list, zip(*pairs, strict=True)))


def _restrided(target: Tensor, gradient: Tensor) -> Tensor:
    """With the target's strides, if only those of dimensions of size one differ."""
    strides = zip(target.shape, gradient.stride(), target.stride(), strict=True)
    same_order = all(size == 1 or ours == theirs for size, ours, theirs in strides)
    return gradient.as_strided(target.shape, target.stride()) if same_order else gradient


def laid_out_like(target: Tensor, gradient: Tensor) -> Tensor:
    """With the strides that autograd gives a `.grad`."""
    gradient = gradient if gradient.stride() == target.stride() else _restrided(target, gradient)
    same = gradient.stride() == target.stride()
    return gradient if same else torch.empty_like(target, dtype=gradient.dtype).copy_(gradient)


def as_own(inputs: Sequence[Tensor], gradients: Gradients, seeds: Sequence[Tensor]) -> Gradients:
    """Fit to be a `.grad`. Autograd may give one tensor as two gradients, or pass on one that it was given."""
    taken, own = set(map(_address, seeds)), Gradients()
    for target, gradient in zip(inputs, gradients, strict=True):
        if gradient is not None and isinstance(target, nn.Parameter) and not gradient.is_sparse:
            gradient = laid_out_like(target, gradient)
            gradient = gradient.clone() if gradient.data_ptr() in taken else gradient
            taken.add(gradient.data_ptr())
        own.append(gradient)
    return own


def widened(targets: Sequence[Tensor], gradients: Gradients, settings: Settings) -> Gradients:
    narrow = [at for at, each in enumerate(gradients) if each is not None and each.dtype != targets[at].dtype]
    if not narrow:
        return gradients
    assert settings.copies is not None
    wide = dict(zip(narrow, settings.copies.widened([gradients[at] for at in narrow]), strict=True))  # type: ignore[misc]
    return [wide.get(at, each) for at, each in enumerate(gradients)]


def may_assign(weights: Sequence[Tensor], settings: Settings) -> bool:
    """Whether nothing could tell if their `.grad` were set directly."""
    plain = settings.assign_gradients and backward_fills_every_grad() and not torch.is_grad_enabled()
    return plain and not any_gradient_hooks(weights) and all(map(_REQUIRES_GRAD, weights))


def assign(weights: Sequence[Tensor], gradients: Gradients, settings: Settings, narrow: bool) -> None:
    """Sets or adds to their `.grad`. If `narrow`, some of the gradients may be in half precision."""
    earlier = list(map(grad_of, weights))
    adding = [at for at, each in enumerate(earlier) if each is not None] if any_given(earlier) else []
    if narrow and (adding or not (settings.in_own_backward() and settings.narrow_gradients())):
        gradients, earlier = widened(weights, gradients, settings), widened(weights, earlier, settings)
    elif narrow and any(map(_GRAD_DTYPE, weights)):
        for weight in weights:
            weight.grad_dtype = None
    if adding:
        add_each([earlier[at] for at in adding], [gradients[at] for at in adding])
        gradients = [new if old is None else old for new, old in zip(gradients, earlier, strict=True)]
    deque(map(set_grad, weights, gradients), 0)


def deliver(targets: Sequence[Tensor], gradients: Gradients, settings: Settings) -> Gradients:
    """Gives the weights their gradients where that is safe. Returns what is left for autograd to do."""
    found = {at: each for at, each in enumerate(gradients) if each is not None and type(targets[at]) is nn.Parameter}
    weights = [targets[at] for at in found]
    if not may_assign(weights, settings) or any(each.is_sparse for each in found.values()):
        return widened(targets, gradients, settings)
    narrow = any(each.dtype != targets[at].dtype for at, each in found.items())
    assign(weights, list(found.values()), settings, narrow)
    return [None if at in found else each for at, each in enumerate(gradients)]


def nodes_behind(tensors: Iterable[Any]) -> Iterator[Any]:
    """Those of autograd's graph. An edge of it may stand for a tensor."""
    waiting: list[Any] = list({each.grad_fn if isinstance(each, Tensor) else each.node for each in tensors} - {None})
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                waiting.append(source)


def reached_by_autograd(loss: Tensor, weights: Container[Tensor]) -> bool:
    """Whether autograd itself will add to any of their gradients, as for a penalty on the weights."""
    plain = (node for node in nodes_behind([loss]) if not getattr(node, "delivers", False))
    leaves = (getattr(source, "variable", None) for node in plain for source, _ in node.next_functions)
    return any(leaf is not None and leaf in weights for leaf in leaves)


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
        if torch.is_grad_enabled():  # they are to be differentiated in turn
            return None, *(None if each is None else each.float() for each in gradients)
        return None, *deliver(ctx.params, as_own(ctx.params, list(gradients), ()), ctx.settings)
