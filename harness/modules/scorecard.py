"""What a classifier answered for each sample of an evaluation, and the results for each class."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Answers:
    """A value for each sample, in the order of the data."""

    labels: np.ndarray
    choices: np.ndarray
    losses: np.ndarray

    @classmethod
    def of(cls, batches: list[tuple[Tensor, Tensor, Tensor]]) -> "Answers":
        return cls(*(torch.cat(column).cpu().numpy() for column in zip(*batches, strict=True)))

    @classmethod
    def interleaved(cls, by_rank: list["Answers"]) -> "Answers":
        """Ranks take the samples in turn."""
        order = np.argsort(np.concatenate([np.arange(len(each.labels)) for each in by_rank]), kind="stable")
        columns = zip(*((each.labels, each.choices, each.losses) for each in by_rank), strict=True)
        return cls(*(np.concatenate(column)[order] for column in columns))

    def worst(self, count: int) -> np.ndarray:
        """The mistakes with the highest loss."""
        wrong = np.flatnonzero(self.labels != self.choices)
        return wrong[np.argsort(-self.losses[wrong], kind="stable")[:count]]

    def by_class(self, classes: list[str]) -> list[dict[str, object]]:
        """A figure with nothing to divide by is None."""
        count, right = len(classes), self.labels == self.choices
        known = (self.labels >= 0) & (self.labels < count)  # cross-entropy ignores the label -100
        samples, chosen, hits = (
            np.bincount(values, minlength=count).tolist()
            for values in (self.labels[known], self.choices[known], self.labels[right])
        )
        mistakes = known & ~right & (self.choices < count)
        pairs, times = np.unique(self.labels[mistakes] * count + self.choices[mistakes], return_counts=True)
        taken_for = {pair // count: classes[pair % count] for pair in pairs[np.argsort(times, kind="stable")].tolist()}
        return [
            {
                "class": name,
                "samples": samples[number],
                "accuracy": _share(hits[number], samples[number]),
                "precision": _share(hits[number], chosen[number]),
                "f1": _share(2 * hits[number], samples[number] + chosen[number]),
                "most_taken_for": taken_for.get(number),
            }
            for number, name in enumerate(classes)
        ]


def _share(part: int, whole: int) -> float | None:
    return round(part / whole, 6) if whole else None
