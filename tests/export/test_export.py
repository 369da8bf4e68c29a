"""An exported file repeats `predict`, given nothing but pixels."""

import csv
import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from tests.export.modules import ROWS
from tests.helpers import ROOT, RUN, SUBJECTS, cli, run, write_images
from tests.models.test_pretrained import saved_by_timm
from tests.subjects import Regression
from tests.test_files import disk_full_after

MODULES = ROOT / "tests/export/modules.py"
CLASSES = ["cat", "dog", "émeu"]


def fit(model, options=""):
    write_images("pets", CLASSES)
    return run(f"fit --model {model} --data pets --batch_size 4 --trainer.max_steps 3 {options}")


def predicted():
    """The images' pixels, and predict's classes and confidences."""
    with run(f"predict --resume {RUN} --data pets").predictions.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    pixels = np.stack([np.asarray(Image.open(row["image"])) for row in rows]).transpose(0, 3, 1, 2).copy()
    return pixels, [row["predicted"] for row in rows], [float(row["confidence"] or 0) for row in rows]


def test_a_pretrained_network_goes_from_a_folder_to_onnxruntime():
    saved_by_timm(side=8)
    described = fit("timm:local-dir:weights", "--model.pretrained true --precision 16-master").summary["data"]
    assert (described["mean"], described["std"]) == ([0.1, 0.2, 0.3], [0.4] * 3)
    Path("weights/model.safetensors").unlink()  # the checkpoint replaces them
    pixels, choices, confidences = predicted()
    shutil.rmtree("pets")
    assert cli(f"export --resume {RUN} --out out/pets.onnx") == 0
    (probabilities,) = onnxruntime.InferenceSession("out/pets.onnx").run(None, {"images": pixels})
    classes = json.loads(Path("out/pets.onnx.json").read_text())["classes"]
    assert classes == CLASSES and [classes[number] for number in probabilities.argmax(axis=1)] == choices
    assert probabilities.max(axis=1) == pytest.approx(confidences, abs=2e-3)
    Path("out/pets.onnx").rename("alone.onnx")
    Image.fromarray(pixels[7].transpose(1, 2, 0)).save("photo.png")
    assert cli("predict --exported alone.onnx --data photo.png --out photo.csv") == 0
    Path("alone.onnx").rename("out/pets.onnx")
    (row,) = csv.DictReader(Path("photo.csv").read_text("utf-8-sig").splitlines())
    assert [float(row[f"p_{name}"]) for name in CLASSES] == pytest.approx(probabilities[7], abs=1e-5)
    assert sorted(path.name for path in Path("out").iterdir()) == ["pets.onnx", "pets.onnx.json"]


@pytest.mark.parametrize("model", [f"{SUBJECTS}:Tiny", f"{MODULES}:LogProbabilities", f"{MODULES}:Dictionary"])
def test_any_classifier_exports_probabilities_for_any_batch_size(model):
    fit(model, "--data.mean '[0.1, 0.5, 0.3]' --data.std 0.6")
    pixels, choices, confidences = predicted()
    assert cli(f"export --resume {RUN} --out pets.pt2") == 0
    exported = torch.export.load("pets.pt2").module()
    for count in (1, 18):
        highest, numbers = exported(torch.from_numpy(pixels[:count])).max(dim=1)
        assert [CLASSES[number] for number in numbers] == choices[:count]
        assert highest.tolist() == pytest.approx(confidences[:count], abs=1e-5)


def test_another_module_exports_its_forward():
    run(f"fit --model {SUBJECTS}:Regression --trainer.max_steps 2")
    assert cli(f"export --resume {RUN} --out model.pt2") == 0
    inputs, module = torch.randn(7, 8), Regression.load_from_checkpoint(RUN / "checkpoints/last.ckpt")
    torch.testing.assert_close(torch.export.load("model.pt2").module()(inputs), module(inputs))


@pytest.mark.parametrize(("model", "status", "message"), [("Noisy", 1, "differs from"), ("Branches", 2, "cannot be")])
def test_a_failed_export_leaves_the_earlier_file(model, status, message, capsys):
    fit(f"{MODULES}:{model}")
    Path("out").mkdir()
    Path("out/pets.pt2").write_text("earlier")
    assert cli(f"export --resume {RUN} --out out/pets.pt2") == status
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in Path("out").iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("options", "message"),
    [("--resume run", "--out model.onnx"), ("--out a.pt2", "--resume"), ("--resume run --out a.pt", "end in .pt2")],
)
def test_an_incomplete_request_is_refused(options, message, capsys):
    assert cli(f"export {options}") == 2
    assert message in capsys.readouterr().err


def test_the_best_averaged_weights_are_the_ones_exported(capsys):
    done = fit(f"{SUBJECTS}:Tiny", "--trainer.max_steps 16 --ema 0.5 --monitor val/loss --monitor_goal max")
    assert done.summary["best"]["step"] < 16
    pixels, _, confidences = predicted()
    assert cli(f"export --resume {RUN} --out pets.pt2") == 0
    assert f"best.ckpt, from step {done.summary['best']['step']}\n" in capsys.readouterr().out
    highest = torch.export.load("pets.pt2").module()(torch.from_numpy(pixels)).amax(dim=1)
    assert highest.tolist() == pytest.approx(confidences, abs=1e-5)


@pytest.mark.parametrize(
    ("suffix", "precisions"), [("pt2", "32 16-true"), ("onnx", "32 16-true int8"), ("safetensors", "32")]
)
def test_no_sample_and_no_path_is_in_an_export(suffix, precisions, tmp_path):
    run(f"fit --model {MODULES}:KeepsItsData --trainer.max_steps 2")
    assert cli(f"export --resume {RUN.resolve()} --out out/model.{suffix} --precision {precisions}") == 0
    secrets = [row.numpy().tobytes() for row in (*ROWS, *ROWS.half())]
    secrets += [bytes(each) for each in (ROOT, tmp_path, Path(sys.prefix))]
    for file in Path("out").iterdir():
        contents = [file.read_bytes()]
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                contents += map(archive.read, archive.namelist())
        assert not [secret for secret in secrets for content in contents if secret in content], file
    if suffix == "pt2":
        elsewhere = torch.export.load("out/model.32.pt2").module().to("meta")
        assert elsewhere(ROWS.to("meta")).shape == (40, 3)


def test_a_full_disk_gives_one_line_and_leaves_nothing(capsys):
    fit(f"{SUBJECTS}:Tiny")
    for suffix in ("pt2", "onnx"):
        with disk_full_after(1000):
            assert cli(f"export --resume {RUN} --out new/folder/pets.{suffix}") == 1
        assert capsys.readouterr().err.splitlines()[-1].startswith("Error: Could not write to new/folder: File too")
        assert not Path("new").exists()
