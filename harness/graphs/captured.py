"""A traced graph's forward and backward passes as CUDA graphs, and the memory that they work in."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from harness.graphs.delivery import Gradients, Homes, as_own, copy_into, widened
from harness.graphs.obstacles import NotReplayable
from harness.graphs.recorder import Pool, Replay
from harness.graphs.settings import Settings
from harness.internals.autograd import storage_id, version
from harness.internals.pytorch import copy_each

# The outputs that a backward pass brings gradients for.
Pattern = tuple[int, ...]


class Lease:
    """Held by a call for as long as its backward pass may still need the activations."""


class Slot:
    """Memory for one call at a time, which all of a network's graphs share."""

    def __init__(self) -> None:
        self.pool, self.backward_pool = Pool(), Pool()
        self._lease: Callable[[], Lease | None] = lambda: None

    @property
    def is_free(self) -> bool:
        return self._lease() is None

    def lease(self) -> Lease:
        self._lease = weakref.ref(lease := Lease())
        return lease


class Run:
    """A trace that has run on inputs of its own, so that its backward pass can run apart from the caller's.

    It keeps no output alive but in `outputs`, which the caller takes.
    """

    def __init__(self, function: Callable, inputs: Sequence[Tensor]) -> None:
        outputs = list(function(*inputs))
        self.inputs = [each if each.requires_grad else None for each in inputs]
        self.edges = {
            at: get_gradient_edge(each.view_as(each)) for at, each in enumerate(outputs) if each.requires_grad
        }
        self.outputs = [output.detach() for output in outputs]

    def gradients(self, seeds: Mapping[int, Tensor], retain: bool, twice: bool = False) -> Gradients:
        edges: Any = [self.edges[at] for at in seeds]
        wanted = [each for each in self.inputs if each is not None]
        found = iter(
            torch.autograd.grad(edges, wanted, list(seeds.values()), retain or twice, twice, allow_unused=True)
        )
        return [None if each is None else next(found) for each in self.inputs]


