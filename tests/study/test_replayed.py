"""Cells whose steps are replayed, as they are on a GPU."""

from pathlib import Path

import pytest

from harness.config.options import from_arguments
from harness.graphs import recorder
from harness.study.cell import measure
from harness.study.plan import make_plan
from tests.graphs.tape import TapeRecorder
from tests.helpers import TINY, words


@pytest.fixture(autouse=True)
def taped(monkeypatch):
    monkeypatch.setattr(recorder, "recorder_for", TapeRecorder)


def cells(line):
    command, *rest = words(line)
    plan = make_plan(command, from_arguments([*rest, "--precision", "32", "--repeats", "1"], command))
    return [measure(plan, cell, Path("cell"), print) for cell in plan.cells]


def test_bench_replays_each_kind_and_counts_its_arithmetic_eagerly():
    replayed, eager = (cells(f"bench {TINY} --steps 8 {extra}") for extra in ("", "--cuda_graph false"))
    assert [each["environment"]["cuda_graph"] for each in replayed] == [True] * 3
    for ours, theirs in zip(replayed, eager, strict=True):
        work = [each["figures"]["tflops"] * each["figures"]["step_ms"] for each in (ours, theirs)]
        assert work[0] == pytest.approx(work[1])


def test_a_replayed_comparison_keeps_every_batchs_own_loss():
    (replayed,), (eager,) = (cells(f"compare {TINY} --steps 14 {extra}") for extra in ("", "--cuda_graph false"))
    assert replayed["environment"]["cuda_graph"]
    assert dict(replayed["curve"]) == pytest.approx(dict(eager["curve"]), rel=1e-4)
