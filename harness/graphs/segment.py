"""One trace of a network. It runs eagerly until it has seen how it is used, and is then captured and replayed."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from harness.graphs.captured import Captured, Memory, Pattern, Plan, Run, Slot, as_leaf, with_stand_ins
from harness.graphs.delivery import StandIn
from harness.graphs.obstacles import OFTEN, SCATTERED, NotReplayable, let_go
from harness.graphs.passes import reading
from harness.graphs.passes.blocks import compile_blocks
from harness.graphs.passes.layout import reordered_inputs, use_channels_last
from harness.graphs.passes.recomputation import Regions
from harness.graphs.passes.sizes import Sizes, split_off_sizes, take_sizes_first
from harness.graphs.passes.stems import fold_stems
from harness.graphs.passes.views import split_off_views
from harness.graphs.replayed_call import Call, set_random_state
from harness.graphs.settings import Settings
from harness.internals.autograd import storage_id, version
from harness.internals.pytorch import any_gradient_hooks

MAX_SLOTS = 16
_MAX_MOVES = 24
# Among this many sizes, one is captured only once it has come this often, lest captures slow a long stretch of the run.
_MANY_SIZES, _SIGHTINGS = 100, 3
# How long to wait for a backward pass before concluding that the outputs get none.
_MAX_WARM_UPS = 8


class Segment:
    """Dynamo calls it with every tensor and size that the trace reads, once its guards have passed.

    Args:
        give_up: Is told why it cannot be replayed. The call that finds that out still runs, eagerly.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        settings: Settings,
        memory: Memory,
        give_up: Callable[[BaseException], None],
    ) -> None:
        self.settings, self.memory, self.give_up = settings, memory, give_up
        graph = fx.Graph()  # Dynamo reads its own again, for the order of the inputs
        graph.output(graph.graph_copy(module.graph, {}))
        self._size_places = take_sizes_first(graph)
        self._tensor_places = [at for at in range(len(inputs)) if at not in self._size_places]
        inputs = [inputs[at] for at in self._tensor_places]
        self._compute_sizes = split_off_sizes(graph)
        self._regions = Regions(module, graph, settings.budget.recorder if settings.budget else None)
        self._state = reading.state_inputs(graph, inputs)
        narrowed = reading.narrowed_inputs(graph, inputs, settings.copies.dtype) if settings.copies else []
        wanted = [at for at, each in enumerate(inputs) if each.requires_grad]
        self._weights = [at for at in wanted if type(inputs[at]) is nn.Parameter]
        self._links = wanted, sorted(set(wanted) - set(self._weights))
        self._take_views = split_off_views(graph)
        self._passed = reading.drop_passed_inputs(graph)
        self.inner = reading.inner_results(graph)
        self._as_traced = fx.GraphModule(module, graph).forward
        self._wants_compiling = settings.compile() and not self._size_places
        self.channels_last = settings.channels_last and not self._wants_compiling and use_channels_last(graph)
        # A half copy in another layout than the convolution's would only be copied again.
        reordered = reordered_inputs(graph, inputs)
        self._stand_ins = [at for at in narrowed if isinstance(inputs[at], nn.Parameter) and at not in reordered]
        self._narrowed_data = {
            at: torch.channels_last if at in reordered else torch.preserve_format
            for at in narrowed
            if at not in self._state and not inputs[at].requires_grad and not self._wants_compiling
        }
        uploads = settings.budget and not self._wants_compiling and reading.keep_uploads(module, graph, settings.device)
        # Otherwise a new size is captured at first sight, so that no eager step needs memory beside the graphs.
        self._rehearses_sizes = bool(uploads)
        self._random_starts: dict[Sizes, dict[int, int]] = {}  # of the sizes that have run eagerly
        if self._wants_compiling and settings.device.type == "cuda":
            fold_stems(graph)
        self._rewritten = fx.GraphModule(module, graph)
        self._function: Callable[..., Any] = self._rewritten.forward
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self.is_compiled = self._differentiable = self._settled = self._heard = self._retained = self._failed = False
        self.runs = self.replays = self._warm_ups = self._double_backwards = 0
        self._patterns: dict[Pattern, None] = {}
        self._written: list[int] = []
        self._misses: Counter[Sizes] = Counter()
        self._moves: Counter[int] = Counter()

    def __call__(self, *values: Any) -> Sequence[Any]:
        self.runs += 1
        sizes = tuple(map(values.__getitem__, self._size_places))
        inputs = tuple(map(values.__getitem__, self._tensor_places)) if sizes else values
        outputs = list(self._compute(sizes, inputs))
        for at, source in self._passed.items():
            outputs.insert(at, inputs[source])
        outputs = list(self._take_views.forward(*outputs)) if self._take_views else outputs
        for at, number in self._compute_sizes(sizes).items() if self._compute_sizes else ():
            outputs.insert(at, number)
        return outputs

    def _compute(self, sizes: Sizes, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        budget = self.settings.budget
        unsettled = not self._settled and not self._settle()
        if unsettled or (budget and budget.is_learning) or (sizes and self._must_rehearse(sizes)):
            with self.settings.warming_up():
                outputs = self._warm_up(sizes, inputs)
        elif budget and not budget.recorder.is_capturing() and (captured := self._captured(sizes, inputs)):
            outputs = self._replay(captured, sizes, inputs)
        else:
            outputs = None if self._failed else self._run(sizes, inputs)
        return self._as_traced(*sizes, *inputs) if outputs is None else outputs

    def _must_rehearse(self, sizes: Sizes) -> bool:
        if sizes in self._random_starts or len(self.memory.graphs) >= self.memory.most_graphs:
            return False
        return self._rehearses_sizes or torch.backends.cudnn.benchmark  # it cannot tune in a capture

    def _call(self, sizes: Sizes, inputs: Sequence[Tensor]) -> Call:
        # A hook must see a weight's whole gradient at once, which only autograd can sum.
        unlinked = self.settings.assign_gradients and not any_gradient_hooks(inputs)
        return Call(self, partial(self._run_again, sizes), inputs, self._links[unlinked], self.is_compiled)

    def _replay(self, captured: Captured, sizes: Sizes, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        call = self._call(sizes, inputs) if self._differentiable else None
        try:
            outputs = captured.forward(inputs)
        except torch.OutOfMemoryError as error:
            del captured
            self._fail(error)
            return None
        self.replays += 1
        if call is None:
            return outputs
        call.lease, call.backups = captured.slot.lease(captured), captured.backups
        return call.hand_out(outputs, captured.constant_outputs)

    def _run(self, sizes: Sizes, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if (budget := self.settings.budget) and not budget.recorder.is_capturing():
            budget.before_eager_call()
            if not self.is_compiled:  # in no more memory than stock needs
                return self._as_traced(*sizes, *inputs)
        used = list(inputs)
        if self._stand_ins:
            params = [inputs[at] for at in self._stand_ins]
            for at, copy in zip(self._stand_ins, StandIn.apply(self.settings, *params), strict=True):
                used[at] = copy
        return self._function(*sizes, *used)

    def _run_again(self, sizes: Sizes, plainly: bool, *inputs: Tensor) -> Sequence[Tensor]:
        if plainly or not self.is_compiled:
            return self._as_traced(*sizes, *inputs)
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

    def _warm_up(self, sizes: Sizes, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Runs what a capture would record. If that fails, it is as if it had not run."""
        settings, call = self.settings, self._call(sizes, inputs)
        self._warm_ups += 1
        if settings.budget:
            settings.budget.before_eager_call()
        if self.is_compiled or not self._wants_compiling:
            settings.before_warm_up()
        backups: dict[int, Tensor] = {}
        run: Any
        try:
            leaves = [as_leaf(each, each.detach()) if each.requires_grad else each for each in inputs]
            before = [(each.data_ptr(), version(each)) for each in leaves]
            with torch.no_grad():
                unlearnt = (at for at, each in enumerate(inputs) if not isinstance(each, nn.Parameter))
                backups = {at: inputs[at].clone() for at in unlearnt if not inputs[at].requires_grad}
            self._regions.begin()
            run = Run(partial(self._function, *sizes), with_stand_ins(leaves, inputs, self._stand_ins, settings))
            if any(each.data_ptr() != address for each, (address, _) in zip(leaves, before, strict=True)):
                raise NotReplayable("it rebinds a tensor's .data")
            if not set(map(storage_id, leaves)).isdisjoint(map(storage_id, run.outputs)):
                raise NotReplayable("it returns a view of an input or a weight")
        except Exception as error:
            run = None
            if isinstance(error, torch.OutOfMemoryError):
                let_go(error)
            for at, backup in backups.items():
                if not backup.equal(inputs[at]):
                    inputs[at].data.copy_(backup)
            set_random_state(settings.device, call.random_state)
            self.is_compiled = False
            self._fail(error)
            return None
        self._random_starts[sizes] = starts = dict(self._regions.starts)
        self._rehearses_sizes |= bool(starts)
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
            self._drop_graphs()

    def _captured(self, sizes: Sizes, inputs: Sequence[Tensor]) -> Captured | None:
        memory, budget = self.memory, self.settings.budget
        slot = next((each for each in memory.slots if each.is_free), None)
        if captured := memory.graphs.get((self, slot, sizes)):
            in_place = captured.plan.in_place
            addresses = list(map(Tensor.data_ptr, map(inputs.__getitem__, in_place)))
            if addresses == captured.addresses:
                return captured
            moved = zip(in_place, captured.addresses, addresses, strict=True)
            self._moves.update([-1, *(at for at, old, new in moved if old != new)])
            del captured
            self._drop_graphs()
        if (slot is None and len(memory.slots) >= MAX_SLOTS) or len(memory.graphs) >= memory.most_graphs:
            memory.exceeded = SCATTERED if slot else OFTEN
            return None
        self._misses[sizes] += 1
        rare = len(self._misses) > _MANY_SIZES and self._misses[sizes] < _SIGHTINGS
        if rare or not (budget and budget.may_capture):
            return None
        try:
            return self._capture(sizes, inputs, slot or memory.add_slot())
        except torch.OutOfMemoryError as error:
            del slot  # so that its pool can go
            let_go(error)
            if not budget.try_again():
                self._fail(error)
        except Exception as error:
            if sizes in self._random_starts:
                self._fail(error)
            self._rehearses_sizes = True  # some library has to see a size once
        return None

    def _capture(self, sizes: Sizes, inputs: Sequence[Tensor], slot: Slot) -> Captured | None:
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
        worth_memory = self.is_compiled or (bool(stand_ins) and settings.narrow_gradients())
        homes, adds = self.memory.homes, self.memory.adds
        uncopied = worth_memory and slot is self.memory.slots[0] and not sizes and not adds
        apart = uncopied or self._retained or len(patterns) > 1
        weights = [inputs[at] for at in self._weights if inputs[at] not in homes.of]
        if weights and patterns and not uncopied:
            settings.budget.free_cache()
            with settings.growing():
                homes.provide(weights, settings.assign_gradients)
            settings.budget.recorder.free_cache()
        regions = self._regions
        regions.starts = dict(self._random_starts.get(sizes, {}))
        regions.rewinder = rewinder = settings.budget.recorder.rewinder(regions.starts) if regions.starts else None
        roles = in_place, stand_ins, self._narrowed_data, self._state, self._written
        plan = Plan(*roles, patterns, adds, apart, uncopied, rewinder)
        captured = Captured(partial(self._function, *sizes), inputs, plan, slot, homes, settings)
        self.memory.graphs[self, slot, sizes] = captured
        return captured

    def _drop_graphs(self) -> None:
        self.memory.graphs = {key: each for key, each in self.memory.graphs.items() if key[0] is not self}

    def disown(self) -> None:
        self.settings.disown()
        self.give_up = lambda error: None
