"""A replay as one node of autograd's graph."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from harness.graphs.captured import Captured, Pattern, copies_of
from harness.graphs.delivery import Gradients, deliver
from harness.graphs.settings import Settings
from harness.internals.autograd import backward_fills_every_grad, backward_retains_graph
from harness.internals.pytorch import copy_each


class Source(Protocol):
    """What a replay was captured from."""

    settings: Settings
    is_compiled: bool
    lends_gradients: bool

    def recompute(self, inputs: Sequence[Tensor], twice_differentiable: bool) -> Sequence[Tensor]: ...

    def note_backward(self, pattern: Pattern, twice: bool) -> None: ...

    def stop_lending(self) -> None: ...


class ReplayedCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Source, captured: Captured, inputs: Sequence[Tensor], linked: Sequence[int], *_: Tensor
    ) -> tuple[Tensor, ...]:
        """Autograd knows of the inputs at the positions `linked`, which follow."""
        ctx.linked, ctx.delivers = linked, True
        recorder, device_type = source.settings.recorder, source.settings.device.type
        assert recorder is not None
        ctx.source, ctx.captured, ctx.inputs, ctx.lease = source, captured, inputs, captured.slot.lease()
        ctx.recorder, ctx.random_state, ctx.spent = recorder, recorder.random_state(), False
        ctx.autocast = (
            device_type,
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
            False,
        )
        ctx.set_materialize_grads(False)
        outputs = captured.forward(inputs)
        ctx.mark_non_differentiable(*(outputs[at] for at in captured.constant_outputs))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple:
        if ctx.inputs is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True the first time."
            )
        pattern = tuple(at for at, seed in enumerate(seeds) if seed is not None)
        given = [seed for seed in seeds if seed is not None]
        gradients: Gradients = (
            _replayed(ctx, pattern, given) or _recomputed(ctx, pattern, given) if given else [None] * len(ctx.inputs)
        )
        known = [gradients[at] for at in ctx.linked]
        _accumulate_unlinked(ctx, gradients)
        # A graph that is differentiated in turn comes back here, as its gradients depend on the outputs.
        if not backward_retains_graph():
            ctx.inputs = ctx.lease = ctx.captured = None
        return None, None, None, None, *known


def _accumulate_unlinked(ctx: Any, gradients: Gradients) -> None:
    """Those that could not simply be assigned, as when a weight has a hook."""
    left = [at for at, each in enumerate(gradients) if each is not None and at not in ctx.linked]
    left = [at for at in left if ctx.inputs[at].requires_grad]
    if left and backward_fills_every_grad():
        torch.autograd.backward([ctx.inputs[at] for at in left], [gradients[at] for at in left])


def _replayed(ctx: Any, pattern: Pattern, seeds: list[Tensor]) -> Gradients | None:
    source, captured = ctx.source, ctx.captured
    backward = captured.backwards.get(pattern)
    if backward is None or torch.is_grad_enabled():
        source.note_backward(pattern, twice=torch.is_grad_enabled())
        return None
    if ctx.spent:
        return None
    if not captured.slot.reclaim():
        source.stop_lending()
        return None
    ctx.spent = source.is_compiled  # Inductor's backward pass overwrites the activations
    copy_each(backward.seeds, seeds)
    backward.replay()
    backward.own_holders = backward.own_holders or backward.holders()
    gradients: Gradients = [None] * len(ctx.inputs)
    own = backward.lent
    if source.lends_gradients:
        captured.slot.lend([ctx.inputs[at] for at in backward.params], backward)
    for at, gradient in zip(
        backward.params, map(Tensor.detach, own) if source.lends_gradients else copies_of(own), strict=True
    ):
        gradients[at] = gradient
    for at in backward.others:
        gradients[at] = backward.gradients[at].clone()
    return deliver(ctx.inputs, gradients, source.settings, captured.narrow)


def _recomputed(ctx: Any, pattern: Pattern, seeds: list[Tensor]) -> Gradients:
    """For a backward pass that no graph was captured for: runs the forward pass again, from the state that it had."""
    twice, backups, recorder = torch.is_grad_enabled(), ctx.captured.backups, ctx.recorder
    random_state = recorder.random_state()
    recorder.set_random_state(ctx.random_state)
    try:
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            # Views, so that only the paths inside the graph count. Copies, so that no buffer is updated twice.
            inputs = [
                each.view_as(each)
                if each.requires_grad or isinstance(each, nn.Parameter)
                else backups.get(at, each).clone()
                for at, each in enumerate(ctx.inputs)
            ]
            outputs = ctx.source.recompute(inputs, twice)
        if twice and ctx.source.is_compiled and not torch.equal(recorder.random_state(), ctx.random_state):
            raise RuntimeError(
                "A compiled network that draws random numbers cannot be differentiated twice. Turn compile off."
            )
    finally:
        recorder.set_random_state(random_state)
    wanted = [each for each in inputs if each.requires_grad]
    found = iter(
        torch.autograd.grad([outputs[at] for at in pattern], wanted, seeds, create_graph=twice, allow_unused=True)
    )
    return [next(found) if each.requires_grad else None for each in inputs]
