"""Finding where a diverged step first produces an infinity or NaN."""

import math
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy

from harness.internals.distributed import whole
from harness.internals.trainer import repeat_step
from harness.numerics.tap import floats, tapped
from harness.optim.casting import named_root
from harness.optim.passes import total_norm
from harness.optim.rule import UpdateRule


def spoilt_elements(rule: UpdateRule) -> dict[str, int]:
    """How many of each trained weight's are NaN or infinite. Masks and constraints hold minus infinity on purpose."""
    named = named_root(rule.module).named_parameters()
    weights = {name: param.detach() for name, param in named if param.requires_grad and not is_lazy(param)}
    if not total_norm(weights.values(), None, rule.device).isnan():  # one read, and no memory
        return {}
    wholes = zip(weights, map(whole, weights.values()), strict=True)
    return {name: int((weight.isnan() | (weight.real == math.inf)).sum()) for name, weight in wholes}


class _Sighting(NamedTuple):
    layer: str
    role: str
    shape: tuple[int, ...]
    previous_layer: str


def find_culprit(trainer: Trainer, rule: UpdateRule, batch: Any) -> tuple[int, str]:
    """Returns how early in the step the fault arises, and a sentence about it."""
    bad_input = not all(tensor.isfinite().all() for tensor in floats(batch))
    reading = rule.counters.read()
    sightings = _sightings(trainer, rule, batch)
    forward = [each for each in sightings if not each.role.endswith("grad")]
    backward = [each for each in sightings if each.role.endswith("grad")]
    if bad_input:
        where = f" when it reaches {_named(rule, forward[0])}" if forward and forward[0].role == "input" else ""
        return 0, f"It starts in the input: the batch holds infinities or NaNs{where}."
    if forward:
        first = forward[0]
        if first.role == "activation":
            return 1, f"It starts in the forward pass, in the output of {_named(rule, first)}."
        source = f" from '{first.previous_layer}'" if first.previous_layer else ""
        return 1, f"It starts in the forward pass, on the way into {_named(rule, first)}{source}."
    if reading.bad_losses_in_a_row:
        return 2, "It starts in the forward pass, in the loss: every layer's output is finite."
    if backward:
        first, second = backward[0], backward[1] if len(backward) > 1 else backward[0]
        # A gradient that reaches one layer is seen again as that of the next layer's input, which produced it.
        if first.role == "activation_grad" and second[1:] == ("input_grad", first.shape, first.layer):
            first = second
        if first.role == "activation_grad":
            return 3, f"It starts in the backward pass, in the gradient that reaches {_named(rule, first)}."
        return 3, f"It starts in the backward pass of {_named(rule, first)}."
    return 4, "Repeating the last batch did not show where it starts."


def _sightings(trainer: Trainer, rule: UpdateRule, batch: Any) -> list[_Sighting]:
    """Repeats the step without its update, and lists the tensors that are not finite, in the order they arise."""
    sightings: list[_Sighting] = []
    previous, feeders = "", dict[str, str]()

    def observe(layer: str, role: str, tensor: Tensor) -> None:
        nonlocal previous
        # Attention masks hold minus infinity on purpose.
        bad = tensor.isnan().any() or tensor.isposinf().any() if role == "input" else not tensor.isfinite().all()
        if role == "input":
            feeders[layer] = previous
        if bad:
            sightings.append(_Sighting(layer, role, tensor.shape, feeders.get(layer, "")))
        if role == "activation":
            previous = layer

    rule.module.zero_grad()
    with rule.rehearsing(), tapped(rule.module, observe):
        repeat_step(trainer, batch)
    return sightings


def _named(rule: UpdateRule, sighting: _Sighting) -> str:
    return f"'{sighting.layer}' ({type(named_root(rule.module).get_submodule(sighting.layer)).__name__})"
