"""The table by class, and the pictures in TensorBoard."""

import csv
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.functional import classification as reference

from harness.modules.pictures import MOST_CLASSES, confusion_counts, confusion_matrix
from harness.modules.scorecard import Answers
from tests.helpers import RUN, SUBJECTS, events, run, write_images


def random_answers(classes, count=500):
    random = np.random.default_rng(0)
    labels = random.integers(0, classes, count)
    choices = np.where(random.random(count) < 0.5, labels, labels[::-1])
    return Answers("single_label", labels, choices, random.random(count), np.empty((count, 0)))


def test_figures_by_class_match_torchmetrics():
    answers = random_answers(5)
    rows, given = answers.by_class(list("abcde")), (torch.tensor(answers.choices), torch.tensor(answers.labels), 5)
    for column, name in (("accuracy", "recall"), ("precision", "precision"), ("f1", "f1_score")):
        expected = getattr(reference, f"multiclass_{name}")(*given, average=None)
        assert [row[column] for row in rows] == pytest.approx(expected.tolist(), abs=1e-6)
    matrix = reference.multiclass_confusion_matrix(*given)
    assert confusion_counts(answers, 5)[1][:, :-1].tolist() == matrix.tolist()
    assert [row["most_taken_for"] for row in rows] == ["abcde"[each] for each in matrix.fill_diagonal_(0).argmax(1)]


def test_of_many_classes_the_most_confused_are_drawn():
    labels = np.arange(1000)
    answers = Answers("single_label", labels, np.where(labels == 900, 700, labels), labels, labels)
    shown, counts = confusion_counts(answers, 1000)
    assert len(shown) == MOST_CLASSES and shown[-2:].tolist() == [700, 900] and counts[-1, -3] == 1
    assert max(confusion_matrix(answers, [f"{number}\n\udce9 " * 99 for number in labels]).shape) < 1300


def test_a_run_saves_its_table_and_pictures():
    write_images("pets/train"), write_images("pets/val", seed=1)
    Image.new("RGB", (8, 8), (0, 10, 20)).save("pets/val/dog/dark.png")  # as dark as a cat
    line = f"fit --model {SUBJECTS}:Tiny --data pets --batch_size 6 --lr 0.05 --trainer.max_epochs 8 --data.cutout 2"
    assert run(line).summary["metrics"]["val/acc"] == pytest.approx(12 / 13)
    with (RUN / "per_class.csv").open(encoding="utf-8-sig") as file:
        rows = [[row[key] for key in ("split", "class", "samples", "accuracy")] for row in csv.DictReader(file)]
    assert rows == [["val", "cat", "6", "1.0"], ["val", "dog", "7", "0.857143"]]
    saved = events()
    drawn = {tag: Image.open(io.BytesIO(saved.Images(tag)[-1].encoded_image_string)) for tag in saved.Tags()["images"]}
    assert drawn.keys() == {"val/confusion_matrix", "val/worst_mistakes", "train/augmented_batch"}
    assert drawn["val/worst_mistakes"].getpixel((90, 90)) == (0, 10, 20)
    assert (128, 128, 128) in {colour for _, colour in drawn["train/augmented_batch"].getcolors(2**16)}  # the cutout