def as_leaf(tensor: Tensor, data: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(data, tensor.requires_grad)
    return data.requires_grad_() if tensor.requires_grad else data


def with_stand_ins(
    leaves: Sequence[Tensor], inputs: Sequence[Tensor], stand_ins: Sequence[int], settings: Settings
) -> list[Tensor]:
    used, recording = list(leaves), torch.is_grad_enabled()
    with torch.no_grad():
        copies = settings.copies([inputs[at] for at in stand_ins]) if settings.copies else []
    for at, copy in zip(stand_ins, copies, strict=True):
        used[at] = copy.data.requires_grad_(recording and inputs[at].requires_grad)
    return used


@dataclass(frozen=True)
class Plan:
    """How to capture. The numbers are positions among the graph's inputs.

    Attributes:
        in_place: Read where they are. The rest are copied in before each replay.
        stand_ins: Replaced by their working copies.
        narrowed: Copied in as half precision in this layout, which is all that the graph wants of them.
        state: Outlive the call, and may be written without a sign, as BatchNorm's statistics are.
        written: Of those, the ones whose values from before the call a recomputation needs.
        apart: Backward gets a pool of its own, and so leaves the activations for another pass.
        uncopied: The weights' gradients stay in that pool, which saves a copy and lets them stay narrow.
    """

    in_place: list[int]
    stand_ins: list[int]
    narrowed: dict[int, torch.memory_format]
    state: list[int]
    written: list[int]
    patterns: Collection[Pattern]
    apart: bool
    uncopied: bool


class Backward:
    """`weights` and `others` are the positions of the inputs that get gradients."""

    def __init__(self, replay: Replay, seeds: list[Tensor], of_weights: dict[int, Any], others: dict[int, Any]) -> None:
        self.replay, self.seeds, self.others = replay, seeds, others
        self.weights, self.lent = list(of_weights), list(of_weights.values())
        self.addresses, self.storages = list(map(Tensor.data_ptr, self.lent)), list(map(storage_id, self.lent))


class Captured:
    """Building it captures the forward pass, and a backward pass for each pattern. It runs nothing.

    It owns none of the slot's memory, since what a replay leaves there is used up before the slot serves another.
    """

    def __init__(
        self, function: Callable, inputs: Sequence[Tensor], plan: Plan, slot: Slot, homes: Homes, settings: Settings
    ) -> None:
        assert settings.budget is not None
        self.slot, self.plan, self._settings, self._recorder = slot, plan, settings, settings.budget.recorder
        self.narrow = plan.uncopied and bool(plan.stand_ins) and settings.narrow_gradients()
        self.addresses = [inputs[at].data_ptr() for at in plan.in_place]
        # So that no other tensor can turn up at the same address.
        self._kept = [inputs[at].untyped_storage() for at in plan.in_place]
        self._copied = sorted(set(range(len(inputs))) - set(plan.in_place))
        with torch.inference_mode(False):
            self.backups = {at: torch.empty_like(inputs[at]) for at in plan.written}
        self.backwards: dict[Pattern, Backward] = {}
        with settings.budget.capturing(slot) as note_activations:
            self._replay, (run, leaves) = self._recorder.capture(partial(self._forward, function, inputs), slot.pool)
            self._outputs = list(map(self._recorder.borrowed, run.outputs))
            self._leaves = {at: self._recorder.borrowed(leaves[at]) for at in self._copied}
            self._buffers = list(map(_distinct, self._leaves.values()))
            self.constant_outputs = [at for at in range(len(run.outputs)) if at not in run.edges]
            del run.outputs, leaves
            note_activations()
            with torch.autocast(settings.device.type, enabled=False):
                for number, pattern in enumerate(plan.patterns, 1):
                    work = partial(self._backward, run, inputs, pattern, homes, number < len(plan.patterns))
                    replay, parts = self._recorder.capture(work, slot.backward_pool if plan.apart else slot.pool)
                    self.backwards[pattern] = self._keep(replay, *parts)
        for backward in self.backwards.values() if plan.uncopied else ():
            homes.watch(backward.lent)

    def _forward(self, function: Callable, inputs: Sequence[Tensor]) -> tuple[Run, list[Tensor]]:
        plan, copies = self.plan, self._settings.copies
        with torch.inference_mode(False), torch.no_grad():
            data = [each.detach() for each in inputs]
            for at in self._copied:
                like = inputs[at]
                if copies and at in plan.narrowed:
                    data[at] = torch.empty_like(like, dtype=copies.dtype, memory_format=plan.narrowed[at])
                else:
                    data[at] = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
            leaves = list(map(as_leaf, inputs, data))
            if self.backups:
                copy_each(list(self.backups.values()), [leaves[at] for at in self.backups])
        before = [version(leaves[at]) for at in self._copied]
        used = with_stand_ins(leaves, inputs, plan.stand_ins, self._settings)
        self._kept += [used[at].untyped_storage() for at in plan.stand_ins]
        run = Run(function, used)
        self._copied_back = [
            at for at, old in zip(self._copied, before, strict=True) if version(leaves[at]) != old or at in plan.state
        ]
        return run, leaves

    def _backward(self, run: Run, inputs: Sequence[Tensor], pattern: Pattern, homes: Homes, retain: bool) -> tuple:
        seeds = [torch.empty_like(self._outputs[at]) for at in pattern]
        gradients = run.gradients(dict(zip(pattern, seeds, strict=True)), retain)
        if any(each is not None and each.is_sparse for each in gradients):
            raise NotReplayable("it has sparse gradients")
        weights = [at for at, each in enumerate(gradients) if each is not None and type(inputs[at]) is nn.Parameter]
        with torch.no_grad():
            if self.plan.uncopied:
                gradients = as_own(inputs, gradients, seeds)
                gradients = gradients if self.narrow else widened(inputs, gradients, self._settings)
                placed = {at: gradients[at] for at in weights}
            else:
                placed = {at: homes.of[inputs[at]] for at in weights}
                copy_into(list(placed.values()), [gradients[at] for at in weights])  # type: ignore[arg-type, misc]
        return seeds, placed, {at: each for at, each in enumerate(gradients) if each is not None and at not in placed}

    def _keep(self, replay: Replay, seeds: list[Tensor], placed: dict[int, Any], others: dict[int, Tensor]) -> Backward:
        borrowed = self._recorder.borrowed
        return Backward(replay, list(map(borrowed, seeds)), placed, {at: borrowed(each) for at, each in others.items()})

    @torch.no_grad()
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs are copies, which the caller may keep and change."""
        outputs = list(map(torch.empty_like, self._outputs))  # first, so that running out of memory changes nothing
        if self._buffers:
            copy_each(self._buffers, [_distinct(inputs[at]) for at in self._copied])
        self._replay()
        if self._copied_back:
            copy_each([inputs[at].data for at in self._copied_back], [self._leaves[at] for at in self._copied_back])
        if outputs:
            copy_each(outputs, self._outputs)
        return outputs


def _distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, which cannot be written to."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
