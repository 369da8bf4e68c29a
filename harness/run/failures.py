"""Failures that are not bugs, as short messages."""

import traceback

import fsspec
import jsonargparse
import lightning
import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from harness.config.parser import Config
from harness.errors import HarnessError, InputError, Interrupted, OutOfMemory, users_frames
from harness.precision.modes import MODES, Mode

_CHECKING = tuple(package.__path__[0] for package in (lightning, fsspec, jsonargparse))


def explained(error: BaseException, config: Config) -> BaseException:
    """Any other error comes back as it is, to keep its traceback."""
    if isinstance(error, SIGTERMException):
        return Interrupted(15)
    if _is_complaint(error):
        return InputError(" ".join(str(error).split()))
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        mode, size = config.mode, config.batch_size
        lighter = [other.name for other in MODES if _bytes(other) < _bytes(mode)]
        return OutOfMemory(
            f"Out of memory in {mode.name}{f' at batch size {size}' if size else ''}. Lower --batch_size "
            f"(--trainer.accumulate_grad_batches keeps the effective size)"
            + (f", or use a mode that needs less: {', '.join(lighter)}." if lighter else ".")
        )
    return error


def _is_complaint(error: BaseException) -> bool:
    """Whether Lightning, its parser or fsspec objects to how it was set up, with none of the user's code on the way."""
    if isinstance(error, HarnessError) or users_frames(error):
        return False
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    deliberate = any(
        (frame.line or "").startswith("raise ") and frame.filename.startswith(_CHECKING) for frame in frames
    )
    kinds = ValueError | TypeError | RuntimeError | ImportError
    return isinstance(error, MisconfigurationException) or (deliberate and isinstance(error, kinds))


def _bytes(mode: Mode) -> tuple[int, int]:
    """Activations, then weights with their masters: the order in which they matter for memory."""
    compute, weights = (getattr(torch, name).itemsize for name in (mode.compute, mode.weights))
    return compute, 4 if mode.masters else weights + (weights != compute)
