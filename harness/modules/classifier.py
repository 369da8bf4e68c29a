"""The LightningModule behind the built-in networks and users' plain `nn.Module` classifiers."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from harness.callbacks import cadence
from harness.errors import require, unknown
from harness.internals.overhead import QuickHookNames
from harness.models.catalogue import find_network
from harness.modules.manual import ManualModule
from harness.modules.recipe import (
    SCHEDULES,
    Schedule,
    build_optimizer,
    find_optimizer,
    freeze_backbone,
    parameter_groups,
    set_rates,
)
from harness.optim.adam import FusedAdam

_TOP = 5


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
        pretrained: Start a timm or torchvision network from its published weights, with a new head.
        backbone_lr_scale: The learning rate of all but the head, as a share of lr. 0 freezes those weights.
        decay_norms_and_biases: If false, weight decay spares them.
        input_size: The images' height and width, for a network whose layers depend on it. Taken from the data.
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
        pretrained: bool = False,
        backbone_lr_scale: float = 1.0,
        decay_norms_and_biases: bool = True,
        input_size: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(manual=issubclass(find_optimizer(optimizer), FusedAdam))
        # Loading a checkpoint must not download the weights that it replaces.
        self.save_hyperparameters(ignore=["pretrained", *["network"] * (not isinstance(network, str))], logger=False)
        if schedule not in SCHEDULES:
            raise unknown("schedule", schedule, SCHEDULES)
        require(lr is None or 0 < lr < math.inf, f"lr must be a positive number, not {lr}.")
        require(0 <= (warmup or 0) < 1, f"warmup is a share of all steps, from 0 to below 1, not {warmup}.")
        require(0 <= label_smoothing <= 1, f"label_smoothing must be between 0 and 1, not {label_smoothing}.")
        require(num_classes is None or num_classes >= 2, f"A classifier needs at least 2 classes, not {num_classes}.")
        require(0 <= backbone_lr_scale < math.inf, f"backbone_lr_scale must be 0 or more, not {backbone_lr_scale}.")
        require(
            isinstance(network, str) or not pretrained, "pretrained applies to timm:NAME and torchvision:NAME only."
        )
        require(batchnorm_init == "ones" or not pretrained, "batchnorm_init would overwrite pretrained weights.")
        self.num_classes = num_classes or 10
        self.fixed_python = False  # whether the network's Python is known to do the same on every step
        if isinstance(network, str):
            entry = find_network(network, pretrained)
            network, self.fixed_python = entry.make(self.num_classes, input_size), entry.fixed_python
        self.network = network
        self.register_load_state_dict_pre_hook(_name_the_network)
        if not backbone_lr_scale:
            freeze_backbone(network)
        if batchnorm_init == "uniform":
            for layer in self.network.modules():
                if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.affine:
                    nn.init.uniform_(layer.weight)
        self.optimizer_name, self.schedule, self.label_smoothing = optimizer, schedule, label_smoothing
        self.warmup = (0.25 if schedule == "one_cycle" else 0.0) if warmup is None else warmup
        named = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        self.optimizer_args = {**named, **(optimizer_args or {})}
        self.grouping = (backbone_lr_scale, decay_norms_and_biases)
        self._first_lr, self._rate_changed, self._last_step = self.hparams.get("lr"), False, math.inf
        # For val and test, each batch's labels, choices and losses in the last pass.
        self.answers: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = {}
        # Their checks would wait for the device on every batch.
        self.accuracy = MulticlassAccuracy(self.num_classes, average="micro", validate_args=False)
        self.mean_loss = MeanMetric(nan_strategy="disable")
        self.top5 = MeanMetric(nan_strategy="disable")

    @property
    def wrapped_network(self) -> nn.Module:
        return self.network

    def forward(self, inputs: Tensor) -> Tensor:
        return self._logits(inputs)

    def _logits(self, inputs: Tensor) -> Tensor:
        logits = self.network(inputs)
        logits = getattr(logits, "logits", logits)  # networks with auxiliary heads return several
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _loss(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the accuracy. Of a mixed image, a choice is as right as its class's share."""
        logits = Classifier._logits(self, inputs)
        choices = logits.argmax(dim=1, keepdim=True)
        if not labels.is_floating_point():
            right = choices.squeeze(1) == labels
        else:
            if labels.ndim == 2 and labels.shape[1] < logits.shape[1]:  # more outputs than classes
                labels = pad(labels, (0, logits.shape[1] - labels.shape[1]))
            right = labels.gather(1, choices)
        return cross_entropy(logits, labels, label_smoothing=self.label_smoothing), right.mean(dtype=torch.float32)

    def training_loss(self, batch: Any, batch_idx: int) -> Tensor:
        loss, accuracy = self._loss(*_pair(batch))
        self.log("train/loss", loss)
        self.log("train/acc", accuracy)
        return loss

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer = self.trainer
        if cadence.logging_due(trainer) or trainer.global_step + 1 == self._last_step:
            cadence.log(trainer, {"train/lr": float(trainer.optimizers[0].param_groups[0]["lr"])})

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("val", *_pair(batch), batch_idx)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("test", *_pair(batch), batch_idx)

    def _evaluate(self, stage: str, inputs: Tensor, labels: Tensor, batch_idx: int) -> None:
        logits = self(inputs)
        losses, choices = cross_entropy(logits, labels, reduction="none"), logits.argmax(dim=1)
        ones = torch.ones_like(losses)
        self.mean_loss.update(losses, ones)
        self.accuracy.update(choices, labels)
        self.log(f"{stage}/loss", self.mean_loss)
        self.log(f"{stage}/acc", self.accuracy)
        if logits.ndim != 2:  # a class for each pixel or token
            return
        if min(self.num_classes, logits.shape[1]) > _TOP:
            self.top5.update((logits.topk(_TOP).indices == labels[:, None]).any(dim=1).to(ones), ones)
            self.log(f"{stage}/top5", self.top5)
        if batch_idx == 0:
            self.answers[stage] = []
        if not getattr(self.trainer, "is_filler_batch", False):
            self.answers.setdefault(stage, []).append((labels.clone(), choices, losses))

    def on_validation_end(self) -> None:
        if self.trainer.sanity_checking:
            self.answers.pop("val", None)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """Class probabilities."""
        return self(batch if isinstance(batch, Tensor) else batch[0]).softmax(dim=1)

    def configure_optimizers(self) -> Any:
        groups = parameter_groups(self, self.network, *self.grouping)
        lr = self.hparams.get("lr")  # where Lightning's finder leaves its result
        found = {} if lr in (None, self._first_lr) else {"lr": lr}
        optimizer = build_optimizer(self.optimizer_name, groups, self.optimizer_args | found)
        if self.schedule == "constant" and not self.warmup:
            return optimizer
        total = self.trainer.estimated_stepping_batches
        require(0 < total < math.inf, "A schedule needs an end. Set --trainer.max_epochs or --trainer.max_steps.")
        scheduler = Schedule(optimizer, self.schedule, self.warmup, total)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._rate_changed = checkpoint.get("hyper_parameters", {}).get("lr") != self.hparams.get("lr")

    def on_train_start(self) -> None:
        """A resumed run follows today's `lr` and length. A rate that something else set stays."""
        self._last_step = self.trainer.estimated_stepping_batches
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        own = next((each for each in schedulers if isinstance(each, Schedule)), None)
        if self.global_step and self._rate_changed and (own or not schedulers):
            set_rates(self.trainer.optimizers[0], own)
        elif self.global_step and own:
            own.refresh()
        self._rate_changed = False

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.network.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.network.load_state_dict(*args, **kwargs)


def _name_the_network(module: Classifier, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A module that holds a Classifier saves through its `state_dict`, but loads without its `load_state_dict`."""
    for name in module.network.state_dict():
        if prefix + name in state:
            state[f"{prefix}network.{name}"] = state.pop(prefix + name)


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    require(is_pair, "This model takes (inputs, labels) batches. For other data, write a LightningModule.")
    return batch[0], batch[1]
