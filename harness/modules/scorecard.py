"""What a model answered for each sample of an evaluation: its metrics, and its results for each class."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor
from torchmetrics import functional
from torchmetrics.functional import classification

MOST_SCORED_CLASSES = 1000  # beyond it, every sample's probabilities are not kept
_MOST_AVERAGED_CLASSES = 5000  # torchmetrics counts every pair of classes
_CONFIDENCE = 0.95  # of a one-sided t-test


@dataclass(frozen=True)
class Answers:
    """A row for each sample, in the order of the data.

    Attributes:
        labels: A class each, or a row of labels or numbers.
        choices: The model's, in the same form.
        scores: Probabilities or numbers. With very many classes it has no columns.
        units: A number that the samples of one picture or group share.
    """

    task: str
    labels: np.ndarray
    choices: np.ndarray
    losses: np.ndarray
    scores: np.ndarray
    units: np.ndarray | None = None

    def metrics(self) -> dict[str, float]:
        """Beyond loss and accuracy. A class with no samples has no part in an average, as in scikit-learn."""
        if self.task == "single_label" and not (known := self.labels >= 0).all():  # cross-entropy ignores -100
            columns = (self.labels, self.choices, self.losses, self.scores)
            return Answers(self.task, *(column[known] for column in columns)).metrics() if known.any() else {}
        labels, scores = torch.from_numpy(self.labels), torch.from_numpy(self.scores)
        with warnings.catch_warnings(action="ignore"):
            if self.task == "regression":
                found = _errors(scores.double(), labels.double())
            elif self.task == "multi_label":
                found = _label_metrics(scores, (labels >= 0.5).long())
            else:
                found = _class_metrics(scores, torch.from_numpy(self.choices), labels)
        return {name: float(value) for name, value in found.items()} | {"beats_constant": float(self.beats_constant())}

    def beats_constant(self) -> bool:
        """Whether the model gains more over the best constant answer than chance would explain."""
        labels = self.labels
        if self.task == "regression":
            centred, spread = labels - labels.mean(axis=0), labels.std(axis=0)
            gains = (centred**2 - (labels - self.scores) ** 2) / np.where(spread > 0, spread**2, np.inf)
            return self._is_gain(gains.sum(axis=1))
        if (labels == self.choices).all() and (labels != labels[0]).any():
            return True
        if self.task == "multi_label":
            products = (labels - labels.mean(axis=0)) * (self.scores - self.scores.mean(axis=0))
            return self._is_gain(products.sum(axis=1))
        counts, right = np.bincount(labels), (labels == self.choices).astype(float)
        by_chance = np.bincount(self.choices, minlength=len(counts))[labels] / len(labels)
        # In accuracy, or in balanced accuracy, where any answer that ignores the image scores alike.
        return any(map(self._is_gain, (right - (labels == counts.argmax()), (right - by_chance) / counts[labels])))

    def _is_gain(self, gains: np.ndarray) -> bool:
        """Copies and a patient's pictures are right or wrong together, so each unit is one draw."""
        units = np.arange(len(gains)) if self.units is None else np.unique(self.units, return_inverse=True)[1]
        if (count := units.max() + 1) < 2:
            return False
        error = np.linalg.norm(np.bincount(units, gains - gains.mean())) * np.sqrt(count / (count - 1))
        return bool(gains.sum() > stdtrit(count - 1, _CONFIDENCE) * error)

    def worst(self, count: int) -> np.ndarray:
        """The mistakes with the highest loss."""
        wrong = np.flatnonzero((self.labels != self.choices).reshape(len(self.labels), -1).any(axis=1))
        return wrong[np.argsort(-self.losses[wrong], kind="stable")[:count]]

    def by_class(self, classes: list[str]) -> list[dict[str, Any]]:
        """A row for each class, label or number. A figure with nothing to divide by is None."""
        if self.task == "single_label":
            return self._by_single_class(classes)
        rows = []
        for name, labels, scores in zip(classes, self.labels.T, self.scores.T, strict=False):
            given = torch.from_numpy(scores[:, None]), torch.from_numpy(labels[:, None])
            if self.task == "regression":
                row, found = {"samples": len(labels)}, {"mae": None, "rmse": None, "r2": None} | _errors(*given)
            else:
                real, chosen = labels >= 0.5, scores >= 0.5
                row = _counted(int(real.sum()), int(chosen.sum()), int((real & chosen).sum()))
                ranks = _label_metrics(given[0], (given[1] >= 0.5).long())
                found = {"average_precision": ranks.get("map"), "auroc": ranks.get("auroc")}
            rounded = {key: None if value is None else float(f"{float(value):.6g}") for key, value in found.items()}
            rows.append({"class": name} | row | rounded)
        return rows

    def _by_single_class(self, classes: list[str]) -> list[dict[str, Any]]:
        count, right = len(classes), self.labels == self.choices
        known = (self.labels >= 0) & (self.labels < count)
        samples, chosen, hits = (
            np.bincount(values, minlength=count).tolist()
            for values in (self.labels[known], self.choices[known], self.labels[right])
        )
        mistakes = known & ~right & (self.choices < count)
        pairs, times = np.unique(self.labels[mistakes] * count + self.choices[mistakes], return_counts=True)
        taken_for = {pair // count: classes[pair % count] for pair in pairs[np.argsort(times, kind="stable")].tolist()}
        return [
            {"class": name, **_counted(samples[at], chosen[at], hits[at]), "most_taken_for": taken_for.get(at)}
            for at, name in enumerate(classes)
        ]


def _class_metrics(scores: Tensor, choices: Tensor, labels: Tensor) -> dict[str, Tensor]:
    found, present, count = {}, labels.unique(), 1 + max(int(labels.max()), int(choices.max()), 1)
    if count <= _MOST_AVERAGED_CLASSES:
        found["balanced_acc"] = classification.multiclass_recall(choices, labels, count, None)[present].mean()
        found["f1"] = classification.multiclass_f1_score(choices, labels, count, "macro")
    if len(present) > 1 and scores.shape[1] and scores.isfinite().all():
        areas = [classification.binary_auroc(scores[:, at], labels == at, validate_args=False) for at in present]
        found["auroc"] = torch.stack(areas).mean()
    return found


def _label_metrics(scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
    columns = list(zip(scores.T, labels.T, strict=True)) if scores.isfinite().all() else []
    each = {
        "map": [classification.binary_average_precision(*pair) for pair in columns if pair[1].any()],
        "auroc": [classification.binary_auroc(*pair) for pair in columns if 0 < pair[1].sum() < len(labels)],
        "f1": [classification.binary_f1_score((p >= 0.5).long(), y) for p, y in columns if (y + (p >= 0.5)).any()],
    }
    return {name: torch.stack(values).mean() for name, values in each.items() if values}


def _errors(numbers: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Each is the mean over the columns."""
    centre, pairs = labels.mean(dim=0), list(zip(numbers.T, labels.T, strict=True))
    found = {
        "mae": functional.mean_absolute_error(numbers.contiguous(), labels.contiguous()),
        "rmse": torch.stack([functional.mean_squared_error(*pair, squared=False) for pair in pairs]).mean(),
    }
    if len(labels) > 1:
        spread = labels.std(dim=0)
        spread[spread == 0] = 1  # in standard units, since torchmetrics takes tiny sums for zero
        found["r2"] = functional.r2_score((numbers - centre) / spread * 1e3, (labels - centre) / spread * 1e3)
    return found


def _counted(samples: int, chosen: int, hits: int) -> dict[str, Any]:
    shares = {"accuracy": (hits, samples), "precision": (hits, chosen), "f1": (2 * hits, samples + chosen)}
    return {"samples": samples} | {name: round(a / b, 6) if b else None for name, (a, b) in shares.items()}
