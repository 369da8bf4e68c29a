"""One trace of a network. It runs eagerly until it has seen how it is used, and is then captured and replayed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from harness.graphs import reading
from harness.graphs.captured import Captured, Pattern, Roles, Slot
from harness.graphs.delivery import StandIn
from harness.graphs.obstacles import NotReplayable
from harness.graphs.passes.blocks import compile_blocks
from harness.graphs.passes.layout import reordered_inputs, use_channels_last
from harness.graphs.passes.stems import fold_stems
from harness.graphs.passes.views import split_off_views
from harness.graphs.replayed_call import ReplayedCall
from harness.graphs.settings import Settings
from harness.internals.autograd import backward_id, storage_id, version
from harness.internals.pytorch import any_gradient_hooks

MAX_SLOTS = 6
_MAX_CAPTURES = 24
# How long to wait for a backward pass before concluding that the outputs get none.
_MAX_WARM_UPS = 8


class Segment:
    """Dynamo calls it with every tensor that the trace reads, once its guards have passed.

    Args:
        slots: Shared by the network's traces, which so share their memory.
        give_up: Is told why it cannot be replayed. The call that finds that out still runs, eagerly.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        settings: Settings,
        slots: list[Slot],
        give_up: Callable[[BaseException], None],
    ) -> None:
        self.settings, self._slots, self._give_up = settings, slots, give_up
        graph = module.graph
        self._state = reading.state_inputs(graph, inputs)
        narrowed = reading.narrowed_inputs(graph, inputs, settings.copies.dtype) if settings.copies else []
        wanted = [at for at, each in enumerate(inputs) if each.requires_grad]
        weights = [at for at in wanted if type(inputs[at]) is nn.Parameter]
        self._fewest_links = sorted(set(wanted) - set(weights[1:]))
        self._take_views = split_off_views(graph)
        self._passed = reading.drop_passed_inputs(graph)
        self._wants_compiling = settings.compile()
        self.channels_last = settings.channels_last and not self._wants_compiling and use_channels_last(graph)
        # A half copy in another layout than the convolution's would only be copied again.
        reordered = reordered_inputs(graph, inputs)
        self._stand_ins = [at for at in narrowed if isinstance(inputs[at], nn.Parameter) and at not in reordered]
        self._narrowed_data = {
            at: torch.channels_last if at in reordered else torch.preserve_format
            for at in narrowed
            if at not in self._state and not inputs[at].requires_grad and not self._wants_compiling
        }
        if settings.recorder and not self._wants_compiling:
            reading.keep_uploads(graph, settings.device)
        if self._wants_compiling and settings.device.type == "cuda":
            fold_stems(graph)
        self._plain = self._function = fx.GraphModule(module, graph)
        self.is_compiled, self.lends_gradients = False, True
        self.runs = self.replays = self._warm_ups = self._capture_count = self._double_backwards = 0
        self._differentiable = self._settled = False
        self._patterns: dict[Pattern, None] = {}
        self._seen: dict[int, set[int]] = defaultdict(set)
        self._written: list[int] = []
        self._moves: Counter[int] = Counter()
        self._captures: dict[Slot, Captured] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        outputs = list(self._compute(inputs))
        for at, source in self._passed.items():
            outputs.insert(at, inputs[source])
        return self._take_views.forward(*outputs) if self._take_views else outputs

    def _compute(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self.runs += 1
        recorder = self.settings.recorder
        if not self._settled and not self._settle():
            return self._warm_up(inputs)
        captured = self._captured(inputs) if recorder and not recorder.is_capturing() else None
        if captured is None:
            return self._run(inputs)
        self.replays += 1
        if not self._differentiable:
            return captured.forward(inputs)
        linked = self._fewest_links if self._may_unlink(inputs) else range(len(inputs))
        return ReplayedCall.apply(self, captured, inputs, linked, *map(inputs.__getitem__, linked))

    def _may_unlink(self, inputs: Sequence[Tensor]) -> bool:
        """A hook must see a weight's whole gradient at once, which only autograd can sum."""
        return self.settings.plain_backward() and not any_gradient_hooks(inputs)

    def _run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        used = list(inputs)
        if self._stand_ins:
            params = [inputs[at] for at in self._stand_ins]
            for at, copy in zip(self._stand_ins, StandIn.apply(self.settings, *params), strict=True):
                used[at] = copy
        return self._function(*used)

    def _settle(self) -> bool:
        """Whether the warm-up is over. Compiled code needs one of its own, after one that shows it to be safe."""
        seen_enough = not self._differentiable or self._seen or self._warm_ups >= _MAX_WARM_UPS
        ready = bool(self._warm_ups and seen_enough)
        self._patterns |= dict.fromkeys(tuple(sorted(outputs)) for outputs in self._seen.values()) if ready else {}
        if ready and self._wants_compiling and not self.is_compiled and not self._double_backwards:
            self._function, self.is_compiled = compile_blocks(self._plain, self.settings.compiled), True  # type: ignore[assignment]
            self._seen.clear()
            ready, self._warm_ups = False, 0
        self._settled = ready
        return ready

    def _warm_up(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._warm_ups += 1
        if self.is_compiled or not self._wants_compiling:
            self.settings.before_warm_up()
        before = [(each.data_ptr(), version(each)) for each in inputs]
        outputs = self._run(inputs)
        self._written = [
            at for at in self._state if version(inputs[at]) != before[at][1] and inputs[at].is_floating_point()
        ]
        self._differentiable = torch.is_grad_enabled() and any(output.requires_grad for output in outputs)
        moved = any(each.data_ptr() != address for each, (address, _) in zip(inputs, before, strict=True))
        if self.settings.recorder and (moved or set(map(storage_id, inputs)) & set(map(storage_id, outputs))):
            self._give_up(
                NotReplayable("it rebinds a tensor's .data" if moved else "it returns a view of an input or a weight")
            )
            return outputs
        # So that each hook hears only of gradients from outside the graph. Inductor may have saved any output.
        apart = Tensor.clone if self.is_compiled else _Alias.apply
        outputs = [apart(output) if output.requires_grad and len(outputs) > 1 else output for output in outputs]
        for at, output in enumerate(outputs):
            if output.requires_grad and output.grad_fn:
                output.grad_fn.register_prehook(partial(self._hear, at))
        return outputs

    def _hear(self, at: int, gradients: Any) -> None:
        if any(each is not None for each in gradients):
            self._seen[backward_id()].add(at)
        if torch.is_grad_enabled():
            self.note_backward((), twice=True)

    def note_backward(self, pattern: Pattern, twice: bool) -> None:
        """Of a kind that no graph was captured for."""
        self._double_backwards += twice
        if twice and 4 * self._double_backwards > self.runs:
            self._give_up(NotReplayable("its gradients are differentiated in turn (create_graph=True)"))
        elif not twice and (pattern not in self._patterns) and not (self.is_compiled and self._patterns):
            self._patterns[pattern] = None
            self._captures.clear()

    def stop_lending(self) -> None:
        """The user keeps gradients, so from now on they are copied out. The memory that holds those is left to them."""
        self.lends_gradients = False
        self._slots.clear()
        self._captures.clear()

    def recompute(self, inputs: Sequence[Tensor], twice_differentiable: bool) -> Sequence[Tensor]:
        if twice_differentiable or not self.is_compiled:
            return self._plain(*inputs)
        copies = self.settings.copies
        narrowed = {at: inputs[at].to(copies.dtype) for at in self._stand_ins if copies}
        return self._function(*(narrowed.get(at, each) for at, each in enumerate(inputs)))

    def _captured(self, inputs: Sequence[Tensor]) -> Captured | None:
        slot = next((each for each in self._slots if each.is_free), None)
        if slot is None and len(self._slots) >= MAX_SLOTS:
            return None
        if slot and (captured := self._captures.get(slot)):
            addresses = [inputs[at].data_ptr() for at in captured.roles.in_place]
            if addresses == captured.addresses:
                return captured
            self._moves.update(
                at
                for at, old, new in zip(captured.roles.in_place, captured.addresses, addresses, strict=True)
                if old != new
            )
        try:
            return self._capture(inputs, slot)
        except _NotYet:
            return None
        except Exception as error:
            self._give_up(error)
            return None

    def _capture(self, inputs: Sequence[Tensor], slot: Slot | None) -> Captured:
        recorder = self.settings.recorder
        assert recorder is not None
        self._capture_count += 1
        if self._capture_count > _MAX_CAPTURES:
            raise NotReplayable("its tensors keep moving in memory")
        if slot is None:
            self._slots.append(slot := Slot(recorder))
        self._captures = {
            each: captured for each, captured in self._captures.items() if each in self._slots and each is not slot
        }
        # A tensor that has moved twice, as one whose .data is rebound on every step does, is copied in from then on.
        in_place = [at for at in self._state if self._moves[at] < 2]
        stand_ins = [at for at in self._stand_ins if self._moves[at] < 2]
        if stand_ins != self._stand_ins:
            self._stand_ins, self._settled, self._warm_ups = stand_ins, False, 0
            raise _NotYet
        roles = Roles(in_place, stand_ins, self._narrowed_data, self._state, self._written)
        patterns = list(self._patterns)[: 1 if self.is_compiled else None]
        with recorder.leaving_room():
            captured = Captured(self._function, inputs, roles, patterns, slot, self.settings)
        self._captures[slot] = captured
        return captured

    def release(self) -> None:
        self._captures.clear()

    def disown(self) -> None:
        self.settings.disown()
        self._give_up = lambda error: None


class _Alias(torch.autograd.Function):
    """The same memory behind a node of its own, which, unlike a view's, survives an edit in place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _NotYet(Exception):
    """The graph has changed, and needs another warm-up."""
