"""Exporting to a scratch folder, checking the file, and only then putting it in its place."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from harness.errors import HarnessError, InputError
from harness.export.formats import find_format
from harness.export.subject import Subject
from harness.files import staged, write_json

NOTES_FORMAT = 1
TOLERANCE = 1e-3  # of an output's largest value; runtimes fold and reorder fp32 arithmetic


def notes_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def export(subject: Subject, path: Path, origin: dict[str, Any]) -> float:
    """Returns the largest difference that the check found. `origin` joins the notes."""
    chosen = find_format(path)
    with staged(path.parent) as scratch, torch.no_grad():
        draft = scratch / path.name
        try:
            chosen.write(subject.model, subject.inputs[:2], subject.signature, draft)
            exported = chosen.load(draft)
        except OSError:
            raise
        except Exception as error:  # the exporters and the runtime share no narrower class
            raise InputError(f"The model cannot be exported as {path.suffix}: {_reason(error)}") from None
        difference = _check(exported, subject)
        origin = origin | {"checkpoint": Path(origin["checkpoint"]).name}
        write_json(
            notes_path(draft), {"format": NOTES_FORMAT, **subject.notes, **origin, "largest_difference": difference}
        )
    return difference


def _check(exported: Callable[[Tensor], Any], subject: Subject) -> float:
    """On other batch sizes than the one that was traced."""
    largest = 0.0
    for inputs in (subject.inputs, subject.inputs[-1:]):
        for made, wanted in zip(_tensors(exported(inputs)), _tensors(subject.reference(inputs)), strict=True):
            difference = (made - wanted).abs().max().item() if made.shape == wanted.shape else torch.inf
            if not difference <= TOLERANCE * wanted.abs().max().item():
                raise HarnessError(
                    f"The exported model differs from the checkpoint by {difference:.3g}, so it was not saved. "
                    "In eval mode, forward must be finite, and must use no random numbers or changing state."
                )
            largest = max(largest, difference)
    return largest


def _tensors(outputs: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(outputs, Tensor, lambda tensor: found.append(tensor.double()))
    return found


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300]
