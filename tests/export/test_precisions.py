"""Narrow exports, and the verdict on them."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy import stats

from harness import Classifier
from harness.export import trial
from harness.export.formats import Loaded
from harness.export.verdict import judge
from tests.export.test_export import CLASSES, MODULES, fit, predicted
from tests.helpers import LAST, RUN, SUBJECTS, cli, run, write_images


def test_an_overflow_stays_wide_and_a_ruined_int8_is_not_shipped(capsys):
    for flaw, precision in (("overflow", "16-true"), ("outlier", "int8")):
        for split in ("train", "val"):
            write_images(f"{flaw}/{split}", CLASSES, count=10, seed=len(split))
        model = f"--model {MODULES}:Brightness --model.flaw {flaw}"
        folder = run(f"fit {model} --data {flaw} --batch_size 4 --trainer.max_steps 1").folder
        assert cli(f"export --resume {folder} --out {flaw}.onnx --precision {precision} 32 --tolerance 0.1") == 0
    overflow, outlier = (json.loads(Path(f"{flaw}.report.json").read_text()) for flaw in ("overflow", "outlier"))
    assert overflow["verdict"]["safe"] == ["16-true"] and overflow["files"][1]["changed"] == 0
    assert overflow["files"][1]["kept_fp32"] == ["forward"]
    assert (outlier["verdict"]["use"], outlier["verdict"]["unsafe"]) == ("32", ["int8"])
    assert (
        "Ship outlier.32.onnx" in capsys.readouterr().out and "Ship outlier" in Path("outlier.report.html").read_text()
    )
    paths = sorted(Path("outlier/val").rglob("*.png"))
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths]).transpose(0, 3, 1, 2).copy()
    for result in outlier["files"]:
        session = onnxruntime.InferenceSession(result["file"])
        classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
        (probabilities,) = session.run(None, {"images": pixels})
        right = [
            classes[number] == path.parent.name for number, path in zip(probabilities.argmax(1), paths, strict=True)
        ]
        assert probabilities.dtype == np.float32 and result["metric"] == pytest.approx(np.mean(right))
        assert not [path for path in pixels if path.tobytes() in Path(result["file"]).read_bytes()]
        assert bytes(Path.cwd()) not in Path(result["file"]).read_bytes()


@pytest.mark.parametrize(("precision", "dtype"), [("16-true", torch.float16), ("bf16", torch.bfloat16)])
def test_a_half_program_keeps_its_input_and_output(precision, dtype):
    fit(f"{MODULES}:Attends" if dtype == torch.float16 else f"{SUBJECTS}:Tiny")
    pixels, _, confidences = predicted()
    assert cli(f"export --resume {RUN} --out pets.pt2 --precision {precision}") == 0
    module = torch.export.load("pets.pt2").module()
    assert {param.dtype for param in module.parameters()} == {dtype}
    probabilities = module(torch.from_numpy(pixels))
    assert probabilities.dtype == torch.float32
    assert probabilities.amax(dim=1).tolist() == pytest.approx(confidences, abs=8 * torch.finfo(dtype).eps)
    assert module.to("meta")(torch.from_numpy(pixels).to("meta")).shape == (18, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("made_on", ["cpu", "cuda"])
def test_a_program_runs_wherever_it_was_made(made_on):
    write_images("pets", CLASSES)
    run(f"fit --model {MODULES}:Attends --data pets --batch_size 4 --trainer.max_steps 3", device=made_on)
    pixels, _, confidences = predicted()
    assert cli(f"export --resume {RUN} --out pets.pt2 --precision 32 16-true bf16-true", made_on) == 0
    for name in ("pets.32.pt2", "pets.16-true.pt2", "pets.bf16-true.pt2"):
        for device in ("cpu", "cuda"):
            probabilities = torch.export.load(name).module().to(device)(torch.from_numpy(pixels).to(device))
            assert probabilities.amax(dim=1).tolist() == pytest.approx(confidences, abs=0.03)
    runtimes = {each["runtime"] for each in json.loads(Path("pets.report.json").read_text())["files"]}
    assert all((torch.cuda.get_device_name() in each) == (made_on == "cuda") for each in runtimes)


def test_timm_loads_the_weights_of_a_network_with_its_own_arguments():
    fit("timm:test_resnet", "--data.image_size 8 --model.kwargs '{stem_width: 8}'")
    pixels, _, confidences = predicted()
    assert cli(f"export --resume {RUN} --out pets.safetensors --precision fp16") == 0
    assert load_file("pets.safetensors")["fc.weight"].dtype == torch.float16
    notes = json.loads(Path("pets.safetensors.json").read_text())
    network = timm.create_model("test_resnet", num_classes=3, stem_width=8, checkpoint_path="pets.safetensors").eval()
    assert Classifier.load_from_checkpoint(LAST).network.conv1[0].out_channels == network.conv1[0].out_channels == 8
    mean, std = (torch.tensor(notes[key])[:, None, None] for key in ("mean", "std"))
    probabilities = network((torch.from_numpy(pixels) / 255 - mean) / std).softmax(dim=1)
    assert probabilities.amax(dim=1).tolist() == pytest.approx(confidences, abs=5e-3)
    assert notes["interpolation"] == network.pretrained_cfg["interpolation"]


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(trial, "_ROUND_S", 0)


def compared(task, labels, *answers, size=100, units=None):
    files = {}
    for precision, outputs in zip(("32", "int8"), answers, strict=True):
        Path(precision).write_bytes(b"x" * (400 if precision == "32" else size))
        files[Path(precision)] = Loaded(outputs.__getitem__, {"precision": precision}, "")
    return trial.try_files(files, [(torch.arange(len(labels)), labels)], task, None, units)


@pytest.mark.parametrize(
    ("count", "spoilt", "use", "words"),
    [(2000, 0, "int8", "25% of the size"), (40, 0, None, "too small"), (2000, 100, "32", "beyond the 1-point")],
)
def test_verdicts(count, spoilt, use, words):
    labels = torch.arange(count) % 2
    right = torch.eye(2)[labels]
    found = compared("single_label", labels, right, torch.cat([1 - right[:spoilt], right[spoilt:]]))
    assert judge(found).use == use and words in judge(found).headline
    assert (found.results[1].changed, found.results[1].change.mean) == pytest.approx((spoilt / count, -spoilt / count))
    constant = torch.eye(2)[0 * labels]
    assert "constant answer" in judge(compared("single_label", labels, constant, constant)).headline


@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_more_pictures_of_the_same_patients_are_no_further_evidence(task):
    truth = torch.tensor([[1.0, -1], [-1, 1]]).repeat(8, 1)
    wide, narrow = (0.4 * torch.cat([-truth[:wrong], truth[wrong:]]) for wrong in (5, 7))
    labels = {"single_label": truth.argmax(dim=1), "multi_label": (truth > 0).float(), "regression": truth}[task]
    columns, units = (labels, wide, narrow), np.arange(16).repeat(30)
    patients = compared(task, *columns)
    grouped, apart = (compared(task, *(each[units] for each in columns), units=given) for given in (units, None))
    assert grouped.results[1].change == pytest.approx(patients.results[1].change, abs=1e-6)
    assert (patients.learnt, grouped.learnt, apart.learnt) == (False, False, True)


def test_as_many_samples_as_it_asks_for_settle_the_question():
    def verdict(count):
        labels = torch.arange(count) % 2
        return judge(compared("single_label", labels, torch.eye(2)[labels], torch.eye(2)[labels]))

    asked = int(re.search(r"About (\d+) samples", verdict(6).reasons[-1])[1])
    assert (verdict(asked).use, verdict(int(0.8 * asked)).use) == ("int8", None)


def test_a_safe_file_that_gains_nothing_is_not_shipped(monkeypatch):
    monkeypatch.setattr(trial, "_seconds", lambda runs, inputs: [1.0, 1.0])
    labels = torch.arange(400) % 2
    verdict = judge(compared("single_label", labels, torch.eye(2)[labels], torch.eye(2)[labels], size=390))
    assert (verdict.use, verdict.safe) == ("32", ["int8"]) and "hardly smaller or faster" in verdict.headline


def test_each_task_has_its_metric_and_its_interval():
    random = torch.Generator().manual_seed(0)
    numbers = torch.randn(300, 2, generator=random).double()
    wide, narrow = (numbers + scale * torch.randn(300, 2, generator=random) for scale in (0.1, 0.2))
    result = compared("regression", numbers, wide, narrow).results[1]
    errors = [((each - numbers) / numbers.std(dim=0, correction=0)).abs().mean(dim=1) for each in (narrow, wide)]
    assert result.change[1:] == pytest.approx(tuple(stats.ttest_rel(*errors).confidence_interval())) and not result.safe
    labels, perfect = (numbers > 0).float(), numbers.sigmoid()
    results = compared("multi_label", labels, perfect, (perfect + 0.3 * narrow.flip(0)).sigmoid()).results
    assert results[0].metric == pytest.approx(1) and results[1].safe is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("a.pt2 --precision int8", "ends in .onnx"),
        ("a.onnx --precision bf16-true", "ends in .pt2 or .safetensors"),
        ("a.onnx --precision 16-mixed", "a way to train"),
        ("a.safetensors --precision 32 16-true", "one precision at a time"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(options, message, capsys):
    assert cli(f"export --resume run --out {options}") == 2
    assert message in capsys.readouterr().err
