"""Replaying a batch's whole step as one CUDA graph, where all of the step's Python is ours."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from harness.graphs.budget import Budget
from harness.graphs.networks import Networks
from harness.graphs.obstacles import NotReplayable
from harness.graphs.recorder import Pool, Replay
from harness.internals.pytorch import LayerState
from harness.internals.trainer import Step, count_steps, logs_this_step
from harness.optim.casting import map_tensors
from harness.precision.plugin import ModePrecision
from harness.step.held_logs import HeldLogs
from harness.user_code import file_of, is_in

_MAX_SHAPES = 8
_MAX_FRUITLESS_CHANGES = 8


@dataclass
class _Graph:
    replay: Replay
    inputs: list[Tensor]
    output: dict[str, Any]
    logs: HeldLogs
    steps: int
    gradients: list[tuple[nn.Parameter, Tensor | None]]


class WholeStep:
    """Stands in for Lightning's step. Each batch shape's first steps train eagerly, so the warm-up adds no updates.

    Args:
        traced: Compiles the loss, or has working copies stand in, inside the graph.
        give_up: Is told of an error that ends replay.
    """

    def __init__(
        self,
        trainer: Trainer,
        precision: ModePrecision,
        budget: Budget,
        traced: Networks | None,
        give_up: Callable[[BaseException], None],
    ) -> None:
        self.trainer, self.module, self.precision = trainer, trainer.lightning_module, precision
        self.budget, self.recorder, self.traced, self._give_up = budget, budget.recorder, traced, give_up
        budget.holders.append(self._drop_graphs)
        self.replays = self._fruitless_changes = 0
        self.running = self.owns_batches = False
        self._pool = Pool()
        self._graphs: dict[Hashable, _Graph] = {}
        self._eager_steps: dict[Hashable, int] = {}
        self._state: list[Any] = []
        self._layers = LayerState([])
        self._suitable, self._unchecked = False, True

    @property
    def hopeful(self) -> bool:
        return self._suitable and not self._unchecked

    def interrupt(self) -> None:
        """Other code has run, and may have changed anything."""
        self._unchecked = True

    def _drop_graphs(self) -> None:
        self._graphs.clear()
        self._pool = Pool()

    def release(self) -> None:
        self._drop_graphs()
        self._eager_steps.clear()

    def stop(self) -> None:
        self.release()
        self._fruitless_changes, self._suitable = _MAX_FRUITLESS_CHANGES, False

    def __call__(self, step: Step, batch: Any) -> dict[str, Any] | None:
        """None if this step is not one to replay whole."""
        if (output := self._step(step, batch)) is None and self._graphs:
            self.budget.before_eager_call()
        return output

    def _step(self, step: Step, batch: Any) -> dict[str, Any] | None:
        precision, inputs = self.precision, _tensors(batch, self.recorder.device)
        if self._fruitless_changes >= _MAX_FRUITLESS_CHANGES or inputs is None:
            return None
        if precision.gradients_watched or self.trainer.accumulate_grad_batches > 1:
            self.interrupt()
            return None
        if self._unchecked or precision.observers.between_steps:
            self._check()
        key = tuple((each.shape, each.dtype) for each in inputs)
        if not self._suitable or (key not in self._eager_steps and len(self._eager_steps) >= _MAX_SHAPES):
            self.interrupt()
            return None
        graph = self._graphs.get(key)
        if graph is None:
            # The first shape is also traced and compiled.
            due = self._eager_steps.setdefault(key, 5 if self.traced and not self._eager_steps else 3)
            self._eager_steps[key] = max(0, due - 1)
            if due or not self.budget.may_capture:
                return self._eager(step, batch)
            if (graph := self._capture(step, batch)) is None:
                return None
            self._graphs[key] = graph
        return self._replay(graph, inputs)

    def _check(self) -> None:
        """Starts over if anything that a graph holds has changed."""
        state = self._read_state()
        if self._unchecked and self.precision.copies:
            self.precision.copies.refresh()
        self._unchecked = False
        if len(state) != len(self._state) or not all(map(_same, state, self._state)) or not self._layers.holds():
            self.release()
            layers = list(self.module.wrapped_network.modules())  # type: ignore[union-attr]
            self._state, self._layers = state, LayerState(layers)
            self._fruitless_changes += 1
            # Someone may have put a layer of their own into the network.
            known = all(is_in(file_of(type(each)), "torch", "torchvision") for each in layers)
            on_device = all(stepper.route != "host" for stepper in self.precision.rule.steppers)
            self._suitable = known and on_device and not self._layers.hooked

    def _read_state(self) -> list[Any]:
        rule = self.precision.rule
        public = [value for name, value in vars(self.module).items() if name[0] != "_"]
        optimizers = [(id(each), each.route, each.settings(), len(each.parameters)) for each in rule.steppers]
        summary = (optimizers, self.precision.observers, self.trainer.gradient_clip_val, rule.key())
        return [summary, *public, self.module.wrapped_network]

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        precision = self.precision
        by_kernel = all(stepper.route == "one pass" for stepper in precision.rule.steppers)
        alone = precision.copies and by_kernel and not precision.observers.between_steps
        with ExitStack() as stack:
            stack.enter_context(precision.copies.kept_current() if alone and precision.copies else nullcontext())
            stack.enter_context(self.traced.replaying(training=True) if self.traced else nullcontext())
            stack.callback(setattr, self, "running", False)
            self.running = True
            yield

    def _eager(self, step: Step, batch: Any) -> dict[str, Any]:
        self.budget.before_eager_call()
        with self._stepping():
            output = step(batch)
        if not self.precision.observers.between_steps:
            self.module.zero_grad()  # otherwise they would be held through the next forward pass
        return output

    def _capture(self, step: Step, batch: Any) -> _Graph | None:
        self.module.zero_grad()
        gc.collect()  # an earlier step's autograd nodes would tie the capture to that step's stream
        static = batch if self.owns_batches else map_tensors(Tensor.clone, batch)
        for stepper in self.precision.rule.steppers:
            stepper.publish_learning_rates()
        logs, before = HeldLogs(self.module), self.trainer.global_step
        try:
            with self.budget.capturing(self, whole_step=True), self._stepping(), logs.holding():
                replay, output = self.recorder.capture(lambda: step(static), self._pool)
        except (RuntimeError, NotReplayable) as error:
            self.stop()
            self._give_up(error)
            return None
        finally:
            steps = self.trainer.global_step - before
            count_steps(self.trainer, -steps)
            gradients = [(param, param.grad) for param in self.module.parameters()]
            self.module.zero_grad()
        kept = gradients if self.precision.observers.between_steps else []
        return _Graph(replay, _tensors(static, self.recorder.device) or [], output, logs, steps, kept)

    def _replay(self, graph: _Graph, inputs: list[Tensor]) -> dict[str, Any]:
        trainer = self.trainer
        for static, value in zip(graph.inputs, inputs, strict=True):
            if static is not value:
                static.copy_(value)
        for stepper in self.precision.rule.steppers:
            stepper.publish_learning_rates()
        graph.replay()
        for param, gradient in graph.gradients:
            param.grad = gradient
        self.replays, self._fruitless_changes = self.replays + 1, 0
        count_steps(trainer, graph.steps)
        watched, monitored = self.precision.observers.between_steps, self.precision.observers.monitored
        last = trainer.is_last_batch or trainer.global_step == trainer.max_steps
        if watched or last or logs_this_step(trainer) or monitored is None or monitored & graph.logs.tags:
            with trainer.strategy.no_waits.logging():  # type: ignore[attr-defined]
                graph.logs.repeat()
        return map_tensors(Tensor.clone, graph.output) if watched else graph.output


def _tensors(batch: Any, device: torch.device) -> list[Tensor] | None:
    """Those of a batch that holds nothing else."""
    flat = isinstance(batch, tuple | list) and all(isinstance(each, Tensor) and each.device == device for each in batch)
    return list(batch) if flat else None


def _same(new: Any, old: Any) -> bool:
    return new is old or (type(new) in (int, tuple) and type(old) is type(new) and new == old)
