"""`bench` and `compare`, from the plan to the saved results."""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from harness.callbacks import nvml, step_timer
from harness.config.options import from_arguments
from harness.report.stats.findings import groups_of
from harness.study.bench import Bench, Timeline
from harness.study.cell import SharedGpu
from harness.study.plan import make_plan
from tests.helpers import ROOT, SUBJECTS, TINY, cli, curve

STUDIED = f"compare --model {SUBJECTS}:Studied --steps 8 --precision 32 bf16-mixed"


def study(line, device="cpu"):
    assert cli(f"{line} --out out", device) == 0
    return json.loads(Path("out/results.json").read_text())


def test_repeats_are_paired_and_interleaved():
    arguments = "--precision 32,16-master,O2 --repeats 2 --seed_everything 7 --loss_scale 128"
    plan = make_plan("compare", from_arguments(arguments.split(), "compare"))
    assert [(cell.label, cell.seed) for cell in plan.cells] == [
        *[("32", 7), ("16-master", 7), ("16-master (2)", 7)],
        *[("16-master", 8), ("16-master (2)", 8), ("32", 8)],
    ]
    assert [dict(plan.options(cell))["loss_scale"] for cell in plan.cells[:2]] == [None, 128]


def test_a_precision_compared_with_itself_shows_no_difference():
    results = study(f"compare {TINY} --data.flip true --precision 32 32 --repeats 2 --steps 9 --metric test/loss")
    first, second = groups_of(results)[0].rows
    assert tuple(second.difference) == (0, 0, 0)
    assert first.deviation("metric") > 0
    assert {
        "train_s",
        "train_loss",
        "host_rss_mib",
        "test_s",
        "test_loss",
        "test_acc",
        "skipped_steps",
    } <= first.results[0]["figures"].keys()
    assert curve("train/loss", "out/runs/subjects.py_Tiny/batch_16/32_seed_1")[-1][1] == first.values("train_loss")[1]
    assert {path.name for path in Path("out").glob("re*")} == {"results.json", "results.csv", "report.html"}


def test_a_planted_accuracy_loss_is_reported():
    results = study(f"{STUDIED} --model.fault accuracy --repeats 2")
    assert groups_of(results)[0].rows[1].difference == pytest.approx((-0.2, -0.2, -0.2), abs=1e-5)
    (verdict,) = results["verdicts"]
    assert verdict["use"] == "32" and "-20.00 points" in verdict["reasons"][0] and "worse than" in verdict["reasons"][0]


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("kill", "crashed", "killed by SIGKILL"),
        ("raise", "crashed", "RuntimeError: planted"),
        ("memory", "out_of_memory", "Out of memory in bf16-mixed"),
        ("diverge", "diverged", "loss was infinite or NaN"),
    ],
)
def test_a_failing_cell_is_a_result_and_touches_no_other(device, fault, status, message):
    results = study(f"{STUDIED} 64 --model.fault {fault} --repeats 1", device)
    assert [result["status"] for result in results["cells"]] == ["finished", status, "finished"]
    assert message in results["cells"][1]["message"]
    assert results["verdicts"][0]["use"] != "bf16-mixed"
    assert message in Path("out/report.html").read_text()


def test_an_interrupted_study_continues_and_another_is_refused(capsys):
    Path("study.pid").write_text(str(os.getpid()))
    line, saved = f"{STUDIED} --model.fault interrupt --repeats 1", Path("lightning_logs/compare_0/results.json")
    assert cli(line) == 143
    (first,) = json.loads(saved.read_text())["cells"]
    assert cli(line) == 0
    cells = json.loads(saved.read_text())["cells"]
    assert cells[0] == first and [result["status"] for result in cells] == ["finished"] * 2
    assert cli(f"{line} --steps 9 --out {saved.parent}") == 2
    assert "other settings" in capsys.readouterr().err and json.loads(saved.read_text())["cells"] == cells


@pytest.mark.parametrize(
    ("line", "message"),
    [("bench --model vgg61", "Did you mean 'vgg16'"), (f"{STUDIED} --metric val/ac --goal max", "one of: .*val/acc")],
)
def test_bad_input_stops_a_study(line, message, capsys):
    assert cli(line) == 2
    assert re.search(message, capsys.readouterr().err)


