"""Finding where a diverged step first produces an infinity or NaN."""

from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from harness.internals.trainer import repeat_step
from harness.numerics.tap import floats, tapped
from harness.optim.casting import named_root
from harness.optim.passes import total_norm
from harness.optim.rule import UpdateRule


def first_bad_weight(rule: UpdateRule) -> str | None:
    weights = {name: param.detach() for name, param in named_root(rule.module).named_parameters()}
    if total_norm(weights.values(), None, rule.device).isfinite():  # one read, and no memory
        return None
    return next((name for name, weight in weights.items() if not weight.isfinite().all()), None)


def find_culprit(trainer: Trainer, rule: UpdateRule, batch: Any) -> tuple[int, str]:
    """Repeats the step without its update. Returns how early the fault arises, and a sentence about it."""
    findings: dict[str, str] = {}
    previous, arrived = "", None

    def observe(layer: str, role: str, tensor: Tensor) -> None:
        nonlocal previous, arrived
        phase = "backward" if role.endswith("grad") else "forward"
        # Attention masks hold minus infinity on purpose.
        bad = not tensor.isfinite().all() if role != "input" else tensor.isnan().any() or tensor.isposinf().any()
        # A gradient that reaches one layer is seen again as that of the next layer's input, which produced it.
        if bad and (phase not in findings or (role == "input_grad" and tensor.data_ptr() == arrived)):
            name = _named(rule, layer)
            findings[phase] = {
                "input": f"in the forward pass, on the way into {name}" + (f" from '{previous}'" if previous else ""),
                "activation": f"in the forward pass, in the output of {name}",
                "activation_grad": f"in the backward pass, in the gradient that reaches {name}",
            }.get(role, f"in the backward pass of {name}")
        first_arrival = (
            bad and role == "activation_grad" and findings["backward"].endswith(f"reaches {_named(rule, layer)}")
        )
        arrived = tensor.data_ptr() if first_arrival else None
        previous = layer if role == "activation" else previous

    bad_input = not all(tensor.isfinite().all() for tensor in floats(batch))
    rule.updates, bad_losses = False, rule.read().bad_losses_in_a_row
    bookkeeping = [(tensor, tensor.clone()) for tensor in rule.bookkeeping()]
    rule.module.zero_grad()
    with tapped(rule.module, observe):
        repeat_step(trainer, batch)
    for tensor, value in bookkeeping:
        tensor.copy_(value)
    if bad_input:
        where = findings.get("forward", "").partition("into ")[2]
        return 0, "It starts in the input: the batch holds infinities or NaNs" + (
            f" when it reaches {where}." if where else "."
        )
    if "forward" in findings:
        return 1, f"It starts {findings['forward']}."
    if bad_losses:
        return 2, "It starts in the forward pass, in the loss: every layer's output is finite."
    if "backward" in findings:
        return 3, f"It starts {findings['backward']}."
    return 4, "Repeating the last batch did not show where it starts."


def _named(rule: UpdateRule, layer: str) -> str:
    return f"'{layer}' ({type(named_root(rule.module).get_submodule(layer)).__name__})"
