"""One trace of a network. It runs eagerly until it has seen how it is used, and is then captured and replayed."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from harness.graphs import reading
from harness.graphs.captured import Captured, Pattern, Plan, Run, Slot, as_leaf, with_stand_ins
from harness.graphs.delivery import Homes, StandIn
from harness.graphs.obstacles import NotReplayable
from harness.graphs.passes.blocks import compile_blocks
from harness.graphs.passes.layout import reordered_inputs, use_channels_last
from harness.graphs.passes.stems import fold_stems
from harness.graphs.passes.views import split_off_views
from harness.graphs.replayed_call import Call, set_random_state
from harness.graphs.settings import Settings
from harness.internals.autograd import storage_id, version
from harness.internals.pytorch import any_gradient_hooks

MAX_SLOTS = 16
_MAX_MOVES = 24
# How long to wait for a backward pass before concluding that the outputs get none.
_MAX_WARM_UPS = 8


class Segment:
    """Dynamo calls it with every tensor that the trace reads, once its guards have passed.

    Args:
        slots: Shared by the network's traces, as are the `homes` of its gradients.
        give_up: Is told why it cannot be replayed. The call that finds that out still runs, eagerly.
        release: Drops all of the network's graphs.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        settings: Settings,
        slots: list[Slot],
        homes: Homes,
        give_up: Callable[[BaseException], None],
        release: Callable[[], None],
    ) -> None:
        self.settings, self._slots, self.homes, self.give_up, self.release = settings, slots, homes, give_up, release
        graph = module.graph
        self._state = reading.state_inputs(graph, inputs)
        narrowed = reading.narrowed_inputs(graph, inputs, settings.copies.dtype) if settings.copies else []
        wanted = [at for at, each in enumerate(inputs) if each.requires_grad]
        self._weights = [at for at in wanted if type(inputs[at]) is nn.Parameter]
        self._links = wanted, sorted(set(wanted) - set(self._weights))
        self._take_views = split_off_views(graph)
        self._passed = reading.drop_passed_inputs(graph)
        self.inner = reading.inner_results(graph)
        self._as_traced = fx.GraphModule(module, graph).forward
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
        if settings.budget and not self._wants_compiling:
            reading.keep_uploads(graph, settings.device)
        if self._wants_compiling and settings.device.type == "cuda":
            fold_stems(graph)
        self._rewritten = fx.GraphModule(module, graph)
        self._function: Callable[..., Any] = self._rewritten.forward
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self.is_compiled = self._differentiable = self._settled = self._heard = self._retained = self._failed = False
        self.runs = self.replays = self._warm_ups = self._double_backwards = 0
        self._patterns: dict[Pattern, None] = {}
        self._written: list[int] = []
        self._moves: Counter[int] = Counter()
        self._captures: dict[Slot, Captured] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        self.runs += 1
        outputs = list(self._compute(inputs))
        for at, source in self._passed.items():
            outputs.insert(at, inputs[source])
        return self._take_views.forward(*outputs) if self._take_views else outputs

    def _compute(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        budget = self.settings.budget
        if not self._settled and not self._settle():
            outputs = self._warm_up(inputs)
        elif budget and not budget.recorder.is_capturing() and (captured := self._captured(inputs)):
            outputs = self._replay(captured, inputs)
        else:
            outputs = None if self._failed else self._run(inputs)
        return self._as_traced(*inputs) if outputs is None else outputs

    def _call(self, inputs: Sequence[Tensor]) -> Call:
        # A hook must see a weight's whole gradient at once, which only autograd can sum.
        unlinked = self.settings.assign_gradients and not any_gradient_hooks(inputs)
        return Call(self, self._run_again, inputs, self._links[unlinked], self.is_compiled)

    def _replay(self, captured: Captured, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        call = self._call(inputs) if self._differentiable else None
        try:
            outputs = captured.forward(inputs)
        except torch.OutOfMemoryError as error:
            del captured
            return self._fail(error)
        self.replays += 1
        if call is None:
            return outputs
        call.captured, call.lease, call.backups = captured, captured.slot.lease(), captured.backups
        return call.hand_out(outputs, captured.constant_outputs)

    def _run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if (budget := self.settings.budget) and not budget.recorder.is_capturing():
            budget.before_eager_call()
            if not self.is_compiled:  # in no more memory than stock needs
                return self._as_traced(*inputs)
        used = list(inputs)
        if self._stand_ins:
            params = [inputs[at] for at in self._stand_ins]
            for at, copy in zip(self._stand_ins, StandIn.apply(self.settings, *params), strict=True):
                used[at] = copy
        return self._function(*used)

    def _run_again(self, plainly: bool, *inputs: Tensor) -> Sequence[Tensor]:
        if plainly or not self.is_compiled:
            return self._as_traced(*inputs)
        copies = self.settings.copies
        narrowed = {at: inputs[at].to(copies.dtype) for at in self._stand_ins if copies}
        return self._function(*(narrowed.get(at, each) for at, each in enumerate(inputs)))

    def _fail(self, error: BaseException) -> None:
        self._failed = True
        self.give_up(error)

    def _settle(self) -> bool:
        """Whether the warm-up is over. Compiled code needs one of its own, after one that shows it to be safe."""
        ready = bool(self._warm_ups) and (not self._differentiable or self._heard or self._warm_ups >= _MAX_WARM_UPS)
        if ready and self._wants_compiling and not self.is_compiled and not self._double_backwards:
            self._function, self.is_compiled = compile_blocks(self._rewritten, self.settings.compiled), True
            ready, self._heard, self._warm_ups = False, False, 0
        self._settled = ready
        return ready

    def _warm_up(self, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Runs what a capture would record. If that fails, it is as if it had not run."""
        settings, call = self.settings, self._call(inputs)
        self._warm_ups += 1
        if settings.budget:
            settings.budget.before_eager_call()
        if self.is_compiled or not self._wants_compiling:
            settings.before_warm_up()
        backups: dict[int, Tensor] = {}
        try:
            leaves = [as_leaf(each, each.detach()) if each.requires_grad else each for each in inputs]
            before = [(each.data_ptr(), version(each)) for each in leaves]
            with torch.no_grad():
                unlearnt = (at for at, each in enumerate(inputs) if not isinstance(each, nn.Parameter))
                backups = {at: inputs[at].clone() for at in unlearnt if not inputs[at].requires_grad}
            run = Run(self._function, with_stand_ins(leaves, inputs, self._stand_ins, settings))
            if any(each.data_ptr() != address for each, (address, _) in zip(leaves, before, strict=True)):
                raise NotReplayable("it rebinds a tensor's .data")
            if not set(map(storage_id, leaves)).isdisjoint(map(storage_id, run.outputs)):
                raise NotReplayable("it returns a view of an input or a weight")
        except Exception as error:
            run = None  # type: ignore[assignment]
            for at, backup in backups.items():
                if not backup.equal(inputs[at]):
                    inputs[at].data.copy_(backup)
            set_random_state(settings.device, call.random_state)
            self.is_compiled = False
            return self._fail(error)
        changed = (at for at in self._state if version(leaves[at]) != before[at][1] and leaves[at].is_floating_point())
        self._written = list(changed)
        outputs, self._differentiable = run.outputs, bool(run.edges)
        if not run.edges:
            return outputs
        del run.outputs
        call.run, call.backups = run, {at: backups[at] for at in self._written if at in backups}
        # Inductor may have saved any output.
        outputs = [each.clone() for each in outputs] if self.is_compiled else outputs
        return call.hand_out(outputs, [at for at in range(len(outputs)) if at not in run.edges])

    def note_backward(self, pattern: Pattern, twice: bool, retained: bool) -> None:
        self._heard, self._double_backwards = True, self._double_backwards + twice
        if twice:
            if 4 * self._double_backwards > self.runs:
                self.give_up(NotReplayable("its gradients are differentiated in turn (create_graph=True)"))
        elif not (self.is_compiled and self._patterns) and (pattern not in self._patterns or retained > self._retained):
            self._patterns[pattern], self._retained = None, self._retained or retained
            self._captures.clear()

    def _captured(self, inputs: Sequence[Tensor]) -> Captured | None:
        slot = next((each for each in self._slots if each.is_free), None)
        if slot and (captured := self._captures.get(slot)):
            in_place = captured.plan.in_place
            addresses = list(map(Tensor.data_ptr, map(inputs.__getitem__, in_place)))
            if addresses == captured.addresses:
                return captured
            moved = zip(in_place, captured.addresses, addresses, strict=True)
            self._moves.update([-1, *(at for at, old, new in moved if old != new)])
            del self._captures[slot], captured
        budget = self.settings.budget
        if (slot is None and len(self._slots) >= MAX_SLOTS) or not (budget and budget.may_capture):
            return None
        if slot is None:
            self._slots.append(slot := Slot())
        try:
            return self._capture(inputs, slot)
        except Exception as error:
            return self._fail(error)

    def _capture(self, inputs: Sequence[Tensor], slot: Slot) -> Captured | None:
        settings = self.settings
        assert settings.budget is not None
        if self._moves[-1] > _MAX_MOVES:
            raise NotReplayable("its tensors keep moving in memory")
        # A tensor that has moved twice, as one whose .data is rebound on every step does, is copied in from then on.
        in_place = [at for at in self._state if self._moves[at] < 2]
        stand_ins = [at for at in self._stand_ins if self._moves[at] < 2]
        if stand_ins != self._stand_ins:  # the graph has changed, and needs another warm-up
            self._stand_ins, self._settled, self._warm_ups = stand_ins, False, 0
            return None
        patterns = list(self._patterns)[: 1 if self.is_compiled else None]
        uncopied = slot is self._slots[0] and (self.is_compiled or (bool(stand_ins) and settings.narrow_gradients()))
        apart = uncopied or self._retained or len(patterns) > 1
        weights = [inputs[at] for at in self._weights if inputs[at] not in self.homes.of]
        if weights and patterns and not uncopied:
            settings.budget.free_cache()
            self.homes.provide(weights, settings.assign_gradients)
            settings.budget.free_cache(again=True)
        plan = Plan(in_place, stand_ins, self._narrowed_data, self._state, self._written, patterns, apart, uncopied)
        self._captures[slot] = captured = Captured(self._function, inputs, plan, slot, self.homes, settings)
        return captured

    def drop_graphs(self) -> None:
        self._captures.clear()

    def disown(self) -> None:
        self.settings.disown()
        self.give_up, self.release = lambda error: None, lambda: None
