"""Studies over other options than the precision."""

import csv
import json
import shlex
from pathlib import Path

import pytest

from harness.config.options import from_arguments
from harness.errors import InputError
from harness.study.plan import make_plan
from tests.helpers import TINY, cli, run


def plan_of(line):
    command, *rest = shlex.split(line)
    return make_plan(command, from_arguments(rest, command))


@pytest.mark.parametrize(
    "line",
    [
        "--lr 0.1 0.2",
        "--lr 0.1,0.2",
        "--lr [0.1,0.2]",
        "--vary lr 0.1 0.2",
        "--vary lr=0.1,0.2",
        "--lr 5 --vary lr 0.1, 0.2",
    ],
)
def test_spellings_of_one_study(line):
    plan = plan_of(f"compare --repeats 1 {line}")
    assert [(cell.precision, dict(plan.options(cell))["lr"]) for cell in plan.cells] == [("32", "0.1"), ("32", "0.2")]


def test_varied_options_multiply_and_a_config_can_hold_them():
    Path("study.yaml").write_text(
        "compare:\n  vary:\n    data.mean: [[0.1, 0.2, 0.3], 0.5]\n    loss-scale: [8, dynamic]\n"
    )
    plan = plan_of("compare --config study.yaml --vary precision 32 16 --repeats 1")
    options = [dict(plan.options(cell)) for cell in plan.cells]
    assert [(each["data.mean"], each["loss_scale"]) for each in options[:4]] == [
        ("[0.1, 0.2, 0.3]", scale) for scale in (None, "8", None, "dynamic")
    ]
    assert len(options) == 8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare --vary", "an option and its values"),
        ("compare --vary model.momentum", "an option and its values"),
        ("compare --vary seed_everything 1 2", "sets 'seed_everything' itself"),
        ("compare --steps 5 --vary trainer.max_epochs 1 2", "cannot be varied"),
        ("compare --vary loss_scale 8 16", "neither is in --precision"),
        ("compare --max_repeats 5", "applies to --repeats auto"),
        ("compare --repeats auto --max_repeats 2", "at least 3"),
        ("bench --repeats auto", "applies to compare"),
        ("compare --repeats 1000" + "".join(f" --vary model.{key} 1 2 3 4 5 6" for key in "abc"), "216,000 runs"),
    ],
)
def test_bad_requests(line, message):
    with pytest.raises(InputError, match=message):
        plan_of(line)


def test_each_value_trains_as_fit_does_and_gets_a_column(capsys):
    line = f"{TINY} --trainer.max_epochs 2"
    assert cli(f"compare {line} --lr 0.1 0.001 --repeats 1 --out out") == 0
    assert ["lr=0.1", "lr=0.001"] in [text.split() for text in capsys.readouterr().out.splitlines()]
    with Path("out/results.csv").open(encoding="utf-8-sig") as file:
        losses = {row["lr"]: float(row["test_loss"]) for row in csv.DictReader(file)}
    metrics = run(f"fit {line} --lr 0.001 --test_after_fit true").summary["metrics"]
    assert losses["0.001"] == pytest.approx(metrics["test/loss"]) != losses["0.1"]
    result = json.loads(Path("out/results.json").read_text())["cells"][1]
    assert result["validation"]["val/loss"][-1] == pytest.approx([14, metrics["val/loss"]])
    page = Path("out/report.html").read_text()
    assert "--lr 0.1 0.001 --repeats 1 --out out" in page and "100 train, 12 val, 12 test samples" in page
    assert cli(f"compare {line} --vary model.momentun 0.1 0.2 --out typo") == 2 and not Path("typo").exists()
