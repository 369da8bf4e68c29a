"""`micro_batch`: a batch goes through the module in pieces, and is one batch to everything else."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torchmetrics import Metric, SumMetric

from harness.errors import either, require
from harness.internals.names import available
from harness.internals.patching import override, wrap
from harness.internals.trainer import PooledLogs, skips_backward, zero_gradients_early
from harness.memory.pieces import count_samples, cut, even_slices, joined, outline
from harness.memory.search import largest_size
from harness.modules.manual import ManualModule
from harness.notices import notice
from harness.optim.casting import map_tensors
from harness.ranks import HostChannel
from harness.scoped import Scoped

_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)


def _option() -> str:
    return either("--micro_batch", "micro_batch")


class MicroBatches(Scoped):
    """Every piece but the last is backpropagated within `training_step`, so Lightning's hooks run once a batch.

    Attributes:
        size: The most samples in a piece. With "auto", None until it has been found.
    """

    def __init__(self, asked: int | str) -> None:
        super().__init__()
        is_number = isinstance(asked, int) and not isinstance(asked, bool) and asked > 0
        require(is_number or asked == "auto", f"{_option()} is a number of samples or auto, not {asked!r}.")
        self.searches = not is_number
        self.size: int | None = None if self.searches else int(asked)
        self._unwarned, self._found_for_training = True, False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        usable = available("micro-batches", trainer=trainer, metric=SumMetric())
        require(usable, f"{_option()} cannot work with this version of torch or Lightning. Drop it.")
        self.undo.callback(vars(self).update, _trainer=None, _channel=None, _zero=None, _twins=None)
        self._trainer, self._zero = trainer, list[Callable[[], None]]()
        self._channel = HostChannel() if trainer.world_size > 1 else None
        self._twins: list[tuple[Metric, Metric]] | None = None
        for hook in ("training_step", "validation_step", "test_step", "predict_step"):
            self.undo.callback(wrap(trainer.strategy, hook, partial(self.run, hook)))
        if stage != "fit":
            return
        if self.searches:
            self.size, self._found_for_training = None, False
        if type(pl_module).training_step is ManualModule.training_step:  # both of its paths make the same update
            self.undo.callback(setattr, pl_module, "automatic_optimization", not pl_module.manual)
            self.undo.callback(override(pl_module, "manual", False))
        require(
            pl_module.automatic_optimization,
            f"{_option()} cannot split a step that runs its own optimizers. Use automatic optimization, or drop it.",
        )
        self.undo.callback(zero_gradients_early(trainer, self._zero))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._found_for_training:
            checkpoint["micro_batch"] = {"size": self.size, "devices": trainer.world_size}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("micro_batch", {})
        if self.searches and trainer.state.fn == "fit" and saved.get("devices") == trainer.world_size:
            self.size, self._found_for_training = saved["size"], True

    def run(self, hook: str, step: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        """`step(batch, *rest)`, in pieces. `hook` names the module's method that it runs."""
        trainer, training = self._trainer, hook == "training_step"
        if not (samples := count_samples(batch)):
            problem = f"{_option()} cannot split the batch {outline(batch)}: its parts need one row for each sample."
            require(not training, f"{problem} Change the batch, or drop it.")
            notice(f"{problem} It is evaluated whole.")
            return step(batch, *rest)
        if self.searches and not (self._found_for_training if training else self.size):
            self.size, self._found_for_training = largest_size(trainer, hook, batch, samples, rest), training
        count = self._count_pieces(samples, training)
        trainer.precision_plugin.in_pieces |= training and count > 1  # type: ignore[attr-defined]
        if count == 1:
            return step(batch, *rest)
        if training and self._unwarned:
            self._warn_of_batch_statistics(samples, count)
        slices, outputs = even_slices(samples, count), list[Any]()
        sizes = [each.stop - each.start for each in slices]
        with PooledLogs(trainer, self._metric_twins()) as logs:
            for chosen, size in zip(slices, sizes, strict=True):
                logs.begin(piece := cut(batch, samples, chosen), size)
                if training and chosen is not slices[-1]:
                    outputs.append(self._train_on(partial(step, piece, *rest), size / samples))
                else:
                    outputs.append(step(piece, *rest))
            logs.flush()
        return _whole_output(outputs, sizes) if training else joined(outputs, sizes)

    def _count_pieces(self, samples: int, training: bool) -> int:
        """A piece may talk to the other ranks, so they all run as many if they can."""
        assert self.size is not None
        count = -(-samples // self.size)
        if not (self._channel and training):
            return count
        most, fewest = self._channel.maximum([count, -samples])
        require(
            most <= -fewest or isinstance(self._trainer.strategy, DDPStrategy),
            f"One device has {-fewest} sample(s), and another needs {most} pieces. Give them batches of one size.",
        )
        return most if most <= -fewest else count

    def _train_on(self, step: Callable[[], Any], share: float) -> Any:
        trainer, strategy = self._trainer, self._trainer.strategy
        with getattr(strategy, "block_backward_sync", nullcontext)():
            output = step()
            while self._zero:
                self._zero.pop()()
            if (loss := _loss_of(output)) is not None and not skips_backward(trainer):
                trainer.precision_plugin.backward_piece(loss * (share / trainer.accumulate_grad_batches))  # type: ignore[attr-defined]
        return map_tensors(Tensor.detach, output)

    def _metric_twins(self) -> list[tuple[Metric, Metric]]:
        if self._twins is None:
            parts = self._trainer.lightning_module.modules()
            self._twins = [(part, part.clone()) for part in parts if isinstance(part, Metric)]
        return self._twins

    def _warn_of_batch_statistics(self, samples: int, count: int) -> None:
        self._unwarned, layers = False, self._trainer.lightning_module.modules()
        if any(isinstance(layer, _BATCH_NORMS) and layer.training for layer in layers):
            notice(
                f"BatchNorm sees {-(-samples // count)} samples at a time, not the batch's {samples}, so results "
                f"differ from those without {_option()}. {either('--recompute true', 'recompute=True')} keeps them."
            )


def _loss_of(output: Any) -> Tensor | None:
    return output.get("loss") if isinstance(output, Mapping) else output


def _whole_output(outputs: list[Any], sizes: list[int]) -> Any:
    """Its loss has the whole batch's value, and the gradient of the last piece's share."""
    if outputs[-1] is None:  # the update still takes what the other pieces gave
        return None
    kept = [(output, size) for output, size in zip(outputs, sizes, strict=True) if output is not None]
    whole = joined(*zip(*kept, strict=True))
    losses: list[Any] = [_loss_of(output) for output, _ in kept]
    if None in losses:
        return whole
    wide = torch.promote_types(losses[-1].dtype, torch.float32)
    loss = sum(each.to(wide) * (size / sum(sizes)) for each, (_, size) in zip(losses, kept, strict=True))
    return {**whole, "loss": loss} if isinstance(whole, Mapping) else loss
