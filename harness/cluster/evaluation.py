"""What Lightning's DDP needs added for metrics to count every sample once."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric

from harness.data.interface import data_info
from harness.errors import require
from harness.internals.connectors import adjust_logging
from harness.internals.loops import shard_evaluation_without_padding
from harness.notices import notice
from harness.scoped import Scoped
from harness.step.code_names import names_in

_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "gather_object", "barrier")


def check_strategy(strategy: object) -> None:
    if isinstance(strategy, str):
        works = strategy.lower() in ("auto", "ddp") or strategy.lower().startswith("ddp_find_unused")
    else:
        works = isinstance(strategy, DDPStrategy | SingleDeviceStrategy)
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    require(works, f"The strategy {name} cannot work with the harness's precision modes. Use auto or ddp.")


class ExactEvaluation(Scoped):
    """Shards evaluation without padding, and averages what users' modules log over all ranks' samples.

    Code that talks to the other ranks itself counts on equal shards, so for it the padding stays.
    """

    def __init__(self) -> None:
        super().__init__()
        self._during_batch = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.undo.callback(self._during_batch.close)
        names = names_in(*pl_module.modules(), *trainer.callbacks)  # type: ignore[attr-defined]
        if collective := next((name for name in sorted(names) if name.startswith(_COLLECTIVES)), None):
            data_info(trainer.datamodule).pad_evaluation()  # type: ignore[attr-defined]
            notice(
                f"The module calls {collective}, so each device evaluates as many samples as the others. "
                f"Up to {trainer.world_size - 1} may count twice. One device gives exact figures."
            )
        else:
            self.undo.callback(shard_evaluation_without_padding(trainer))

    def _batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any) -> None:
        self._during_batch.callback(adjust_logging(pl_module, partial(_over_all_ranks, batch)))

    def _batch_end(self, *_: Any) -> None:
        self._during_batch.close()

    on_validation_batch_start = on_test_batch_start = _batch_start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = _batch_end  # type: ignore[assignment]


def _over_all_ranks(batch: Any, value: Any, named: dict[str, Any]) -> dict[str, Any]:
    averaged = named.get("reduce_fx", "mean") in ("mean", torch.mean) and not named.get("on_step")
    if isinstance(value, Metric) or not averaged or named.get("rank_zero_only"):
        return named
    # As a float, because Lightning would round the ranks' mean count down.
    return named | {"sync_dist": True, "batch_size": float(named.get("batch_size") or extract_batch_size(batch))}
