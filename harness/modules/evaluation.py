"""Logging a pass over val or test, and gathering every sample's answer for the metrics that need them all at once."""

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from harness.data.interface import data_info
from harness.modules import objective
from harness.modules.scorecard import MOST_SCORED_CLASSES, Answers
from harness.modules.scores import final_answers
from harness.modules.task import TaskFinder, is_multi_hot
from harness.ranks import gather

_TOP = 5


class Evaluation(nn.Module):
    """`answers` holds those of all ranks, from the last pass over val and over test."""

    def __init__(self, finder: TaskFinder, classes: int, scale: objective.Scale | None) -> None:
        super().__init__()
        self.finder, self.classes, self.scale = finder, classes, scale
        self.answers, self._batches = dict[str, Answers](), list[tuple[Tensor, ...]]()
        # Their checks would wait for the device on every batch.
        self.accuracy = MulticlassAccuracy(max(2, classes), average="micro", validate_args=False)
        self.mean_loss, self.top5 = MeanMetric(nan_strategy="disable"), MeanMetric(nan_strategy="disable")

    def begin(self) -> None:
        self._batches = []

    def add(self, module: LightningModule, outputs: Tensor, labels: Tensor, batch_idx: int) -> None:
        if batch_idx == 0:
            self.finder.refuse_numbers(labels)
        are_classes = self.finder.task == "single_label" and labels.ndim < outputs.ndim
        kept = self._log_classes(module, outputs, labels) if are_classes else (outputs.clone(),)
        if kept and not getattr(module.trainer, "is_filler_batch", False):
            self._batches.append((labels.clone(), *kept))

    def _log_classes(self, module: LightningModule, logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """Returns each sample's choice, loss and scores."""
        losses, choices = cross_entropy(logits, labels, reduction="none"), logits.argmax(dim=1)
        ones, stage = torch.ones_like(losses), "test" if module.trainer.testing else "val"
        self.mean_loss.update(losses, ones)
        self.accuracy.update(choices, labels)
        module.log_dict({f"{stage}/loss": self.mean_loss, f"{stage}/acc": self.accuracy})
        if logits.ndim != 2:  # a class for each pixel or token
            return ()
        if min(self.classes, logits.shape[1]) > _TOP:
            self.top5.update((logits.topk(_TOP).indices == labels[:, None]).any(dim=1).to(ones), ones)
            module.log(f"{stage}/top5", self.top5)
        scores = logits.softmax(dim=1) if logits.shape[1] <= MOST_SCORED_CLASSES else losses.new_empty(len(labels), 0)
        return choices, losses, scores

    def conclude(self, module: LightningModule) -> None:
        trainer, stage, found = module.trainer, "test" if module.trainer.testing else "val", {}
        own, self._batches = [torch.cat(column).cpu() for column in zip(*self._batches, strict=True)], []
        by_rank = [] if trainer.sanity_checking else list(filter(None, gather(own, trainer.world_size)))
        if not by_rank:
            return
        order = torch.cat([torch.arange(len(each[0])) for each in by_rank]).argsort(stable=True)  # ranks took turns
        columns = [torch.cat(column)[order] for column in zip(*by_rank, strict=True)]
        if len(columns) == 2:
            has_trained = trainer.state.fn == "fit" and trainer.global_step > 0
            self.finder.settle(self.finder.assumes_classes and bool(is_multi_hot(columns[0])), has_trained)
            columns = self._judge_rows(*columns)
            found["loss"] = columns[2].double().mean().item()
            if self.finder.task == "single_label":
                found["acc"] = (columns[0] == columns[1]).double().mean().item()
        split = data_info(getattr(trainer, "datamodule", None)).split(stage)
        units = None if not split or split.units is None else np.resize(split.units, len(order))
        labels, choices, losses, scores = (column.numpy() for column in columns)
        self.answers[stage] = Answers(self.finder.task, labels, choices, losses, scores, units)
        for name, value in (found | self.answers[stage].metrics()).items():
            figure = torch.tensor(value, dtype=torch.float32, device=module.device)
            module.log(f"{stage}/{name}", figure, sync_dist=True)

    def _judge_rows(self, labels: Tensor, outputs: Tensor) -> list[Tensor]:
        """The labels, choices, losses and scores, for targets that are a row each."""
        task = self.finder.task
        if task == "single_label":
            shares = pad(labels.to(outputs), (0, outputs.shape[1] - labels.shape[1]))
            losses = cross_entropy(outputs, shares, reduction="none")
            return [shares.argmax(dim=1), outputs.argmax(dim=1), losses, final_answers(outputs, task)]
        outputs, labels = objective.aligned(outputs, labels)
        if task == "regression":
            return [labels, outputs, objective.squared_errors(outputs, labels, self.scale), outputs]
        scores = final_answers(outputs, task)
        return [labels, (scores >= 0.5).to(labels), objective.label_losses(outputs, labels), scores]
