"""What Lightning's DDP needs added for metrics to count every sample once."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric

from harness.errors import require
from harness.internals.loops import shard_evaluation_without_padding


def torchrun_layout() -> dict[str, int]:
    """The Trainer arguments that torchrun's variables imply."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return {}
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    return {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices}


def check_strategy(strategy: object) -> None:
    if isinstance(strategy, str):
        works = strategy.lower() in ("auto", "ddp") or strategy.lower().startswith("ddp_find_unused")
    else:
        works = isinstance(strategy, DDPStrategy | SingleDeviceStrategy)
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    require(works, f"The strategy {name} cannot work with the harness's precision modes. Use auto or ddp.")


class ExactEvaluation(Callback):
    """Shards users' evaluation loaders without padding, and averages what they log over all ranks' samples."""

    def __init__(self) -> None:
        self._installed = False
        self._batch: Any = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self._installed:
            self._installed = True
            shard_evaluation_without_padding(trainer)
            pl_module.log = partial(self._log, trainer, pl_module.log)  # type: ignore[method-assign]

    def _log(self, trainer: Trainer, log: Callable[..., None], name: str, value: Any, *args: Any, **named: Any) -> None:
        averaged = named.get("reduce_fx", "mean") in ("mean", torch.mean) and not named.get("on_step")
        if self._batch is not None and not isinstance(value, Metric) and averaged and not named.get("rank_zero_only"):
            # As a float, because Lightning would round the ranks' mean count down.
            named |= {
                "sync_dist": True,
                "batch_size": float(named.get("batch_size") or extract_batch_size(self._batch)),
            }
        log(name, value, *args, **named)

    def _batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any) -> None:
        self._batch = batch

    def _batch_end(self, *_: Any) -> None:
        self._batch = None

    on_validation_batch_start = on_test_batch_start = _batch_start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = _batch_end  # type: ignore[assignment]
