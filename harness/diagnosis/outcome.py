"""How far a trial is from fp32's, and whether that is more than rounding."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from harness.diagnosis.trial import Tensors, Trial
from harness.numerics.sites import Site

# Rounding alone moves a deep network's first gradients by tens of percent, as it flips ReLUs.
_LOSS_LIMIT, _GRADIENT_LIMIT = 0.05, 0.7
_LEAST_SHARE = 0.5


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
