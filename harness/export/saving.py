"""Writing a model in one precision, and checking the file against the checkpoint."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from harness.errors import HarnessError, InputError
from harness.export.formats import HALVES, Notes, find_format, quietly, write_int8, write_weights
from harness.export.narrowing import halve
from harness.export.subject import Subject
from harness.export.tracing import traced
from harness.files import write_json
from harness.modules.classifier import Classifier

NOTES_FORMAT = 1
TOLERANCE = 1e-3  # of an output's largest value; runtimes fold and reorder fp32 arithmetic


def notes_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


@torch.no_grad()
def export(subject: Subject, path: Path, precision: str, batches: Sequence[Tensor], origin: Notes) -> Notes:
    """Writes the file and its notes, and returns those. `batches` are training inputs, for fp16's ranges and int8's."""
    notes = {"format": NOTES_FORMAT, **subject.notes, **origin, "precision": precision}
    try:
        with quietly():
            exported = _write(subject, path, precision, batches, notes)
            inputs = batches[0][: len(subject.inputs)] if batches and precision != "32" else subject.inputs
            notes["largest_difference"] = _check(exported, subject, inputs, exact=precision == "32")
    except (OSError, HarnessError):
        raise
    except Exception as error:  # the exporters and the runtime share no narrower class
        raise InputError(f"The model cannot be exported as {path.suffix} in {precision}: {_reason(error)}") from None
    write_json(notes_path(path), notes)
    return notes


def _write(
    subject: Subject, path: Path, precision: str, batches: Sequence[Tensor], notes: Notes
) -> Callable[[Tensor], Any]:
    chosen, model, example = find_format(path), subject.model, subject.inputs[:2]
    if not chosen.write or not chosen.load:
        if "preparation" in notes:
            notes |= {"input": notes["input"] | {"dtype": "float32"}, "output": {"name": "outputs"}}
            notes["preparation"] = (
                notes["preparation"].partition(" The model")[0] + " Then (pixels / 255 - mean) / std."
            )
        return write_weights(subject, HALVES.get(precision, torch.float32), notes, path)
    if precision == "int8":
        with TemporaryDirectory(dir=path.parent) as scratch:
            chosen.write(model, example, notes, wide := Path(scratch, path.name))
            _check(chosen.load(wide, False).run, subject, subject.inputs)
            write_int8(wide, batches, notes, path)
        return chosen.load(path, False).run
    if precision in HALVES:
        _check(model := traced(model, example), subject, subject.inputs)
        inner = "network." * ((subject.model is not subject.module) + isinstance(subject.module, Classifier))
        kept = halve(model, HALVES[precision], batches or [example])
        notes["kept_fp32"] = list(dict.fromkeys(name[len(inner) :] or "forward" for name in kept))
    chosen.write(model, example, notes, path)
    return chosen.load(path, False).run


def _check(exported: Callable[[Tensor], Any], subject: Subject, batch: Tensor, exact: bool = True) -> float:
    """The largest difference, on other batch sizes than the one that was traced. A narrow file need only be finite."""
    largest = 0.0
    for inputs in (batch, batch[-1:]):
        for made, wanted in zip(tensors_of(exported(inputs)), tensors_of(subject.reference(inputs)), strict=True):
            difference = (made - wanted).abs().max().item() if made.shape == wanted.shape else torch.inf
            if exact and not difference <= TOLERANCE * wanted.abs().max().item():
                raise HarnessError(
                    f"The exported model differs from the checkpoint by {difference:.3g}, so it was not saved. "
                    "In eval mode, forward must be finite, and must use no random numbers or changing state."
                )
            if not math.isfinite(difference):
                raise HarnessError(
                    "The narrowed model's outputs are not finite, so it was not saved. Use --precision 32."
                )
            largest = max(largest, difference)
    return largest


def tensors_of(outputs: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(outputs, Tensor, lambda tensor: found.append(tensor.double()))
    return found


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300]
