"""Finding the task from the targets, since a user's own data does not say it. Numbers are never guessed."""

import torch
from torch import Tensor

from harness.data.samples import Task
from harness.errors import either, require
from harness.notices import notice


class TaskFinder:
    """Unless the task is given, targets are classes until a row is multi-hot, and several labels from then on.

    Attributes:
        multi_hot: Whether such a row has come. It is on the device, so that a replayed step follows it.
    """

    def __init__(self, given: Task | None, classes: int | None) -> None:
        self.task: Task = given or "single_label"
        self.is_open, self._classes = given is None, classes
        self.multi_hot: Tensor | None = None

    def watch(self, labels: object) -> None:
        if not self.is_open or not isinstance(labels, Tensor):
            return
        if labels.is_floating_point() and labels.ndim <= 2 and self.multi_hot is None:
            require(
                labels.ndim == 2 and labels.min() >= 0 and labels.max() <= 1.001,
                f"The targets are numbers, not classes. Pass {either('--model.task regression', 'task=regression')} to "
                "predict them, or give classes as integers.",
            )
        if labels.ndim == 2 and self._classes in (None, labels.shape[1]):
            if self.multi_hot is None or self.multi_hot.device != labels.device:
                with torch.inference_mode(False):
                    self.multi_hot = torch.tensor(self.task == "multi_label", device=labels.device)
            self.multi_hot |= has_several_labels(labels) & (labels.max() <= 1)

    def settle(self, multi_hot: bool = False) -> Task:
        """It waits for the device. `multi_hot` is what is known from elsewhere."""
        if self.is_open and self.task != "multi_label" and (multi_hot or self.multi_hot):
            notice("The targets are multi-hot, so each label is predicted on its own, with a sigmoid.")
            self.task = "multi_label"
            if self.multi_hot is not None:
                self.multi_hot.fill_(True)
        return self.task


def has_several_labels(labels: Tensor) -> Tensor:
    """Whether rows of targets are multi-hot, where a class's shares would add up to 1. It stays on the device."""
    return ((labels.sum(dim=1, dtype=torch.float32) - 1).abs() > 0.02).any()
