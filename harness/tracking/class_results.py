"""A classifier's results to look at: a table by class in the run folder, and pictures in TensorBoard."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from harness.callbacks import cadence
from harness.data.interface import DataInfo, data_info
from harness.data.samples import Split, listed_labels
from harness.data.sources.splitting import LEFT_OUT
from harness.errors import HarnessError
from harness.files import write_csv
from harness.modules import pictures
from harness.modules.classifier import Classifier
from harness.modules.scorecard import Answers
from harness.notices import notice

PER_CLASS = "per_class.csv"
_SHOWN = 18
_VIEWABLE = (1, 3)  # channels


def save_class_results(folder: Path, trainer: Trainer, writer: Any) -> None:
    """Called once, after the last evaluation. `writer` is a SummaryWriter, or None."""
    if not trainer.is_global_zero:
        return
    module, data = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    answers, info = module.evaluation.answers if isinstance(module, Classifier) else {}, data_info(data)
    classes = info.describe().get("classes") or _classes(data, answers)
    for stage, each in answers.items():
        _mention_constant(stage, each, classes)
    try:
        if left_out := info.left_out():
            write_csv(folder / LEFT_OUT, [("image", "shares", "split", "with"), *left_out])
        if rows := [{"split": stage} | row for stage in answers for row in answers[stage].by_class(classes)]:
            write_csv(folder / PER_CLASS, [list(rows[0]), *(list(row.values()) for row in rows)])
        for tag, picture in _pictures(info, answers, classes) if writer else ():
            writer.add_image(tag, picture, max(0, cadence.logged_step(trainer) - 1), dataformats="HWC")
    except (HarnessError, OSError) as error:  # the run itself is complete
        notice(f"Some results by class could not be saved. {error}")


def _mention_constant(stage: str, answers: Answers, classes: list[str]) -> None:
    if answers.metrics().get("beats_constant", 1):
        return
    labels = answers.labels
    if answers.task == "single_label":
        counts = np.bincount(labels[labels >= 0])
        constant = f"always saying '{classes[counts.argmax()]}' is {counts.max() / counts.sum():.1%} right"
    elif answers.task == "regression":
        constant = f"always saying the mean gives an rmse of {labels.std(axis=0).mean():.4g}"
    else:
        constant = f"that gives a map of {labels.mean(axis=0)[labels.any(axis=0)].mean() if labels.any() else 0:.3f}"
    notice(
        f"On the {len(labels):,} {stage} samples, the model is no better than a constant answer, beyond chance: "
        f"{constant}. Check the labels, and train longer or on more images."
    )


def _pictures(info: DataInfo, answers: dict[str, Answers], classes: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    for stage, each in answers.items():
        if each.task == "single_label":
            yield f"{stage}/confusion_matrix", pictures.confusion_matrix(each, classes)
        elif each.task == "multi_label":
            yield f"{stage}/average_precision", pictures.label_scores(each.by_class(classes))
        else:
            yield f"{stage}/predicted_against_true", pictures.scatter(each, classes)
        split, worst = info.split(stage), each.worst(_SHOWN)
        if split and split.images.shape[2] in _VIEWABLE and len(worst):
            yield f"{stage}/worst_mistakes", _mistakes(each, worst, split, classes)
    if (sample := info.augmented_sample()) and sample[0].shape[3] in _VIEWABLE:
        yield "train/augmented_batch", _batch(*sample, classes, info.describe()["task"])


def _classes(data: object, answers: dict[str, Answers]) -> list[str]:
    count = max((each.labels.shape[1] for each in answers.values() if each.labels.ndim == 2), default=0)
    count = count or 1 + max((int(max(each.labels.max(), each.choices.max())) for each in answers.values()), default=0)
    names = getattr(data, "classes", None)
    return [str(name) for name in (names if isinstance(names, list) and len(names) >= count else range(count))]


def _mistakes(answers: Answers, worst: np.ndarray, split: Split, classes: list[str]) -> np.ndarray:
    rows = split.rows.numpy()[worst % len(split)]  # padding repeats the first samples
    ((images, _),) = split.images.read([split.numbers[rows]])
    names = [Path(split.paths[row]).name if split.paths else f"image {row}" for row in rows]
    labels, chosen = (
        [_in_words(each, classes, answers.task) for each in column[worst]]
        for column in (answers.labels, answers.choices)
    )
    lines = [
        (name, f"is {label}", f"taken for {choice}") for name, label, choice in zip(names, labels, chosen, strict=True)
    ]
    return pictures.gallery(images.numpy(), lines)


def _in_words(label: np.ndarray, classes: list[str], task: str) -> str:
    if task == "regression":
        return ", ".join(f"{number:.4g}" for number in label)
    if task == "multi_label":
        return listed_labels(label >= 0.5, classes) or "(none)"
    return classes[label] if label < len(classes) else f"output {label}"


def _batch(pixels: Tensor, labels: Tensor, classes: list[str], task: str) -> np.ndarray:
    if task != "single_label":
        return pictures.gallery(pixels.numpy(), [[_in_words(label, classes, task)] for label in labels.float().numpy()])
    shares = labels if labels.ndim > 1 else labels[:, None] == torch.arange(len(classes))
    lines = (zip(classes, line, strict=False) for line in shares.flatten(1).tolist())
    captions = [[name + f" {share:.0%}" * (share < 1) for name, share in line if share > 0][:2] for line in lines]
    return pictures.gallery(pixels.numpy(), captions)
