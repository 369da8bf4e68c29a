"""A few real steps in one mode, from the state, batches and random seeds of another trial."""

import copy
import random
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from harness.internals.trainer import Step, intercept_step, repeat_step
from harness.numerics.sites import Site, Sites
from harness.optim.casting import named_root
from harness.optim.scaler import COLLAPSED_SCALE
from harness.scoped import Scoped

Tensors = dict[str, Tensor]


class Trial(Scoped):
    """Each step is rehearsed until a dynamic loss scale has settled, so that none is skipped.

    Attributes:
        gradients: Of the first step, when the weights are still the same in every trial.
        update: What all the steps together did to the weights.
        stopped_by: "loss" or "gradients", if those were not finite at any scale.
    """

    def __init__(self, steps: int, reference: "Trial | None" = None, seed: int = 0) -> None:
        super().__init__()
        self.steps, self.reference, self.seed = steps, reference, seed
        self.batches: list[Any] = reference.batches if reference else []
        self.losses: list[float] = []
        self.sites: list[Site] = []
        self.gradients: Tensors = {}
        self.update: Tensors = {}
        self.start: dict[str, Any] = {}
        self.stopped_by: str | None = None
        self.taken, self._recording = 0, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer, self._module, self._precision = trainer, pl_module, trainer.precision_plugin
        if self.reference:
            pl_module.load_state_dict(self.reference.start)
        self.start = _state(pl_module)
        self._first = self._weights()
        self.undo.callback(intercept_step(trainer, self._step))

    def _weights(self) -> Tensors:
        return {name: _kept(param) for name, param in named_root(self._module).named_parameters()}

    def _step(self, step: Step, batch: Any) -> dict[str, Any]:
        if self.stopped_by or self.taken == self.steps:
            return {}
        if not self.reference:
            self.batches.append(copy.deepcopy(batch))
        self.stopped_by = self._settle()
        if self.stopped_by:
            self._trainer.should_stop = True
            return {}
        self._recording = True
        output = step(self._begin())
        self._recording, self.taken = False, self.taken + 1
        self._trainer.should_stop = self.taken == self.steps
        return output

    def _begin(self) -> Any:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(self.seed + self.taken)
        return self._precision.convert_input(copy.deepcopy(self.batches[self.taken]))

    def _settle(self) -> str | None:
        scaler, sites = self._precision.rule.scaler, Sites(self._module)  # type: ignore[attr-defined]
        with sites.following_layers(), self._precision.around_steps(sites.in_forward):  # type: ignore[attr-defined]
            fault = self._rehearse()
        while fault == "gradients" and scaler.dynamic and scaler.scale > 2 * COLLAPSED_SCALE:
            scaler.scale /= 2
            fault = self._rehearse()
        if fault == "gradients":
            with sites.in_backward():
                self._rehearse()
        self.sites += sites.found
        return fault

    def _rehearse(self) -> str | None:
        """Runs the step without its update, and leaves no trace."""
        rule, state = self._precision.rule, _state(self._module)  # type: ignore[attr-defined]
        with ExitStack() as stack:
            stack.enter_context(rule.without_updates())
            stack.enter_context(rule.counters.preserved())
            before = rule.counters.read().skipped_steps
            repeat_step(self._trainer, self._begin())
            reading = rule.counters.read()
        self._module.zero_grad()
        self._module.load_state_dict(state)
        return "loss" if reading.bad_losses_in_a_row else "gradients" if reading.skipped_steps > before else None

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self.losses += [loss.sum().item()] if self._recording else []

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recording and not self.taken:
            named = named_root(pl_module).named_parameters()
            self.gradients |= {name: _kept(param.grad) for name, param in named if param.grad is not None}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.update = {name: now - self._first[name] for name, now in self._weights().items() if name in self._first}
        del self._trainer, self._module, self._precision, self._first
        if self.reference:
            self.start = {}


def _kept(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).to("cpu", torch.float32, copy=True)


def _state(module: LightningModule) -> dict[str, Any]:
    state = module.state_dict()
    state.update({key: value.to("cpu", copy=True) for key, value in state.items() if isinstance(value, Tensor)})
    return state
