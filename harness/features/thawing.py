"""Resuming a fine-tuning schedule, which stock Lightning leaves frozen for good."""

import copy

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning

from harness.checkpoint.resuming import Resuming


class Thawing(Callback):
    """Goes through the epochs that are past, with copies of the schedule and the optimizers, for what they thaw."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        positions = [each.position for each in trainer.callbacks if isinstance(each, Resuming)]  # type: ignore[attr-defined]
        under_way = any(position and position.batch for position in positions)
        loop = trainer.fit_loop
        # Those whose `on_train_epoch_start` will not run again.
        past = trainer.current_epoch + bool(loop.restarted_mid_epoch or loop.restarted_on_epoch_end) + under_way
        for schedule in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(schedule, BaseFinetuning):
                rehearsal = copy.copy(schedule)
                vars(rehearsal)["verbose"] = False
                for optimizer in trainer.optimizers:
                    scratch = torch.optim.SGD([dict(optimizer.param_groups[0])])
                    for epoch in range(past):
                        rehearsal.finetune_function(pl_module, epoch, scratch)
