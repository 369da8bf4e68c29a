"""Replaying a batch's whole step as one CUDA graph, inside `Trainer.fit`."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from harness.graphs import guards
from harness.graphs.guards import NotCapturable
from harness.graphs.recording import Recording, leaves, snapshot
from harness.internals.trainer import Step, accumulating, batches_begun, count_steps, logs_this_step
from harness.notices import notice
from harness.optim.rule import UpdateRule

WARMUP_STEPS = 3
MAX_SHAPES = 8
MAX_CHANGES_IN_A_ROW = 4


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    output: dict[str, Any]
    recording: Recording
    steps: int
    postponed: list[Callable[[], None]]
    gradients: list[tuple[Tensor, Tensor | None]]
    # The graph may add to gradients from before its capture, so their memory must not be reused.
    earlier_gradients: list[Tensor | None]


@dataclass
class _Variant:
    """One batch shape, at one place in the accumulation of gradients."""

    eager_steps_due: int = WARMUP_STEPS
    captured: _Graph | None = None
    current: bool = False
    checked: bool = False
    metric_results: dict[int, Any] = field(default_factory=dict)


class GraphedStep:
    """Stands in for Lightning's step. Each variant's first batches train eagerly, then it is captured and replayed.

    The whole fit must run on one stream other than the default.

    Args:
        guarded: The step holds a user's code. Check each graph against an eager step, and capture anew every epoch.
        insist: Stop if graphs cannot serve, instead of going on eagerly with a notice.
        owns_batches: A batch may be kept as the graph's input, instead of being copied.
    """

    def __init__(self, trainer: Trainer, rule: UpdateRule, guarded: bool, insist: bool, owns_batches: bool) -> None:
        self.trainer, self.module, self.rule = trainer, trainer.lightning_module, rule
        self.guarded, self.insist, self.owns_batches = guarded, insist, owns_batches
        self.replays = 0
        self.enabled = True
        # An optimizer that cannot be captured runs eagerly, after the replay.
        self.postpones = not all(stepper.decides_on_device for stepper in rule.steppers.values())
        self._ends_with_update = self.module.automatic_optimization or hasattr(self.module, "training_loss")
        self._variants: dict[tuple, _Variant] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._params: list[Tensor] = list(self.module.parameters())
        self._sums: dict[Tensor, Tensor] = {}
        self._frozen: dict[str, Any] = {}
        self._changes_in_a_row = 0
        self._epoch = trainer.current_epoch

    def __call__(self, step: Step, batch: Any) -> dict[str, Any]:
        if not self.enabled:
            return step(batch)
        first = last = True
        if self.trainer.accumulate_grad_batches > 1:
            first = (batches_begun(self.trainer) - 1) % self.trainer.accumulate_grad_batches == 0
            last = not accumulating(self.trainer)
            step = self._summing_in_place(step, first, last)
        inputs = leaves(batch)
        try:
            variant = self._variant(inputs, first, last)
        except NotCapturable as error:
            if self.insist:
                raise
            notice(f"CUDA graphs are off from step {self.trainer.global_step}: {error.reason}.")
            self.enabled = False
            return step(batch)
        if variant.eager_steps_due:
            variant.eager_steps_due -= 1
            return self._eager(step, batch, variant)[0]
        if not variant.current:
            variant.captured, variant.current = self._capture(step, batch, variant, first), True
        elif self.guarded and not variant.checked:
            return self._check(step, batch, variant, first)
        graph = variant.captured
        assert graph is not None
        self._replay(graph, inputs)
        self.replays += 1
        count_steps(self.trainer, graph.steps)
        if self.guarded or logs_this_step(self.trainer):  # the built-in modules log nothing that spans steps
            graph.recording.repeat()
        return snapshot(graph.output) if self.guarded else graph.output

    def release(self) -> None:
        """Frees the graphs' memory."""
        self._variants.clear()
        self._sums.clear()

    def _variant(self, inputs: list[Any], first: bool, last: bool) -> _Variant:
        if self.guarded:
            self._notice_changes()
        shapes = tuple(
            (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) and leaf.is_cuda else repr(leaf) for leaf in inputs
        )
        key = (shapes, first, last)
        if key not in self._variants:
            known = {key[0] for key in self._variants}
            if shapes not in known and len(known) == MAX_SHAPES:
                raise NotCapturable(_describe_change(next(iter(known)), shapes))
            self._variants[key] = _Variant()
        return self._variants[key]

    def _notice_changes(self) -> None:
        """Captures anew when a Python value that the graphs hold has changed, or may have."""
        frozen = guards.attributes(self.module) | ({} if self.postpones else guards.hyperparameters(self.rule))
        changed = guards.first_change(self._frozen, frozen) if self._frozen else None
        if changed and changed.startswith("the optimizer") and self._ends_with_update:
            self.postpones, frozen = True, guards.attributes(self.module)
        if self.postpones and not self._ends_with_update:
            raise NotCapturable("under manual optimization, every optimizer must be SGD, Adam, AdamW or FusedAdam")
        self._changes_in_a_row = self._changes_in_a_row + 1 if changed else 0
        if self._changes_in_a_row == MAX_CHANGES_IN_A_ROW:
            raise NotCapturable(f"{changed} changes on every step, and a graph would freeze it")
        if changed or (self.guarded and self._epoch != self.trainer.current_epoch):
            for variant in self._variants.values():
                variant.current, variant.eager_steps_due = False, max(1, variant.eager_steps_due)
        self._frozen, self._epoch = frozen, self.trainer.current_epoch

    def _summing_in_place(self, step: Step, first: bool, last: bool) -> Step:
        """Accumulated gradients pass between graphs and eager steps, so they need addresses that never change."""

        def run(batch: Any) -> dict[str, Any]:
            if not first:
                for param in self._params:
                    param.grad = self._sums.get(param)
            output = step(batch)
            for param in self._params if not last else ():
                if param.grad is not None and param.grad is not self._sums.get(param):
                    if param not in self._sums:
                        self._sums[param] = torch.empty_like(param.grad)
                    param.grad = self._sums[param].copy_(param.grad)
            return output

        return run

    def _eager(self, step: Step, batch: Any, variant: _Variant) -> tuple[dict[str, Any], Recording]:
        recording = Recording(self.module)
        with recording.listening():
            output = step(batch)
        variant.metric_results = recording.results
        if not self.guarded and not accumulating(self.trainer):
            self.module.zero_grad()  # otherwise they would be held through the next forward pass
        return output, recording

    def _capture(self, step: Step, batch: Any, variant: _Variant, first: bool) -> _Graph:
        """Runs the step's Python once, recording its kernels. Nothing happens on the device until a replay."""
        rule, recording, graph = self.rule, Recording(self.module), torch.cuda.CUDAGraph()
        if first and self._ends_with_update:
            self.module.zero_grad()
        static = batch if self.owns_batches else snapshot(batch)
        earlier_gradients = [param.grad for param in self._params]
        for stepper in rule.steppers.values():
            stepper.publish_learning_rates()
        before, steps_before = guards.host_state(rule), self.trainer.global_step
        postponed: list[Callable[[], None]] = []
        rule.postponed = postponed if self.postpones else None
        try:
            with recording.holding(variant.metric_results), _capturing(graph, self._pool):
                output = step(static)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise guards.explain_failure(error) from error
        finally:
            rule.postponed = None
        steps = self.trainer.global_step - steps_before
        count_steps(self.trainer, -steps)
        if changed := guards.first_change(before, guards.host_state(rule)):
            raise NotCapturable(f"it changes {changed} in Python, which a replay would not do")
        gradients = [(param, param.grad) for param in self._params] if self.guarded or postponed else []
        if not gradients:
            self.module.zero_grad()
        return _Graph(graph, leaves(static), output, recording, steps, postponed, gradients, earlier_gradients)

    def _replay(self, graph: _Graph, inputs: list[Any]) -> None:
        for static, value in zip(graph.inputs, inputs, strict=True):
            if static is not value and isinstance(static, Tensor):
                static.copy_(value)
        for stepper in self.rule.steppers.values():
            stepper.publish_learning_rates()
        graph.graph.replay()
        for param, gradient in graph.gradients:
            param.grad = gradient
        for update in graph.postponed:
            update()

    def _check(self, step: Step, batch: Any, variant: _Variant, first: bool) -> dict[str, Any]:
        """Replays a batch that the graph has not seen, undoes that, and trains on the same batch eagerly."""
        graph = variant.captured
        assert graph is not None
        if not first:
            for param in self._params:
                param.grad = self._sums.get(param)
        state, gradients = guards.DeviceState(self.rule), [param.grad for param in self._params]
        self._replay(graph, leaves(batch))
        replayed = _values(graph.output, graph.recording, graph.steps)
        replayed_move = state.movement()
        state.restore()
        for param, gradient in zip(self._params, gradients, strict=True):
            param.grad = gradient
        steps_before = self.trainer.global_step
        output, recording = self._eager(step, batch, variant)
        eager = _values(output, recording, self.trainer.global_step - steps_before)
        guards.compare_steps(replayed, eager, (replayed_move, state.movement()))
        variant.checked = True
        return output


