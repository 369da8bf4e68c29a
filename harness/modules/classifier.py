"""The LightningModule behind the built-in networks and users' plain `nn.Module` classifiers."""

import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from harness.callbacks import cadence
from harness.checkpoint.migrations import spared_from_decay
from harness.data.samples import Task
from harness.errors import InputError, require, unknown
from harness.models.catalogue import find_network
from harness.modules import objective, recipe
from harness.modules.accumulation import weight_in_update
from harness.modules.evaluation import Evaluation
from harness.modules.manual import ManualModule
from harness.modules.scores import final_answers
from harness.modules.task import TaskFinder, task_option
from harness.optim.adam import FusedAdam


class Classifier(ManualModule):
    """Trains a network on (inputs, labels) batches, for a class, several labels or numbers.

    Its `state_dict` is the network's own.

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
        task: Taken from the data. Your own DataModule's is single_label, or multi_label if a target is multi-hot.
        target_scale: For regression, each number's mean and deviation, in which it is learnt. Taken from a table.
        kwargs: Further arguments for timm's or torchvision's constructor, such as {drop_path_rate: 0.1}.
    """

    compiled_methods = ("_loss", "_logits")
    _on_several_devices = False
    # Under its usual key a checkpoint says "kwargs", and Lightning would hand that argument all the others.
    CHECKPOINT_HYPER_PARAMS_NAME = "hparams_argument"
    exact_targets = True  # the loss is in fp32, so they are not rounded to the weights' precision as the inputs are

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
        task: Task | None = None,
        target_scale: list[tuple[float, float]] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(manual=issubclass(recipe.find_optimizer(optimizer), FusedAdam))
        # Loading a checkpoint must not download the weights that it replaces.
        self.save_hyperparameters(ignore=["pretrained", *["network"] * (not isinstance(network, str))], logger=False)
        if schedule not in recipe.SCHEDULES:
            raise unknown("schedule", schedule, recipe.SCHEDULES)
        require(lr is None or 0 < lr < math.inf, f"lr must be a positive number, not {lr}.")
        require(0 <= (warmup or 0) < 1, f"warmup is a share of all steps, from 0 to below 1, not {warmup}.")
        require(0 <= label_smoothing <= 1, f"label_smoothing must be between 0 and 1, not {label_smoothing}.")
        if task not in (None, *get_args(Task)):
            raise unknown("task", task, get_args(Task))
        least = 2 if task in (None, "single_label") else 1
        require(
            num_classes is None or num_classes >= least,
            f"A classifier needs at least {least} classes, not {num_classes}.",
        )
        require(task != "regression" or not label_smoothing, "label_smoothing does not apply to regression.")
        require(0 <= backbone_lr_scale < math.inf, f"backbone_lr_scale must be 0 or more, not {backbone_lr_scale}.")
        for name, given in (("pretrained", pretrained), ("kwargs", kwargs)):
            require(isinstance(network, str) or not given, f"{name} applies to timm:NAME and torchvision:NAME only.")
        require(batchnorm_init == "ones" or not pretrained, "batchnorm_init would overwrite pretrained weights.")
        self.num_classes = num_classes or 10
        self.fixed_python = False  # whether the network's Python is known to do the same on every step
        if isinstance(network, str):
            entry = find_network(network, pretrained)
            network, self.fixed_python = entry.make(self.num_classes, input_size, kwargs), entry.fixed_python
        self.network = network
        self.register_load_state_dict_pre_hook(_name_the_network)
        for param in () if backbone_lr_scale else recipe.backbone_of(network):
            param.requires_grad_(False)
        if batchnorm_init == "uniform":
            for layer in self.network.modules():
                if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.affine:
                    nn.init.uniform_(layer.weight)
        self.optimizer_name, self.schedule, self.label_smoothing = optimizer, schedule, label_smoothing
        self.warmup = (0.25 if schedule == "one_cycle" else 0.0) if warmup is None else warmup
        named = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        self.optimizer_args = {**named, **(optimizer_args or {})}
        self.grouping = (backbone_lr_scale, decay_norms_and_biases)
        self._spared = recipe.declared_without_decay(network)
        self._first_lr, self._rate_changed, self._last_step = self.hparams.get("lr"), False, math.inf
        self.finder, self.target_scale = TaskFinder(task, num_classes), target_scale if task == "regression" else None
        self.evaluation = Evaluation(self.finder, self.num_classes, self.target_scale)

    @property
    def task(self) -> Task:
        return self.finder.task

    @property
    def wrapped_network(self) -> nn.Module:
        return self.network

    def forward(self, inputs: Tensor) -> Tensor:
        return self._logits(inputs)

    def _logits(self, inputs: Tensor) -> Tensor:
        outputs = self.network(inputs)
        logits = getattr(outputs, "logits", outputs)  # networks with auxiliary heads return several
        if self._on_several_devices and isinstance(outputs, tuple):  # DDP waits for a gradient of every weight
            logits = logits + sum(each[:0].sum() for each in outputs[1:] if each is not None)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return objective.in_own_units(logits, self.target_scale) if self.target_scale else logits

    def _loss(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the accuracy or the mean absolute error."""
        outputs = Classifier._logits(self, inputs)
        if self.task == "regression":
            error = torch.sub(*objective.aligned(outputs.detach(), labels)).abs().mean()
            return objective.squared_errors(outputs, labels, self.target_scale).mean(), error
        if self.task == "multi_label":
            if self.finder.is_open and outputs.ndim != 2:  # its 0s and 1s may be a class for each token
                raise InputError(f"The task is unclear. Pass {task_option('multi_label')}, or single_label.")
            loss = objective.label_losses(outputs, labels, self.label_smoothing).mean()
            return loss, loss.detach()
        return objective.class_loss(outputs, labels, self.label_smoothing)

    def training_loss(self, batch: Any, batch_idx: int) -> Tensor:
        loss, score = self._loss(*_pair(batch))
        self.log("train/loss", loss)
        if self.task != "multi_label":
            self.log("train/mae" if self.task == "regression" else "train/acc", score)
        weight = weight_in_update(self.trainer, batch_idx)
        return loss if weight == 1 else loss * weight

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer = self.trainer
        self.finder.watch(batch[1] if _is_pair(batch) else None, trainer)
        if cadence.logging_due(trainer) or trainer.global_step + 1 == self._last_step:
            cadence.log(trainer, {"train/lr": float(trainer.optimizers[0].param_groups[0]["lr"])})

    def on_train_epoch_end(self) -> None:
        self.finder.end_epoch(self.trainer)

    def on_validation_epoch_start(self) -> None:
        self.evaluation.begin()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.evaluation.add(self, self(_pair(batch)[0]), batch[1], batch_idx)

    def on_validation_epoch_end(self) -> None:
        self.evaluation.conclude(self)

    test_step = validation_step
    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """Each class's or label's probability, or numbers in the labels' own units."""
        return final_answers(self(batch if isinstance(batch, Tensor) else batch[0]), self.task)

    def configure_optimizers(self) -> Any:
        groups = recipe.parameter_groups(self, self.network, *self.grouping, self._spared)
        lr = self.hparams.get("lr")  # where Lightning's finder leaves its result
        found = {} if lr in (None, self._first_lr) else {"lr": lr}
        optimizer = recipe.build_optimizer(self.optimizer_name, groups, self.optimizer_args | found)
        if self.schedule == "constant" and not self.warmup:
            return optimizer
        total = self.trainer.estimated_stepping_batches
        require(0 < total < math.inf, "A schedule needs an end. Set --trainer.max_epochs or --trainer.max_steps.")
        scheduler = recipe.Schedule(optimizer, self.schedule, self.warmup, total)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.task == "multi_label":
            checkpoint.get("hyper_parameters", {})["task"] = self.hparams["task"] = "multi_label"
        if checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_NAME) == "kwargs":
            del checkpoint[self.CHECKPOINT_HYPER_PARAMS_NAME]
        checkpoint["no_weight_decay"] = self._spared  # the optimizer's groups must be made alike to be loaded

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.finder.settle(checkpoint.get("hyper_parameters", {}).get("task") == "multi_label")
        self._spared = spared_from_decay(checkpoint, self.network, decays_all=self.grouping[1])
        self._rate_changed = checkpoint.get("hyper_parameters", {}).get("lr") != self.hparams.get("lr")

    def on_train_start(self) -> None:
        self._last_step, self._on_several_devices = self.trainer.estimated_stepping_batches, self.trainer.world_size > 1
        if self.global_step:
            recipe.resume_rates(self.trainer, self._rate_changed)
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


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and len(batch) == 2


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    require(_is_pair(batch), "This model takes (inputs, labels) batches. For other data, write a LightningModule.")
    return batch[0], batch[1]
