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
from harness.graphs.recorder import Pool, Replay, Rewinder
from harness.graphs.settings import Settings
from harness.internals.autograd import storage_id, version
from harness.internals.pytorch import add_each, copy_each

# The outputs that a backward pass brings gradients for.
Pattern = tuple[int, ...]


class Lease:
    """Held by a call for as long as its backward pass may still need the activations."""

    def __init__(self, captured: "Captured") -> None:
        self.captured: Captured | None = captured


class Slot:
    """Memory for one call at a time, which all of a network's graphs share."""

    def __init__(self) -> None:
        self.pool, self.backward_pool = Pool(), Pool()
        self._lease: Callable[[], Lease | None] = lambda: None

    @property
    def is_free(self) -> bool:
        return self._lease() is None

    def lease(self, captured: "Captured") -> Lease:
        self._lease = weakref.ref(lease := Lease(captured))
        return lease

    def evict(self) -> None:
        """A call that is under way will have to run its forward pass again."""
        if lease := self._lease():
            lease.captured = None


class Memory:
    """What a network's traces share: its slots, the homes of its gradients, and its graphs by trace, slot and sizes."""

    def __init__(self, most_graphs: int) -> None:
        self.most_graphs, self.slots, self.homes = most_graphs, list[Slot](), Homes()
        self.graphs: dict[tuple, Captured] = {}
        self.adds = False
        self.exceeded: str | None = None  # why some calls got no graph

    def add_slot(self) -> Slot:
        self.slots.append(Slot())
        return self.slots[-1]

    def start_adding(self) -> None:
        """Later graphs can add to the gradients that earlier calls have left."""
        self.adds, self.graphs = True, {}
        for slot in self.slots:
            slot.backward_pool = Pool()

    def release(self) -> None:
        for slot in self.slots:
            slot.evict()
        self.graphs.clear()
        self.slots.clear()
        self.homes.abandon()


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
    with torch.no_grad(), settings.growing():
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
        adds: The gradients may have to be added to those in their homes, as when a network is called twice a step.
        apart: Backward gets a pool of its own, and so leaves the activations for another pass.
        uncopied: The weights' gradients stay in that pool, which saves a copy and lets them stay narrow.
        rewinder: Lets checkpointed regions draw their random numbers again.
    """

    in_place: list[int]
    stand_ins: list[int]
    narrowed: dict[int, torch.memory_format]
    state: list[int]
    written: list[int]
    patterns: Collection[Pattern]
    adds: bool
    apart: bool
    uncopied: bool
    rewinder: Rewinder | None


class Backward:
    """`weights` and `others` are the positions of the inputs that get gradients.

    Attributes:
        put, add: If they are set, one of them has to follow the replay, and takes the weights' gradients home.
    """

    def __init__(self, replay: Replay, seeds: list[Tensor], of_weights: dict[int, Any], others: dict[int, Any]) -> None:
        self.replay, self.seeds, self.others = replay, seeds, others
        self.weights, self.lent = list(of_weights), list(of_weights.values())
        self.addresses, self.storages = list(map(Tensor.data_ptr, self.lent)), list(map(storage_id, self.lent))
        self.put: Replay | None = None
        self.add: Replay | None = None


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
                    retain = number < len(plan.patterns)
                    self.backwards[pattern] = self._capture_backward(run, inputs, pattern, homes, retain)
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

    def _capture_backward(
        self, run: Run, inputs: Sequence[Tensor], pattern: Pattern, homes: Homes, retain: bool
    ) -> Backward:
        plan, recorder = self.plan, self._recorder
        pool = self.slot.backward_pool if plan.apart else self.slot.pool

        def work() -> tuple[list[Tensor], dict[int, Any], dict[int, Any]]:
            seeds = [torch.empty_like(self._outputs[at]) for at in pattern]
            gradients = run.gradients(dict(zip(pattern, seeds, strict=True)), retain)
            if any(each is not None and each.is_sparse for each in gradients):
                raise NotReplayable("it has sparse gradients")
            with torch.no_grad():
                if plan.uncopied:
                    gradients = as_own(inputs, gradients, seeds)
                    gradients = gradients if self.narrow else widened(inputs, gradients, self._settings)
                found = {at: each for at, each in enumerate(gradients) if each is not None}
                own = {at: found.pop(at) for at in list(found) if type(inputs[at]) is nn.Parameter}
                if not (plan.uncopied or plan.adds):
                    copy_into([homes.of[inputs[at]] for at in own], list(own.values()))
            return seeds, own, found

        replay, (seeds, own, others) = recorder.capture(work, pool, plan.rewinder)
        placed = own if plan.uncopied else {at: homes.of[inputs[at]] for at in own}
        borrowed = {at: recorder.borrowed(each) for at, each in others.items()}
        backward = Backward(replay, list(map(recorder.borrowed, seeds)), placed, borrowed)
        if plan.adds and own:  # while `others` still hold their memory
            ends = (partial(copy_into, backward.lent, list(own.values()), each) for each in (copy_each, self._add_each))
            backward.put, backward.add = (recorder.capture(end, pool)[0] for end in ends)
        return backward

    def _add_each(self, homes: list[Tensor], gradients: list[Tensor]) -> None:
        copies = self._settings.copies
        (copies.add_to if copies and homes[0].dtype != gradients[0].dtype else add_each)(homes, gradients)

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
