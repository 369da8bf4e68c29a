"""Finding class scores in what an unknown module returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

_NAMES = ("logits", "probabilities", "probs", "scores")


def find_scores(output: Any, classes: int) -> Tensor | None:
    """Floats of shape [samples, at least `classes`]: the output, a part named so, or the only such part."""
    for name in _NAMES:
        output = output.get(name, output) if isinstance(output, Mapping) else getattr(output, name, output)
    parts = [part for part in _parts(output) if part.ndim == 2 and part.is_floating_point()]
    found = [part for part in parts if part.shape[1] == classes] or [part for part in parts if part.shape[1] > classes]
    return found[0] if len(found) == 1 else None


def _parts(output: Any) -> list[Tensor]:
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    return [part for part in parts if isinstance(part, Tensor)]


def final_answers(scores: Tensor, task: str) -> Tensor:
    """From logits, each class's or label's probability. Numbers stay as they are."""
    return scores if task == "regression" else scores.sigmoid() if task == "multi_label" else scores.softmax(dim=1)


def are_answers(scores: Tensor, task: str) -> bool:
    """Whether a user's module has applied its sigmoid or its softmax itself, within the rounding of bf16."""
    in_range = ((scores >= 0) & (scores <= 1)).all()
    return bool(in_range and (task == "multi_label" or ((scores.float().sum(dim=1) - 1).abs() < 0.02).all()))
