"""A classifier's results to look at: a table by class in the run folder, and pictures in TensorBoard."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from harness.data.module import ImageData
from harness.data.samples import Split
from harness.files import write_csv
from harness.modules import pictures
from harness.modules.classifier import Classifier
from harness.modules.scorecard import Answers
from harness.ranks import gather

PER_CLASS = "per_class.csv"
_SHOWN = 18


def save_findings(folder: Path, trainer: Trainer, writer: Any) -> None:
    """Every rank calls it, once, after the last evaluation. `writer` is a SummaryWriter, or None."""
    module, data = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    if not isinstance(module, Classifier):
        return
    ours = data if isinstance(data, ImageData) else None
    own = {stage: Answers.of(batches) for stage, batches in module.answers.items() if batches}
    by_rank = gather(own, trainer.world_size)
    if not trainer.is_global_zero:
        return
    answers = {stage: Answers.interleaved([each[stage] for each in by_rank if stage in each]) for stage in own}
    classes = ours.dataset.classes if ours else _classes(data, answers)
    if rows := [{"split": stage} | row for stage in answers for row in answers[stage].by_class(classes)]:
        write_csv(folder / PER_CLASS, [list(rows[0]), *(list(row.values()) for row in rows)])
    if writer is None:
        return
    drawn = {f"{stage}/confusion_matrix": pictures.confusion_matrix(answers[stage], classes) for stage in answers}
    if ours and ours.channels in (1, 3):
        for stage, each in answers.items():
            if stage in ours.dataset.splits and len(worst := each.worst(_SHOWN)):
                drawn[f"{stage}/worst_mistakes"] = _mistakes(each, worst, ours.dataset.splits[stage], classes)
        if ours.first_batch:
            drawn["train/augmented_batch"] = _batch(ours, classes)
    for tag, picture in drawn.items():
        writer.add_image(tag, picture, trainer.global_step, dataformats="HWC")


def _classes(data: object, answers: dict[str, Answers]) -> list[str]:
    count = 1 + max((int(each.labels.max()) for each in answers.values()), default=0)
    names = getattr(data, "classes", None)
    return [str(name) for name in (names if isinstance(names, list) and len(names) >= count else range(count))]


def _mistakes(answers: Answers, worst: np.ndarray, split: Split, classes: list[str]) -> np.ndarray:
    rows = split.rows.numpy()[worst]
    ((images, _),) = split.images.read([split.numbers[rows]])
    names = [Path(split.paths[row]).name if split.paths else f"image {row}" for row in rows]
    chosen = [classes[choice] if choice < len(classes) else f"output {choice}" for choice in answers.choices[worst]]
    captions = zip(names, answers.labels[worst], chosen, strict=True)
    lines = [(name, f"is {classes[label]}", f"taken for {choice}") for name, label, choice in captions]
    return pictures.gallery(images.numpy(), lines)


def _batch(data: ImageData, classes: list[str]) -> np.ndarray:
    assert data.first_batch
    images, labels = data.first_batch
    factor, offset = data.affine
    pixels = ((images.float().permute(0, 2, 3, 1) - offset) / factor).round().clamp(0, 255).to(torch.uint8)
    shares = labels if labels.ndim == 2 else labels[:, None] == torch.arange(len(classes))
    captions = [
        [name + f" {share:.0%}" * (share < 1) for name, share in zip(classes, line, strict=False) if share > 0][:2]
        for line in shares.tolist()
    ]
    return pictures.gallery(pixels.numpy(), captions)
