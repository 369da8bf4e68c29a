"""`predict` names every file that it is given, and its class."""

import csv
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from PIL import Image

from harness.data.samples import Split
from harness.export import predictions
from harness.export.table import PredictionTable
from tests.export.modules import Logits
from tests.helpers import ROOT, RUN, SUBJECTS, cli, run, write_images

MODULES = ROOT / "tests/export/modules.py"
CLASSES = ["cat", "dog", "emu"]
PREPARED = "--data.image_size 8 --data.mean 0.5 --data.std 0.25"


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
    rows = table(f"predict --model {MODULES}:Logits --ckpt_path stock.ckpt --data pets --batch_size 5 {PREPARED}")
    assert len(rows) == 18 and [row["predicted"] for row in rows] == choices_of(module, rows)


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize(
    ("task", "column", "answers"),
    [
        ("single_label", "sign", ["p_+1", "p_-1", "p_@home"]),
        ("multi_label", "tags", ["p_a", "p_b"]),
        ("regression", "age", ["predicted"]),
    ],
)
def test_a_table_gets_its_own_names_back_from_a_run_and_from_its_export(task, column, answers):
    write_images("images", ["all"], count=12)
    lines = [[at, ("-1", "+1", "@home")[at % 3], ("a", "b", "a b")[at % 3], 1000 + at] for at in range(12)]
    with Path("labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["image", "sign", "tags", "age"], *([f"images/all/{at}.png", *rest] for at, *rest in lines)]
        )
    data = f"--data labels.csv --data.label_column {column}"
    module = run(f"fit --model {SUBJECTS}:Tiny {data} --data.task {task} --batch_size 4 --trainer.max_steps 2").module
    assert cli(f"predict --resume {RUN} --data labels.csv --out run.csv") == 0
    assert (
        cli(f"export --resume {RUN} --out model.pt2") == cli(f"predict --exported model.pt2 {data} --out file.csv") == 0
    )
    pixels = np.stack([np.asarray(Image.open(f"images/all/{at}.png")) for at in range(12)])
    outputs = module.eval()((torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).detach()
    expected = {"single_label": outputs.softmax(1), "multi_label": outputs.sigmoid(), "regression": outputs}[task]
    for rows in map(rows_of, ("run.csv", "file.csv")):
        assert [row["image"] for row in rows] == [row["image"] for row in rows_of("labels.csv")]
        assert [row["label"] for row in rows[:3]] == {
            "sign": ["-1", "+1", "'@home"],
            "tags": ["a", "b", "a b"],
            "age": ["1000.0", "1001.0", "1002.0"],
        }[column]
        assert np.array([[float(row[name]) for name in answers] for row in rows]) == pytest.approx(
            expected.numpy(), rel=1e-4
        )
    assert cli(f"predict --resume {RUN} --data labels.csv --out labels.csv") == 2


def test_predictions_are_written_as_they_come_and_large_outputs_in_parts(monkeypatch):
    write_images("pets", CLASSES)
    run(f"fit --model {MODULES}:Logits --data pets --batch_size 4 --trainer.max_steps 1")
    monkeypatch.setattr(predictions, "PART_BYTES", 60)
    done = run(f"predict --resume {RUN} --data pets")
    parts = [torch.load(path) for path in sorted(done.folder.glob("predictions.*.pt"))]
    assert [len(part) for part in parts] == [2, 2, 1] and not done.trainer.predict_loop.predictions
    logits = torch.cat([batch for part in parts for batch in part])
    assert [float(row["p_dog"]) for row in rows_of(done.predictions)] == pytest.approx(
        logits.softmax(1)[:, 1].tolist(), rel=1e-4
    )


def test_weights_of_a_users_own_data_are_never_given_a_guessed_size_or_normalisation(capsys):
    write_images("pets", CLASSES, side=6)
    module = run(f"fit --model {SUBJECTS}:Tiny --data {MODULES}:OwnPictures --data.side 6 --trainer.max_steps 9").module
    for command in ("predict", "validate", "export --out a.pt2"):
        assert cli(f"{command} --resume {RUN} --data pets --data.std 1") == 2
        assert "with --data.image_size SIDE --data.mean '[R, G, B]'. " in capsys.readouterr().err
    told = f"--resume {RUN} --data.image_size 6 --data.mean 0 --data.std 1"
    rows = table(f"predict {told} --data pets")
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(row["image"])) for row in rows])).permute(0, 3, 1, 2)
    expected = module.eval()(pixels / 255).softmax(dim=1).detach()
    assert [float(row["p_dog"]) for row in rows] == pytest.approx(expected[:, 1].tolist(), abs=1e-5)
    validated = run(f"validate {told} --data pets").summary
    assert validated["data"]["samples"] == {"val": 18}
    assert validated["metrics"]["val/acc"] == pytest.approx(np.mean([row["predicted"] == row["label"] for row in rows]))
    (alone,) = table(f"predict {told} --data {rows[0]['image']}")
    assert float(alone["p_1"]) == pytest.approx(expected[0, 1].item(), abs=1e-5)


def test_a_run_refuses_another_size_or_normalisation_than_its_own(capsys):
    write_images("pets", CLASSES)
    run(f"fit --model {SUBJECTS}:Tiny --data pets --data.mean 0.4 --batch_size 4 --trainer.max_steps 1")
    assert cli(f"export --resume {RUN} --data.mean '[0.4, 0.4, 0.4]' --out pets.safetensors") == 0
    bare = f"predict --model {SUBJECTS}:Tiny --init_from pets.safetensors --data pets"
    for line in (f"predict --resume {RUN}", f"export --resume {RUN} --out a.pt2", bare):
        for option in ("--data.mean 0.5", "--data.image_size 12"):
            assert cli(f"{line} {option}") == 2 and "The weights were trained" in capsys.readouterr().err
    assert table(bare) == table(f"predict --resume {RUN} --data pets")


def test_many_classes_get_six_decimals_and_an_output_that_is_not_finite_gets_no_class(caplog):
    split = Split.whole(torch.zeros(2, 1, 1, 3), torch.tensor([0, 1]))
    many = PredictionTable(split, [f"c{at}" for at in range(200)], "single_label", final=True)
    given = torch.stack([(torch.arange(200.0) / 10).softmax(0), torch.full([200], torch.nan)])
    with many.writing(Path("many.csv")) as write:
        write(many.lines([0, 1], given))
    sound, spoilt = rows_of("many.csv")
    assert [float(sound[f"p_c{at}"]) for at in range(200)] == pytest.approx(given[0].tolist(), abs=5.1e-7)
    assert (sound["predicted"], spoilt["predicted"]) == ("c199", "") and "not finite for 1 image" in caplog.text
