"""Logging in step with the Trainer. `self.log` would copy each number to the device and wait for it."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from harness.internals.trainer import accumulating, logged_step


def logging_due(trainer: Trainer) -> bool:
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and (logged_step(trainer) + 1) % every == 0 and not accumulating(trainer)


def log(trainer: Trainer, metrics: Mapping[str, float], finished: bool = False) -> None:
    """`finished` says that Lightning has already counted the step."""
    for logger in trainer.loggers if metrics else ():
        logger.log_metrics(dict(metrics), max(0, logged_step(trainer) - finished))


def leading_shape(batch: Any) -> tuple[int, ...]:
    """The shape of the batch's first tensor, or () if it has none."""
    if isinstance(batch, Tensor):
        return batch.shape
    parts = batch if isinstance(batch, tuple | list) else batch.values() if isinstance(batch, Mapping) else ()
    for part in parts:
        if shape := leading_shape(part):
            return shape
    return ()