def test_bench_counts_each_kinds_arithmetic_and_shows_an_unsupported_mode(device):
    line = "bench --model conv_probe --batch_size 8 --data.samples 64 --optimizer adam --precision 32 16-true --steps 3"
    results = study(line, device)
    by_kind = {group.kind: group.rows for group in groups_of(results)}
    forward = 2 * 8 * 2048 * 2048
    for kind, passes in (("inference", 1), ("forward_backward", 2), ("train", 2)):  # the input needs no gradient
        figures = by_kind[kind][0].results[0]["figures"]
        assert figures["timed_steps"] == 3
        assert figures["tflops"] * figures["step_ms"] * 1e9 == pytest.approx(passes * forward)
    assert by_kind["train"][1].failures == {"unsupported": 1}


@pytest.mark.parametrize(("processes", "notices"), [(None, 0), (1, 0), (2, 1)])
def test_only_a_second_process_counts_as_sharing(monkeypatch, caplog, processes, notices):
    monkeypatch.setattr(nvml, "Card", lambda device: SimpleNamespace(processes=lambda: processes))
    SharedGpu().on_train_end(None, SimpleNamespace(device=torch.device("cuda")))
    assert len(caplog.records) == notices


@pytest.mark.gpu
def test_a_shared_gpu_is_noted_in_the_report():
    neighbour = torch.zeros(1, device="cuda")
    if not nvml.Card(neighbour.device).processes():
        pytest.skip("NVML lists no processes here")
    study("bench --batch_size 8 --data.samples 64 --precision 32 --kind train --steps 3", "cuda")
    assert "Another process had this GPU open" in Path("out/report.html").read_text()


def test_a_time_limit_counts_steps_that_are_launched_but_not_yet_run():
    plan = make_plan("bench", [("seconds", 2)])
    bench = Bench(plan, plan.cells[0], print)
    bench.timeline = Timeline(None)
    bench._record(step_timer.Timing(step_ms=400, wait_ms=0, host_ms=0.1, samples=8))
    assert bench._seconds_launched(steps=10, elapsed=0.5) == 4
    assert bench._seconds_launched(steps=10, elapsed=7) == 7


def test_a_burn_in_keeps_a_bounded_timeline():
    timeline = Timeline(None)
    for second in range(1, 5001):
        timeline.add_step(second)
        timeline.sample(second)
    assert 60 <= len(timeline.points) < 120
    steps = sum(point["steps"] for point in timeline.points)
    assert sum(point["steps"] * point["step_ms"] for point in timeline.points) == pytest.approx(steps * (steps + 1) / 2)


SMALL = "--batch_size 2 --data synthetic --data.samples 4 --repeats 1 --steps 1"
SMALL_NETWORK = f"{SMALL} --model torchvision:squeezenet1_1 --data.image_size 32"


@pytest.mark.parametrize(
    ("line", "cells"),
    [
        (f"bench --config conv_probe {SMALL}", 4),
        (f"compare --config precision_study {SMALL} --batch_size 4", 3),
        (f"compare --config simple_cnn_epoch {SMALL}", 2),
        (f"bench --config vgg16_step {SMALL_NETWORK}", 3),
        (f"bench --config gpu_latency {SMALL_NETWORK}", 6),
        (f"bench --config gpu_burn_in {SMALL_NETWORK} --steps 2000000 --seconds 0.2", 1),
    ],
)
def test_the_workloads_run_in_a_shrunken_form(line, cells):
    assert [result["status"] for result in study(line)["cells"]] == ["finished"] * cells


@pytest.mark.parametrize(
    ("model", "metric"), [("transformer.py:Sorter", "val/token_acc"), ("gan.py:RingGan", "val/radius_error")]
)
def test_the_examples_go_through_compare_and_bench(device, model, metric):
    results = study(f"compare --model {ROOT}/examples/{model} --metric {metric} --steps 14 --repeats 1", device)
    assert [(result["status"], result["metric"]) for result in results["cells"]] == [("finished", metric)] * 4
    assert cli(f"bench --model {ROOT}/examples/{model} --precision 16-master --steps 2 --out timed", device) == 0
    assert [result["status"] for result in json.loads(Path("timed/results.json").read_text())["cells"]] == [
        "finished"
    ] * 3
