"""Keeping the output to what the user can act on."""

import logging
import warnings

from tqdm import tqdm

from harness.cluster.launch import is_first_process
from harness.notices import LOGGER
from harness.progress import ForgivingStderr

_NOISE = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"The number of training batches .* is smaller than the logging interval",
    r"The '\w+' does not have many workers",
    r"GPU available but not used",
    r"TensorFloat32 tensor cores for float32 matrix multiplication available",
    r"Checkpoint directory .* exists and is not empty",
    r"Total length of `list` across ranks is zero",
    r"You defined a `validation_step` but have no `val_dataloader`",
    r"You passed in a `val_dataloader` but have no `validation_step`",
    r"You have overridden `\w+_batch_transfer` in `LightningModule` but have passed in",
    r"Using `DistributedSampler` with the dataloaders",
    r"The `srun` command is available on your system but is not used",
    r"You're using the WeightAveraging callback, but loading a checkpoint outside",
    r"Precision .* is not supported by the model summary",
)


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in self._said and is_first_process():
            self._said.add(message)
            tqdm.write(f"Note: {message}", file=ForgivingStderr())


def quieten(show_notices: bool = True) -> None:
    """Call after importing Lightning, which sets its own log levels."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for pattern in _NOISE:
        warnings.filterwarnings("ignore", pattern)
    LOGGER.handlers = [_Notes() if show_notices else logging.NullHandler()]
