"""From a table to folds, predictions and an exported model, for each task."""

import csv
import json
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from PIL import Image

from harness.crossval import results
from harness.errors import Interrupted
from harness.run.run import Run
from harness.run.saved import gather
from tests.helpers import RUN, SUBJECTS, cli, events, run, summary, weights
from tests.modules.test_tasks import expected_metrics

TABLE = f"--model {SUBJECTS}:Tiny --data set/labels.csv --batch_size 6 --lr 0.05 --trainer.max_epochs 4"
TASKS = {
    "single_label": "--data.label_column kind --data.task single_label --data.balance true",
    "multi_label": "--data.label_column colours --data.task multi_label --data.mixup 0.2",
    "regression": "--data.label_column price --data.task regression --data.color_jitter 0.01",
}


class Prices(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(192, 1), []

    def training_step(self, batch):
        self.seen += batch[1].flatten().tolist()
        return torch.nn.functional.huber_loss(self.layer(batch[0].flatten(1)), batch[1] / 1e5)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


@pytest.fixture
def table():
    """Twelve patients with three pictures each, whose red and green tell every label."""
    Path("set/images").mkdir(parents=True)
    random, rows = np.random.default_rng(0), {}
    for number in range(36):
        red, green = number % 2, number // 2 % 2
        pixels = random.integers(0, 100, (8, 8, 3)) + np.array([red, green, 0]) * 150
        Image.fromarray(pixels.astype(np.uint8)).save(f"set/images/{number:03}.png")
        colours = " ".join(["green"] * green + ["red"] * red)
        rows[f"{number:03}"] = (number // 3, ["-1", "+1"][red], colours, 250_000 + 9000 * red + number)
    with Path("set/labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "patient", "kind", "colours", "price"), *((a, *b) for a, b in rows.items())])
    return rows


@pytest.fixture(autouse=True)
def one_curve(monkeypatch):
    """Drawing them all would take longer than training."""
    whole = results.read_run

    def read_run(folder):
        return (found := whole(folder)) | {"curves": {"val/loss": found["curves"]["val/loss"]}}

    monkeypatch.setattr(results, "read_run", read_run)


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def labels_and_scores(task, rows, table):
    truths = [table[row["image"]] for row in rows]
    labels, columns = {
        "single_label": ([int(each[1] == "+1") for each in truths], ["p_-1", "p_+1"]),
        "multi_label": ([[name in each[2] for name in ("green", "red")] for each in truths], ["p_green", "p_red"]),
        "regression": ([[each[3]] for each in truths], ["predicted"]),
    }[task]
    return np.array(labels), np.array([[float(row[column]) for column in columns] for row in rows])


@pytest.mark.parametrize(
    ("task", "picture"),
    list(zip(TASKS, ("confusion_matrix", "average_precision", "predicted_against_true"), strict=True)),
)
def test_the_results_are_those_of_the_out_of_fold_predictions(task, picture, table, device):
    assert cli(f"crossval {TABLE} {TASKS[task]} --tf32 false --data.folds 2 --out cv", device) == 0
    rows, metrics = read_csv("cv/predictions.csv"), json.loads(Path("cv/results.json").read_text())["metrics"]
    assert sorted(row["image"] for row in rows) == sorted(table)
    assert len({(table[row["image"]][0], row["fold"]) for row in rows}) == 12
    folds = [labels_and_scores(task, [row for row in rows if row["fold"] == fold], table) for fold in "01"]
    for tag in expected_metrics(task, *folds[0]):
        values, found = [expected_metrics(task, *fold)[tag] for fold in folds], metrics[f"val/{tag}"]
        assert [found["mean"], found["std"]] == pytest.approx([np.mean(values), np.std(values, ddof=1)], 1e-3, 1e-3)
    assert "Over 2 folds" in Path("cv/report.html").read_text()
    assert summary(Path("cv/fold_0"))["metrics"]["val/beats_constant"] == 1
    assert {f"val/{picture}", "train/augmented_batch"} <= set(events("cv/fold_0").Tags()["images"])
    assert len(read_csv("cv/fold_0/per_class.csv")) == folds[0][1].shape[1]
    assert cli("export --resume cv/fold_0 --out model.pt2") == 0
    images = np.stack([Image.open(f"set/images/{row['image']}.png") for row in rows if row["fold"] == "0"])
    exported = torch.export.load("model.pt2").module()(torch.from_numpy(images).permute(0, 3, 1, 2))
    np.testing.assert_allclose(exported.detach(), folds[0][1], rtol=1e-5, atol=1e-4)


def test_it_continues_where_it_stopped_and_pools_nothing_else(table, monkeypatch, capsys):
    def interrupted(run, *given, execute=Run.execute):
        if run.config.settings.name == "fold 1":
            raise Interrupted(15)
        return execute(run, *given)

    line = f"crossval {TABLE} {TASKS['single_label']} --trainer.max_epochs 1 --data.folds 2 --out cv"
    with monkeypatch.context() as patch:
        patch.setattr(Run, "execute", interrupted)
        assert cli(line) == 143 and "--out cv" in capsys.readouterr().err
    first, text = Path("cv/fold_0/summary.json").stat().st_mtime_ns, Path("set/labels.csv").read_text()
    assert cli(f"{line} --lr 0.1") == 2 and "lr 0.05, not 0.1" in capsys.readouterr().err
    Path("set/labels.csv").write_text(text.replace("-1", "+1", 1))
    assert cli(line) == 2 and "The data has changed" in capsys.readouterr().err
    Path("set/labels.csv").write_text(text)
    assert cli(line) == 0 and Path("cv/fold_0/summary.json").stat().st_mtime_ns == first
    assert [run["name"] for run in gather([Path("cv")])[1]] == ["fold 0", "fold 1"]
    assert cli(f"fit {TABLE} {TASKS['single_label']} --trainer.max_epochs 1 --data.folds 2 --data.fold 1") == 0
    torch.testing.assert_close(weights("cv/fold_1"), weights(), rtol=0, atol=0)
    assert run("fit --config cv/final.yaml --data.val_fraction 0").summary["data"]["samples"] == {"train": 36}


def test_a_model_that_learns_nothing_is_called_so(table):
    assert cli(f"fit {TABLE} --data.label_column price --data.task regression --lr 1e-9 --trainer.max_epochs 1") == 0
    assert any("no better than a constant answer" in text for text in summary()["notices"])


def test_a_refused_request_leaves_nothing(table, capsys):
    assert cli(f"crossval --model {SUBJECTS}:Tiny --out cv") == 2 and "a folder, a table" in capsys.readouterr().err
    assert cli(f"crossval {TABLE} {TASKS['single_label']} --data.folds 13 --out cv") == 2
    assert "12 picture(s) or group(s)" in capsys.readouterr().err and not Path("cv").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("task", TASKS)
def test_each_task_trains_in_a_graph_as_it_does_without(task, table):
    line = f"fit {TABLE.replace(f'{SUBJECTS}:Tiny', 'simple_cnn')} {TASKS[task]} --lr 0.001 --tf32 false"
    eager, graphed = (run(f"{line} --cuda_graph {on}", device="cuda") for on in ("false", "true"))
    assert graphed.summary["environment"]["cuda_graph"]
    assert graphed.summary["metrics"]["val/loss"] == pytest.approx(eager.summary["metrics"]["val/loss"], rel=0.02)


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_a_module_of_ones_own_gets_its_numbers_unrounded(table, precision, device):
    options = f"--data.label_column price --data.task regression --precision {precision} --trainer.max_epochs 1"
    done = run(f"fit --model {__file__}:Prices --data set/labels.csv --batch_size 11 {options}", device=device)
    assert set(done.module.seen) == {row[3] for row in table.values()}
    assert done.module.layer.weight.itemsize == 2 and done.summary["skipped_steps"] == 0


@pytest.mark.parametrize(
    ("task", "precision", "device"),
    [
        ("regression", "16-true", "cpu"),
        *(
            pytest.param(task, precision, "cuda", marks=pytest.mark.gpu)
            for task in TASKS
            for precision in ("16-mixed", "bf16-master", "16-true")
        ),
    ],
)
def test_each_task_is_learnt_predicted_and_exported_in_half_precision(task, precision, device, table):
    options = f"{TASKS[task]} --precision {precision} --loss_scale 64 --data.val_fraction 0.5 --trainer.max_epochs 8"
    assert cli(f"fit {TABLE} {options}", device) == 0
    assert cli(f"predict --resume {RUN} --out found.csv", device) == 0
    labels, scores = labels_and_scores(task, rows := read_csv("found.csv"), table)
    metrics = expected_metrics(task, labels, scores)
    assert {tag: summary()["metrics"][f"val/{tag}"] for tag in metrics} == pytest.approx(metrics, 0.02)
    assert metrics["r2" if task == "regression" else "auroc"] > 0.5
    assert cli(f"export --resume {RUN} --out model.pt2", device) == 0
    assert cli("predict --exported model.pt2 --data set/labels.csv --out exported.csv", device) == 0
    by_image = {row["image"]: row for row in read_csv("exported.csv")}
    exported = labels_and_scores(task, [by_image[row["image"]] for row in rows], table)[1]
    np.testing.assert_allclose(exported, scores, atol=0.05 * np.ptp(scores))
