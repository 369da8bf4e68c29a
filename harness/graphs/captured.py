"""A traced graph's forward and backward passes as CUDA graphs, and the memory that they work in."""

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from harness.graphs.delivery import Gradients, laid_out_like, unshared, widened
from harness.graphs.recorder import Recorder, Replay
from harness.graphs.settings import Settings
from harness.internals.autograd import count_holders, storage_id, version
from harness.internals.pytorch import copy_each

# The outputs that a backward pass brings gradients for.
Pattern = tuple[int, ...]


class Lease:
    """Held by a call for as long as its backward pass may still need the activations."""


class Slot:
    """Memory for one call at a time. Backward has a pool of its own, so that `.grad` survives the next forward pass."""

    def __init__(self, recorder: Recorder) -> None:
        self.forward_pool, self.backward_pool = recorder.new_pool(), recorder.new_pool()
        self._lease: Callable[[], Lease | None] = lambda: None
        self._lent: tuple[Sequence[Tensor], Backward] | None = None

    @property
    def is_free(self) -> bool:
        return self._lease() is None

    def lease(self) -> Lease:
        self._lease = weakref.ref(lease := Lease())
        return lease

    def lend(self, targets: Sequence[Tensor], backward: "Backward") -> None:
        self._lent = (targets, backward)

    def reclaim(self) -> bool:
        """Moves any `.grad` out of the memory that a replay overwrites. False if something else still holds some."""
        if self._lent:
            targets, backward = self._lent
            pairs = zip(targets, backward.addresses, strict=True)
            held = {
                each: grad for each, address in pairs if (grad := each.grad) is not None and grad.data_ptr() == address
            }
            for owner, copy in zip(held, copies_of(list(held.values())), strict=True):
                owner.grad = copy
            if backward.holders() != backward.own_holders:
                return False
        self._lent = None
        return True


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(tensor) for tensor in tensors]
    if copies:
        copy_each(copies, list(tensors))
    return copies


class Backward:
    def __init__(self, replay: Replay, seeds: list[Tensor], gradients: Gradients, params: list[int]) -> None:
        self.replay, self.seeds, self.gradients, self.params = replay, seeds, gradients, params
        self.others = [at for at, each in enumerate(gradients) if each is not None and at not in set(params)]
        self.lent = [each for each in map(gradients.__getitem__, params) if each is not None]
        self.addresses, self._storages = list(map(Tensor.data_ptr, self.lent)), list(map(storage_id, self.lent))
        self.own_holders: list[int] | None = None

    def holders(self) -> list[int]:
        return list(map(count_holders, self._storages))


@dataclass(frozen=True)
class Roles:
    """Positions among a graph's inputs.

    Attributes:
        in_place: Read where they are. The rest are copied in before each replay.
        stand_ins: Replaced by their working copies.
        narrowed: Copied in as half precision in this layout, which is all that the graph wants of them.
        state: Outlive the call, and may be written without a sign, as BatchNorm's statistics are.
        written: Of those, the ones whose values from before the call a recomputation needs.
    """

    in_place: list[int]
    stand_ins: list[int]
    narrowed: dict[int, torch.memory_format]
    state: list[int]
    written: list[int]


class Captured:
    """Building it captures the forward pass, and a backward pass for each pattern. It runs nothing."""

    def __init__(
        self,
        function: Callable,
        inputs: Sequence[Tensor],
        roles: Roles,
        patterns: Collection[Pattern],
        slot: Slot,
        settings: Settings,
    ) -> None:
        assert settings.recorder is not None
        self.slot, self.roles, self._settings = slot, roles, settings
        self.narrow = bool(roles.stand_ins) and settings.narrow_gradients()
        self.addresses = [inputs[at].data_ptr() for at in roles.in_place]
        self._copied = sorted(set(range(len(inputs))) - set(roles.in_place))
        recording = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.no_grad():
            # These also keep the memory alive, so that no other tensor can turn up at the same address.
            half = {
                at: inputs[at].to(settings.copies.dtype, memory_format=layout)
                for at, layout in roles.narrowed.items()
                if settings.copies
            }
            self._leaves = [_leaf(half.pop(at, each), copied=at in self._copied) for at, each in enumerate(inputs)]
            self.backups = {at: torch.empty_like(inputs[at]) for at in roles.written}
            self._buffers = [_distinct(self._leaves[at].data) for at in self._copied]
        versions = [version(self._leaves[at]) for at in self._copied]
        self._replay, (used, outputs) = settings.recorder.capture(
            partial(self._forward, function, inputs, recording), slot.forward_pool
        )
        self._copied_back = [
            at for at, before in zip(self._copied, versions, strict=True)
            if version(self._leaves[at]) != before or (at in roles.state and at not in roles.stand_ins)
        ]  # fmt: skip
        self.constant_outputs = [at for at, output in enumerate(outputs) if not output.requires_grad]
        self.backwards: dict[Pattern, Backward] = {}
        with torch.autocast(settings.device.type, enabled=False):
            for number, pattern in enumerate(patterns, 1):
                chosen = [outputs[at] for at in pattern]
                self.backwards[pattern] = self._capture_backward(inputs, used, chosen, retain=number < len(patterns))
        self._outputs = [output.detach() for output in outputs]

    def _forward(
        self, function: Callable, inputs: Sequence[Tensor], recording: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        used, copies = list(self._leaves), self._settings.copies
        with torch.no_grad():
            if self.backups:
                copy_each(list(self.backups.values()), [used[at] for at in self.backups])
            working = copies([inputs[at] for at in self.roles.stand_ins]) if copies else []
        for at, copy in zip(self.roles.stand_ins, working, strict=True):
            used[at] = copy.data.requires_grad_(recording and inputs[at].requires_grad)
        self._working = working
        return used, list(function(*used))

    def _capture_backward(
        self, inputs: Sequence[Tensor], used: list[Tensor], outputs: list[Tensor], retain: bool
    ) -> Backward:
        seeds = [torch.empty_like(output) for output in outputs]
        wanted = [at for at, leaf in enumerate(used) if leaf.requires_grad]

        def work() -> Gradients:
            found = torch.autograd.grad(outputs, [used[at] for at in wanted], seeds, retain, allow_unused=True)
            gradients: Gradients = [None] * len(inputs)
            with torch.no_grad():
                for at, gradient in zip(wanted, found, strict=True):
                    is_param = gradient is not None and isinstance(inputs[at], nn.Parameter)
                    gradients[at] = laid_out_like(inputs[at], gradient) if is_param else gradient
                gradients = unshared(gradients, seeds)
                return gradients if self.narrow else widened(inputs, gradients, self._settings)

        assert self._settings.recorder is not None
        replay, gradients = self._settings.recorder.capture(work, self.slot.backward_pool)
        params = [at for at in wanted if gradients[at] is not None and isinstance(inputs[at], nn.Parameter)]
        return Backward(replay, seeds, gradients, params)

    @torch.no_grad()
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs are copies, which the caller may keep and change."""
        if self._buffers:
            copy_each(self._buffers, [_distinct(inputs[at]) for at in self._copied])
        self._replay()
        if self._copied_back:
            copy_each([inputs[at].data for at in self._copied_back], [self._leaves[at] for at in self._copied_back])
        return [output.clone() for output in self._outputs]


def _leaf(tensor: Tensor, copied: bool) -> Tensor:
    data = (
        torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).zero_()
        if copied
        else tensor.detach()
    )
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(data, tensor.requires_grad)
    return data.requires_grad_() if tensor.requires_grad else data


def _distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, which cannot be written to."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
