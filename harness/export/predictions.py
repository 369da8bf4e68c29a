"""Saving what `predict` returns."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.data.interface import data_info
from harness.data.samples import UNLABELLED
from harness.files import replacing, write_csv
from harness.modules.classifier import Classifier
from harness.modules.scores import are_probabilities, find_scores
from harness.notices import notice


def save_predictions(folder: Path, by_rank: list[list[Any]], module: object, data: object) -> Path:
    """A table for the harness's images. For all but a Classifier on them, also the list of `predict_step` results."""
    outputs = [batch for batches in by_rank for batch in batches or ()]
    info, ours = data_info(data), isinstance(module, Classifier)
    split = info.split("predict")
    if split is None or not ours:
        with replacing(folder / "predictions.pt") as file:
            torch.save(outputs, file)
    if split is None:
        return folder / "predictions.pt"
    images = info.predicted_rows([len(batches or ()) for batches in by_rank])
    classes, labels = info.describe()["classes"], split.labels.tolist()
    answers = _answers(outputs, classes, trusted=ours)
    if len(answers) != len(images):
        notice("No classes can be read from what predict_step returns, so predictions.csv only names the images.")
        answers = [("", "")] * len(images)
    rows = [
        (
            split.paths[image] if split.paths else image,
            *answer,
            "" if labels[image] == UNLABELLED else classes[labels[image]],
        )
        for image, answer in zip(images, answers, strict=True)
    ]
    if ours:  # otherwise they stay in the order of predictions.pt
        rows = [row for _, row in sorted(zip(images, rows, strict=True))]
    write_csv(folder / "predictions.csv", [("image", "predicted", "confidence", "label"), *rows])
    return folder / "predictions.csv"


def _answers(outputs: list[Any], classes: list[str], trusted: bool) -> list[tuple[str, float | str]]:
    """Each image's class and its probability, from scores or from class numbers. It is empty if there are neither."""
    found = [find_scores(output, len(classes)) for output in outputs]
    if outputs and all(each is not None for each in found):
        scores = torch.cat(found).double()  # type: ignore[arg-type]
        # Wider scores whose highest lies beyond the classes are more likely an embedding.
        if not trusted and scores.argmax(dim=1).max() >= len(classes):
            return []
        probabilities = scores if are_probabilities(scores) else scores.softmax(dim=1)
        confidences, choices = probabilities[:, : len(classes)].max(dim=1)
        return [
            (classes[choice], round(each, 6))
            for choice, each in zip(choices.tolist(), confidences.tolist(), strict=True)
        ]
    if all(isinstance(each, Tensor) and each.ndim == 1 and not each.is_floating_point() for each in outputs):
        numbers = [int(number) for output in outputs for number in output.tolist()]
        return [(classes[number], "") for number in numbers if 0 <= number < len(classes)]
    return []
