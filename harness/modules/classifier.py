"""The LightningModule behind the built-in networks and users' plain `nn.Module` classifiers."""

import math
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from harness.errors import require, unknown
from harness.internals.overhead import QuickHookNames
from harness.models.catalogue import find_network
from harness.modules.manual import ManualModule
from harness.modules.recipe import SCHEDULES, build_optimizer, find_optimizer, rate_share
from harness.optim.adam import FusedAdam


class Classifier(QuickHookNames, ManualModule):
    """Trains a network on (inputs, labels) batches with cross-entropy. Its `state_dict` is the network's own.

    Args:
        network: The name of a built-in network, or a module that returns logits.
        num_classes: Taken from the data unless given.
        optimizer: sgd, adam, adamw, fused_adam, or the path of an Optimizer class.
        lr: The peak learning rate. By default 0.01 for sgd, and the optimizer's own default otherwise.
        momentum: 0.9 by default for sgd.
        nesterov: Use Nesterov momentum.
        weight_decay: By default the optimizer's own.
        optimizer_args: Further arguments for the optimizer.
        schedule: constant, cosine, one_cycle (linear rise and fall) or step (a tenth at 50% and at 75%).
        warmup: The share of all steps over which the rate rises. By default 0.25 for one_cycle, otherwise 0.
        label_smoothing: For the training loss only.
        batchnorm_init: Start BatchNorm weights at 1, or draw them from U(0, 1) as PyTorch did before 1.2.
    """

    compiled_methods = ("_loss", "_logits")

    def __init__(
        self,
        network: str | nn.Module = "simple_cnn",
        num_classes: int | None = None,
        optimizer: str = "sgd",
        lr: float | None = None,
        momentum: float | None = None,
        nesterov: bool | None = None,
        weight_decay: float | None = None,
        optimizer_args: dict[str, Any] | None = None,
        schedule: str = "constant",
        warmup: float | None = None,
        label_smoothing: float = 0.0,
        batchnorm_init: Literal["ones", "uniform"] = "ones",
    ) -> None:
        super().__init__(manual=issubclass(find_optimizer(optimizer), FusedAdam))
        self.save_hyperparameters(ignore=[] if isinstance(network, str) else ["network"], logger=False)
        if schedule not in SCHEDULES:
            raise unknown("schedule", schedule, SCHEDULES)
        require(lr is None or 0 < lr < math.inf, f"lr must be a positive number, not {lr}.")
        require(0 <= (warmup or 0) < 1, f"warmup is a share of all steps, from 0 to below 1, not {warmup}.")
        require(0 <= label_smoothing <= 1, f"label_smoothing must be between 0 and 1, not {label_smoothing}.")
        require(num_classes is None or num_classes >= 2, f"A classifier needs at least 2 classes, not {num_classes}.")
        self.num_classes = num_classes or 10
        self.network = find_network(network).build(self.num_classes) if isinstance(network, str) else network
        if batchnorm_init == "uniform":
            for layer in self.network.modules():
                if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.affine:
                    nn.init.uniform_(layer.weight)
        self.optimizer_name, self.schedule, self.label_smoothing = optimizer, schedule, label_smoothing
        self.warmup = (0.25 if schedule == "one_cycle" else 0.0) if warmup is None else warmup
        named = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        self.optimizer_args = {**named, **(optimizer_args or {})}
        # Their checks would wait for the device on every batch.
        self.accuracy = MulticlassAccuracy(self.num_classes, average="micro", validate_args=False)
        self.mean_loss = MeanMetric(nan_strategy="disable")

    @property
    def wrapped_network(self) -> nn.Module:
        return self.network

    def forward(self, inputs: Tensor) -> Tensor:
        return self._logits(inputs)

    def _logits(self, inputs: Tensor) -> Tensor:
        logits = self.network(inputs)
        logits = getattr(logits, "logits", logits)  # networks with auxiliary heads return several
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(Classifier._logits(self, inputs), labels, label_smoothing=self.label_smoothing)

    def training_loss(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self._loss(*_pair(batch))
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("val", *_pair(batch))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("test", *_pair(batch))

    def _evaluate(self, stage: str, inputs: Tensor, labels: Tensor) -> None:
        logits = self(inputs)
        losses = cross_entropy(logits, labels, reduction="none")
        self.mean_loss.update(losses, torch.ones_like(losses))
        self.accuracy.update(logits.argmax(dim=1), labels)
        self.log(f"{stage}/loss", self.mean_loss)
        self.log(f"{stage}/acc", self.accuracy)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """Class probabilities."""
        return self(batch if isinstance(batch, Tensor) else batch[0]).softmax(dim=1)

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self.optimizer_name, self.parameters(), self.optimizer_args)
        if self.schedule == "constant" and not self.warmup:
            return optimizer
        total = self.trainer.estimated_stepping_batches
        require(0 < total < math.inf, "A schedule needs an end. Set --trainer.max_epochs or --trainer.max_steps.")
        scheduler = LambdaLR(optimizer, lambda step: rate_share(self.schedule, self.warmup, total, step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        """A resumed run follows today's `lr` and length, rather than the rate in the checkpoint."""
        (optimizer,) = self.trainer.optimizers
        peak = optimizer.defaults["lr"]
        share = partial(rate_share, self.schedule, self.warmup)
        for config in self.trainer.lr_scheduler_configs:
            config.scheduler.base_lrs = [peak]
            peak = peak * share(self.trainer.estimated_stepping_batches, config.scheduler.last_epoch)
        optimizer.param_groups[0]["lr"] = peak

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.network.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.network.load_state_dict(*args, **kwargs)


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    require(is_pair, "This model takes (inputs, labels) batches. For other data, write a LightningModule.")
    return batch[0], batch[1]
