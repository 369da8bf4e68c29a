"""A few real steps in one mode, and whether they are further from fp32's than rounding explains."""

import copy
import math
import random
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from harness.internals.patching import wrap
from harness.internals.trainer import Step, intercept_step, repeat_step
from harness.numerics.sites import Site, Sites
from harness.optim.casting import named_root
from harness.optim.counters import COLLAPSED_SCALE
from harness.scoped import Scoped

Tensors = dict[str, Tensor]
# Rounding alone moves a deep network's first gradients by tens of percent, as it flips ReLUs.
_LOSS_LIMIT, _GRADIENT_LIMIT = 0.05, 0.7
_LEAST_SHARE = 0.5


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
        with wrap(self._precision, "forward_context", sites.in_forward):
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
        with rule.rehearsing():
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


@dataclass(frozen=True)
class Flags:
    precision: str
    keep_fp32: tuple[str, ...] = ()
    loss_scale: float | None = None


@dataclass
class Outcome:
    """The errors are relative to fp32's figures. `problem` is None if the mode follows fp32."""

    flags: Flags
    problem: str | None = None
    loss_error: float | None = None
    gradient_error: float | None = None
    update_error: float | None = None
    site: Site | None = None
    starved: list[str] = field(default_factory=list)

    def describe(self) -> dict[str, Any]:
        errors = {name: value for name, value in vars(self).items() if name.endswith("_error")}
        site = self.site and {key: value for key, value in asdict(self.site).items() if key != "remedies"}
        flags = asdict(self.flags) | {"keep_fp32": list(self.flags.keep_fp32)}
        return {**flags, "problem": self.problem, **errors, "site": site}


def measure(flags: Flags, trial: Trial, reference: Trial) -> Outcome:
    usual = {site.place for site in reference.sites}  # such as attention masks
    site = next((each for each in trial.sites if each.place not in usual), None)
    outcome = Outcome(flags, site=site)
    if trial.stopped_by:
        subject = "the loss is" if trial.stopped_by == "loss" else "the gradients are"
        outcome.problem = f"{subject} not finite on step {trial.taken + 1}"
        return outcome
    # A loss can pass through zero, so its scale is the largest seen.
    scale = max(map(abs, reference.losses), default=0)
    outcome.loss_error = abs(trial.losses[0] - reference.losses[0]) / scale if scale and trial.losses else None
    outcome.gradient_error = _distance(trial.gradients, reference.gradients)
    outcome.update_error = _distance(trial.update, reference.update)
    # Vectors are left out: the gradient of a bias before a normalisation is rounding noise in any mode.
    outcome.starved = [
        name.rpartition(".")[0] or name
        for name, exact in reference.gradients.items()
        if exact.ndim > 1 and _norm(trial.gradients.get(name, exact)) < _LEAST_SHARE * _norm(exact)
    ]
    return outcome


def is_far(outcome: Outcome) -> bool:
    far = (outcome.loss_error or 0) > _LOSS_LIMIT or (outcome.gradient_error or 0) > _GRADIENT_LIMIT
    return not outcome.problem and (far or bool(outcome.starved))


def judge(outcome: Outcome, noise: Outcome) -> None:
    """Of an outcome that `is_far`. A mode may draw other random numbers, so `noise` is fp32 with other seeds."""
    if (outcome.loss_error or 0) > _LOSS_LIMIT + 3 * (noise.loss_error or 0):
        outcome.problem = f"the loss is {outcome.loss_error:.0%} from fp32's"
    elif starved := [name for name in outcome.starved if name not in noise.starved]:
        others = f" and {len(starved) - 1} more" if len(starved) > 1 else ""
        outcome.problem = f"the gradients of '{starved[0]}'{others} underflow"
    elif (outcome.gradient_error or 0) > _GRADIENT_LIMIT + (noise.gradient_error or 0):
        outcome.problem = f"the gradients are {outcome.gradient_error:.0%} from fp32's"


def _norm(tensor: Any) -> float:
    return tensor.double().norm().item()


def _distance(actual: Tensors, exact: Tensors) -> float | None:
    size = math.hypot(*map(_norm, exact.values()))
    error = math.hypot(*(_norm(actual.get(name, 0) - value) for name, value in exact.items()))
    return error / size if size and math.isfinite(error) else None