def _values(output: dict[str, Any], recording: Recording, steps: int) -> dict[str, Any]:
    return {
        "the loss": snapshot(output.get("loss")),
        "the number of optimizer steps": steps,
        **recording.logged_values(),
    }


def _describe_change(old: tuple, new: tuple) -> str:
    for before, after in zip(old, new, strict=False):
        if before != after and isinstance(before, tuple) and isinstance(after, tuple):
            shapes = f"{list(before[0])}, then {list(after[0])}"
            return f"the batches come in more than {MAX_SHAPES} shapes ({shapes}); pad them to a few"
    return "the batches hold changing values that are not GPU tensors; leave those out or make them tensors"


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    torch.cuda.empty_cache()  # the graph has its own pool, so the warm-up's blocks would only sit beside it
    collecting, debug_mode = gc.isenabled(), torch.cuda.get_sync_debug_mode()
    gc.disable()  # freeing an old graph would spoil this capture
    graph.capture_begin(pool, capture_error_mode="thread_local")  # a loader's threads may go on using CUDA
    try:
        # A wait then fails in Python, at its line, before it can spoil the capture.
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        yield
    except BaseException:
        torch.cuda.set_sync_debug_mode(debug_mode)
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            graph.capture_end()
        raise
    else:
        torch.cuda.set_sync_debug_mode(debug_mode)
        graph.capture_end()
    finally:
        if collecting:
            gc.enable()
