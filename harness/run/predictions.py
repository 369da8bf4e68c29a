"""Saving what `predict` returns."""

from pathlib import Path
from typing import Any

import torch

from harness.data.listing import UNLABELLED
from harness.data.module import ImageData
from harness.files import replacing, write_csv
from harness.modules.classifier import Classifier


def save_predictions(folder: Path, by_rank: list[list[Any]], module: object, data: object) -> Path:
    """A table for a classifier on the harness's data; otherwise the list of `predict_step` results."""
    if not (isinstance(module, Classifier) and isinstance(data, ImageData)):
        with replacing(folder / "predictions.pt") as file:
            torch.save([batch for batches in by_rank for batch in batches], file)
        return folder / "predictions.pt"
    split, classes = data.predict_split, data.dataset.classes
    rows = {}
    for rank, batches in enumerate(by_rank):
        confidences, choices = torch.cat(batches)[:, : len(classes)].max(dim=1)
        images = split.rows[rank :: len(by_rank)].tolist()
        for image, choice, confidence in zip(images, choices.tolist(), confidences.tolist(), strict=False):
            label = int(split.labels[image])
            name = split.paths[image] if split.paths else image
            rows[image] = (name, classes[choice], round(confidence, 6), "" if label == UNLABELLED else classes[label])
    write_csv(folder / "predictions.csv", [("image", "predicted", "confidence", "label"), *map(rows.get, sorted(rows))])  # type: ignore[list-item]
    return folder / "predictions.csv"
