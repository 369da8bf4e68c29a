"""`predict` names every file that it is given, and its class."""

import csv
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from PIL import Image

from tests.export.modules import Logits
from tests.helpers import ROOT, RUN, SUBJECTS, run, write_images

MODULES = ROOT / "tests/export/modules.py"
CLASSES = ["cat", "dog", "emu"]


def table(line):
    with run(line).predictions.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def choices_of(network, rows):
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(row["image"])) for row in rows])).permute(0, 3, 1, 2)
    return [CLASSES[number] for number in network.eval()((pixels / 255 - 0.5) / 0.25).argmax(dim=1)]


@pytest.mark.parametrize("model", [f"{SUBJECTS}:Tiny", f"{MODULES}:Logits", f"{MODULES}:Choices"])
def test_every_image_of_the_training_folder_gets_its_class(model):
    root = write_images("pets", CLASSES).resolve()
    network = run(f"fit --model {model} --data pets --batch_size 4 --trainer.max_epochs 3").module.network
    rows = table(f"predict --resume {RUN} --data pets")
    assert sorted(Path(row["image"]) for row in rows) == sorted(root.rglob("*.png"))
    assert [row["label"] for row in rows] == [Path(row["image"]).parent.name for row in rows]
    assert [row["predicted"] for row in rows] == choices_of(network, rows)
    assert len({row["predicted"] for row in rows}) > 1


def test_a_checkpoint_of_stock_lightning_covers_the_folder_too():
    write_images("pets", CLASSES)
    trainer, module = L.Trainer(accelerator="cpu", logger=False), Logits()
    trainer.strategy.connect(module)
    trainer.save_checkpoint("stock.ckpt")
    rows = table(f"predict --model {MODULES}:Logits --ckpt_path stock.ckpt --data pets --batch_size 5")
    assert len(rows) == 18 and [row["predicted"] for row in rows] == choices_of(module, rows)
