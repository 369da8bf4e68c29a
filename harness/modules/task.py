"""Finding the task from the targets, since a user's own data does not say it. Numbers are never guessed."""

from itertools import islice

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from harness.data.samples import Task
from harness.errors import either, require
from harness.notices import notice

_SAMPLES_AHEAD = 10_000


class TaskFinder:
    """Unless the task is given, targets are several labels if a row is multi-hot, and classes otherwise.

    That is settled before the first update, since no later one may use another loss.
    """

    def __init__(self, given: Task | None, classes: int | None) -> None:
        self.task: Task = given or "single_label"
        self.is_open, self._classes = given is None, classes
        self._multi_hot: Tensor | bool | None = None  # of this epoch. It stays on the device, so no step waits for it.

    @property
    def assumes_classes(self) -> bool:
        return self.is_open and self.task == "single_label"

    def refuse_numbers(self, labels: object) -> None:
        if self.is_open and isinstance(labels, Tensor) and labels.is_floating_point() and labels.ndim <= 2:
            require(
                labels.ndim == 2 and labels.min() >= 0 and labels.max() <= 1.001,
                f"The targets are numbers, not classes. Pass {task_option('regression')} to predict them, or give "
                "classes as integers.",
            )

    def watch(self, labels: object, trainer: Trainer) -> None:
        """Call it before each training batch."""
        if not self.assumes_classes or not isinstance(labels, Tensor):
            return
        if self._multi_hot is None:
            self.refuse_numbers(labels)
        if labels.ndim != 2 or (labels.dtype == torch.long and self._classes not in (None, labels.shape[1])):
            return  # the numbers of classes
        if self._multi_hot is None:
            found, has_trained = bool(is_multi_hot(labels)), trainer.global_step > 0
            found = found or (not has_trained and _is_multi_hot_further_on(labels, trainer.train_dataloader))
            self.settle(trainer.strategy.reduce_boolean_decision(found, all=False), has_trained)
            self._multi_hot = False
        else:
            self._multi_hot = is_multi_hot(labels) | self._multi_hot

    def end_epoch(self, trainer: Trainer) -> None:
        found, self._multi_hot = self._multi_hot, None
        if found is not None:
            self.settle(trainer.strategy.reduce_boolean_decision(bool(found), all=False), has_trained=True)

    def settle(self, multi_hot: bool, has_trained: bool = False) -> None:
        if multi_hot and self.assumes_classes:
            require(
                not has_trained,
                "A target is multi-hot, but the earlier ones were trained as one class each. Start a new run with "
                f"{task_option('multi_label')}, or with single_label if the targets are shares of classes.",
            )
            notice("The targets are multi-hot, so each label is predicted on its own, with a sigmoid.")
            self.task = "multi_label"


def task_option(task: Task) -> str:
    return either(f"--model.task {task}", f"task={task}")


def is_multi_hot(rows: Tensor) -> Tensor:
    """Whether any row is, where the shares of classes would add up to 1. It stays on the device."""
    return ((rows.sum(dim=1, dtype=torch.float32) - 1).abs() > 0.02).any() & (rows.max() <= 1.001)


def _is_multi_hot_further_on(first: Tensor, loader: object) -> bool:
    """One-hot rows fit either task, so more samples are read. A stream cannot be read without using it up."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_sampler:
        return False
    if (first.amax(dim=1) < 1).any():  # blended or smoothed classes
        return False
    # A loader of its own leaves the user's order alone. A dataset may open its files only in a worker.
    alike = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
    options = {name: getattr(loader, name) for name in alike}
    sampled = DataLoader(loader.dataset, len(first), True, generator=torch.Generator().manual_seed(0), **options)
    with isolate_rng(include_cuda=False):
        targets = (batch[1] for batch in islice(sampled, 1 + _SAMPLES_AHEAD // len(first)))
        return any(isinstance(rows, Tensor) and rows.ndim == 2 and is_multi_hot(rows) for rows in targets)
