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
from harness.data.samples import Split
from harness.errors import HarnessError
from harness.files import write_csv
from harness.modules import pictures
from harness.modules.classifier import Classifier
from harness.modules.scorecard import Answers
from harness.notices import notice
from harness.ranks import gather

PER_CLASS = "per_class.csv"
_SHOWN = 18
_VIEWABLE = (1, 3)  # channels


def save_class_results(folder: Path, trainer: Trainer, writer: Any) -> None:
    """Every rank calls it, once, after the last evaluation. `writer` is a SummaryWriter, or None."""
    module, data = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    answers = _gathered(module, trainer.world_size) if isinstance(module, Classifier) else {}
    if not trainer.is_global_zero:
        return
    info = data_info(data)
    classes = info.describe().get("classes") or _classes(data, answers)
    try:
        if rows := [{"split": stage} | row for stage in answers for row in answers[stage].by_class(classes)]:
            write_csv(folder / PER_CLASS, [list(rows[0]), *(list(row.values()) for row in rows)])
        for tag, picture in _pictures(info, answers, classes) if writer else ():
            writer.add_image(tag, picture, max(0, cadence.logged_step(trainer) - 1), dataformats="HWC")
    except (HarnessError, OSError) as error:  # the run itself is complete
        notice(f"Some results by class could not be saved. {error}")


def _gathered(module: Classifier, ranks: int) -> dict[str, Answers]:
    own = {stage: Answers.of(batches) for stage, batches in module.answers.items() if batches}
    by_rank = gather(own, ranks)
    return {stage: Answers.interleaved([each[stage] for each in by_rank if stage in each]) for stage in own}


def _pictures(info: DataInfo, answers: dict[str, Answers], classes: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    for stage, each in answers.items():
        yield f"{stage}/confusion_matrix", pictures.confusion_matrix(each, classes)
        split, worst = info.split(stage), each.worst(_SHOWN)
        if split and split.images.shape[2] in _VIEWABLE and len(worst):
            yield f"{stage}/worst_mistakes", _mistakes(each, worst, split, classes)
    if (sample := info.augmented_sample()) and sample[0].shape[3] in _VIEWABLE:
        yield "train/augmented_batch", _batch(*sample, classes)


def _classes(data: object, answers: dict[str, Answers]) -> list[str]:
    count = 1 + max((int(max(each.labels.max(), each.choices.max())) for each in answers.values()), default=0)
    names = getattr(data, "classes", None)
    return [str(name) for name in (names if isinstance(names, list) and len(names) >= count else range(count))]


def _mistakes(answers: Answers, worst: np.ndarray, split: Split, classes: list[str]) -> np.ndarray:
    rows = split.rows.numpy()[worst % len(split)]  # padding repeats the first samples
    ((images, _),) = split.images.read([split.numbers[rows]])
    names = [Path(split.paths[row]).name if split.paths else f"image {row}" for row in rows]
    chosen = [classes[choice] if choice < len(classes) else f"output {choice}" for choice in answers.choices[worst]]
    captions = zip(names, answers.labels[worst], chosen, strict=True)
    lines = [(name, f"is {classes[label]}", f"taken for {choice}") for name, label, choice in captions]
    return pictures.gallery(images.numpy(), lines)


def _batch(pixels: Tensor, labels: Tensor, classes: list[str]) -> np.ndarray:
    shares = labels if labels.ndim > 1 else labels[:, None] == torch.arange(len(classes))
    lines = (zip(classes, line, strict=False) for line in shares.flatten(1).tolist())
    captions = [[name + f" {share:.0%}" * (share < 1) for name, share in line if share > 0][:2] for line in lines]
    return pictures.gallery(pixels.numpy(), captions)
