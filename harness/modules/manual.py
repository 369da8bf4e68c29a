"""Manual optimization that honours the Trainer's settings."""

from contextlib import ExitStack, nullcontext
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from harness.errors import require
from harness.internals.trainer import accumulating, keep_trainer_duties, skips_backward


class ManualModule(LightningModule):
    """Trains with `automatic_optimization = False`, yet behaves as the automatic path does.

    The Trainer's clipping, accumulation, schedulers, `max_steps`, `global_step` and checkpoints all apply.
    Implement `training_loss`, and `configure_optimizers` with one optimizer. An override of `configure_callbacks`
    must include what this class returns.

    Args:
        manual: If false, hand the same loss to Lightning's automatic optimization.
    """

    def __init__(self, manual: bool = True) -> None:
        super().__init__()
        self.manual = manual
        self.automatic_optimization = not manual

    def training_loss(self, batch: Any, batch_idx: int) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must implement training_loss(batch, batch_idx).")

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self.training_loss(batch, batch_idx)
        if self.automatic_optimization:
            return loss
        trainer, optimizer = self.trainer, self.optimizers()
        if skips_backward(trainer):
            return loss
        assert not isinstance(optimizer, list)
        if batch_idx % trainer.accumulate_grad_batches == 0:
            optimizer.zero_grad()
        loss = loss / trainer.accumulate_grad_batches if trainer.accumulate_grad_batches > 1 else loss
        if accumulating(trainer):
            strategy = trainer.strategy
            with strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext():
                self.manual_backward(loss)
        else:
            self.manual_backward(loss)
            optimizer.step()
        return loss

    def configure_callbacks(self) -> list[Callback]:
        if not self.manual or self.trainer.state.fn != "fit":
            return []
        # Until training begins, Lightning and its callbacks would refuse a manual module's clipping and accumulation.
        self.automatic_optimization = True
        return [SwitchToManual()]


class SwitchToManual(Callback):
    def __init__(self) -> None:
        self._undo = ExitStack()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        require(
            len(trainer.optimizers) == 1 or not getattr(module, "manual", False),
            "A ManualModule takes exactly one optimizer.",
        )

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if module.automatic_optimization and getattr(module, "manual", False):
            module.automatic_optimization = False
            self._undo.callback(keep_trainer_duties(trainer))

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._undo.close()
        module.automatic_optimization = module.automatic_optimization and not getattr(module, "manual", False)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, module, "fit")
