"""Failures that are not bugs, as short messages."""

import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from harness.config.parser import Config
from harness.errors import InputError, Interrupted, OutOfMemory, users_frames
from harness.precision.modes import MODES, Mode


def explained(error: BaseException, config: Config) -> BaseException:
    """Any other error comes back as it is, to keep its traceback."""
    if isinstance(error, SIGTERMException):
        return Interrupted(15)
    if isinstance(error, MisconfigurationException) and not users_frames(error):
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


def _bytes(mode: Mode) -> tuple[int, int]:
    """Activations, then weights with their masters: the order in which they matter for memory."""
    compute, weights = (getattr(torch, name).itemsize for name in (mode.compute, mode.weights))
    return compute, 4 if mode.masters else weights + (weights != compute)
