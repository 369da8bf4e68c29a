"""A call of a traced network as one node of autograd's graph."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from harness.graphs.captured import Lease, Memory, Pattern, Run
from harness.graphs.delivery import (
    Gradients,
    any_given,
    are_at,
    as_own,
    assign,
    copies_of,
    deliver,
    may_assign,
    widened,
)
from harness.graphs.obstacles import NotReplayable
from harness.graphs.queries import Query
from harness.graphs.settings import Settings
from harness.internals.autograd import backward_fills_every_grad, backward_retains_graph, divert_hooks
from harness.internals.pytorch import copy_each, grad_of


class Source(Protocol):
    """The trace. Its `inner` outputs are those from which others are computed."""

    settings: Settings
    memory: Memory
    anchor: Tensor
    inner: list[int]
    give_up: Callable[[BaseException], None]

    def note_backward(self, pattern: Pattern, twice: bool, retained: bool) -> None: ...


class Call:
    """Its backward pass is a replay, or that of its eager `run`, or else that of the forward pass run again.

    Args:
        function: Runs the trace again. It takes whether that must be uncompiled, and then the inputs.
        linked: The inputs that autograd knows of. The weights are left out where that is safe, since each costs time.
    """

    def __init__(
        self, source: Source, function: Callable, inputs: Sequence[Tensor], linked: Sequence[int], compiled: bool
    ) -> None:
        self.source, self.function, self.inputs, self.linked = source, function, inputs, linked
        self.compiled, self.anchor, device = compiled, source.anchor, source.settings.device
        self.random_state = random_state(device)
        self._autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self.backups: dict[int, Tensor] = {}
        self.lease: Lease | None = None
        self.run: Run | None = None
        self.query: Query | None = None
        self._handed: dict[int, tuple[Callable[[], Tensor | None], dict[int, Callable]]] = {}

    def hand_out(self, outputs: list[Tensor], constant: Sequence[int]) -> Sequence[Tensor]:
        results = _Node.apply(self, outputs, constant, self.anchor, *map(self.inputs.__getitem__, self.linked))
        # Autograd would show a hook on one of these only the part of its gradient that comes from outside.
        inner = (at for at in self.source.inner if at not in constant)
        self._handed = {at: (weakref.ref(results[at]), divert_hooks(results[at])) for at in inner}
        return results

    def hides(self, node: Any, query: Query) -> bool:
        hidden = {*map(id, self.inputs), *((node, at) for at in self._handed)}
        return not hidden.difference(id(self.inputs[at]) for at in self.linked).isdisjoint(query.places)

    def backward(self, node: Any, seeds: dict[int, Tensor]) -> list[Tensor | None]:
        if not self.inputs:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True the first time."
            )
        source, twice, retain = self.source, torch.is_grad_enabled(), backward_retains_graph()
        taps = [at for at in self._handed if self._is_tapped(node, at)]
        gradients: Gradients | None = [None] * len(self.inputs)
        if seeds:
            gradients = None if taps or twice else self._replayed(seeds) if self.lease else self._rehearsed(seeds)
            source.note_backward(tuple(seeds), twice, retain)
        if taps:
            source.give_up(NotReplayable("it hands out an activation whose gradient the module asks for"))
        if gradients is None:
            gradients = self._recomputed(node, seeds, taps, twice)
        known = [gradients[at] for at in self.linked]
        self._settle_unlinked(gradients)
        if not retain:  # after a query, the parts that stock would not have touched can still be asked for
            self.lease = self.run = None
            self.inputs, self._handed = (self.inputs, self._handed) if self.query else ((), {})
        return known

    def _is_tapped(self, node: Any, at: int) -> bool:
        handed, hooks = self._handed[at]
        asked = self.query is not None and (node, at) in self.query.places
        return bool(hooks or asked or getattr(handed(), "retains_grad", False))

    def _replayed(self, seeds: dict[int, Tensor]) -> Gradients | None:
        captured, memory, settings = self.lease and self.lease.captured, self.source.memory, self.source.settings
        if not captured or (backward := captured.backwards.get(tuple(seeds))) is None:
            return None
        weights = list(map(self.inputs.__getitem__, backward.weights))
        direct = may_assign(weights, settings)
        adding = direct and are_at(weights, backward.addresses)
        if adding and not backward.add and not memory.adds:
            memory.start_adding()
        end = backward.add if adding and backward.add else backward.put
        adding = adding and end is not None
        if not adding and not memory.homes.reclaim(weights, backward.addresses, backward.storages):
            memory.homes.lends = False  # the user keeps gradients, so from now on they are copied out
            memory.release()
            return None
        try:
            copy_each(backward.seeds, list(seeds.values()))
        except RuntimeError:  # a batch of gradients, as a vectorized Jacobian brings
            return None
        if captured.plan.rewinder:
            captured.plan.rewinder.prepare(self.random_state)
        backward.replay()
        if end:
            end()
        if self.compiled or not captured.plan.apart:  # it has overwritten the activations
            self.lease = None
        gradients: Gradients = [None] * len(self.inputs)
        for at, gradient in backward.others.items():
            gradients[at] = gradient.clone()
        if adding:
            return gradients
        lending = memory.homes.lends and backward_fills_every_grad()
        lent: Any = list(map(Tensor.detach, backward.lent)) if lending else copies_of(backward.lent)
        if direct:
            assign(weights, lent, settings, captured.narrow)
            return gradients
        for at, gradient in zip(backward.weights, lent, strict=True):
            gradients[at] = gradient
        return widened(self.inputs, gradients, settings)

    def _rehearsed(self, seeds: dict[int, Tensor]) -> Gradients | None:
        run, retain = self.run, backward_retains_graph() and not self.compiled
        if run is None:
            return None
        self.run = run if retain else None
        try:
            with self.source.settings.warming_up():
                gradients = as_own(self.inputs, run.gradients(seeds, retain), list(seeds.values()))
        except torch.OutOfMemoryError as error:
            self.run = run = None
            self.source.give_up(error)
            return None
        memory, weights = self.source.memory, [each for each in self.inputs if type(each) is nn.Parameter]
        if not memory.graphs and self.source.settings.assign_gradients:
            memory.adds |= any_given(grad_of(each) for each in weights if each.requires_grad)
        with self.source.settings.warming_up():
            return deliver(self.inputs, gradients, self.source.settings)

    def _recomputed(self, node: Any, seeds: dict[int, Tensor], taps: list[int], twice: bool) -> Gradients:
        """From the state that the forward pass had."""
        settings, plainly = self.source.settings, bool(taps or twice)
        self.lease = self.run = None
        if settings.budget:
            settings.budget.before_eager_call()
        later = random_state(settings.device)
        set_random_state(settings.device, self.random_state)
        try:
            with torch.enable_grad(), torch.autocast(*self._autocast, cache_enabled=False):
                # Views, so that only the paths inside the graph count. Copies, so that no buffer is updated twice.
                inputs = [
                    each.view_as(each)
                    if each.requires_grad or isinstance(each, nn.Parameter)
                    else self.backups.get(at, each).clone()
                    for at, each in enumerate(self.inputs)
                ]
                run = Run(partial(self.function, plainly), inputs)
            if plainly and self.compiled and not random_state(settings.device).equal(self.random_state):
                raise RuntimeError(
                    "A compiled network that draws random numbers cannot give such gradients. Turn compile off."
                )
            del run.outputs
            for at in taps:
                inside, number = run.edges[at].node.next_functions[0]
                assert inside is not None
                inside.register_prehook(partial(self._tap, node, at, seeds.get(at), number))
            return run.gradients(seeds, False, twice)
        finally:
            set_random_state(settings.device, later)

    def _tap(self, node: Any, at: int, outside: Tensor | None, number: int, gradients: tuple) -> tuple:
        """Does with an inner output's whole gradient what autograd would have."""
        (handed, hooks), whole = self._handed[at], gradients[number]
        if whole is None:
            return gradients
        for hook in list(hooks.values()):
            whole = whole if (changed := hook(whole)) is None else changed
        missing = whole if outside is None else whole - outside
        if self.query:
            self.query.add((node, at), missing)
        if (output := handed()) is not None and output.retains_grad:
            output.grad = missing.clone() if output.grad is None else output.grad + missing
        return (*gradients[:number], whole, *gradients[number + 1 :])

    def _settle_unlinked(self, gradients: Gradients) -> None:
        """Those that could not simply be assigned."""
        if not any_given(gradients):
            return
        linked, query = set(self.linked), self.query
        left = {self.inputs[at]: each for at, each in enumerate(gradients) if each is not None and at not in linked}
        wanted = set(query.places) if query else set(map(id, left) if backward_fills_every_grad() else ())
        left = {weight: each for weight, each in left.items() if id(weight) in wanted and weight.requires_grad}
        if query and not query.accumulates:
            for weight, gradient in left.items():
                query.add(id(weight), gradient)
        elif left:
            torch.autograd.backward(list(left), list(left.values()), create_graph=torch.is_grad_enabled())


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, outputs: list[Tensor], constant: Sequence[int], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.delivers = call, True
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*map(outputs.__getitem__, constant))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple:
        given = {at: seed for at, seed in enumerate(seeds) if seed is not None}
        return None, None, None, None, *ctx.call.backward(ctx, given)


def random_state(device: torch.device) -> Tensor:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index].get_state()
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_random_state(device: torch.device, state: Tensor) -> None:
    torch.set_rng_state(state) if device.type == "cpu" else torch.get_device_module(device).set_rng_state(state, device)
