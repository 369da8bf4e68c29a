"""Capturing on a real GPU."""

import json
from pathlib import Path

import pytest
import torch

from harness.graphs.recorder import Pool, Recorder

pytestmark = pytest.mark.gpu


def test_captures_and_replays_launch_kernels_on_the_callers_stream_alone():
    recorder, total = Recorder(torch.device("cuda", 0), lambda: None), torch.zeros(4, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profiler:
        total.add_(1)
        for _ in range(4):
            recorder.capture(lambda: total.add_(1), Pool())[0]()
        assert total.tolist() == [5] * 4
    profiler.export_chrome_trace("trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert len({event["args"]["stream"] for event in events if event.get("cat") == "kernel"}) == 1


def test_replays_draw_the_random_numbers_that_eager_calls_would():
    recorder, drawn = Recorder(torch.device("cuda", 0), lambda: None), []
    torch.manual_seed(0)
    for _ in range(3):
        replay, numbers = recorder.capture(lambda: torch.rand(8, device="cuda"), Pool())
        for _ in range(2):
            replay()
            drawn.append(numbers.clone())
    torch.manual_seed(0)
    assert all(torch.equal(each, torch.rand(8, device="cuda")) for each in drawn)
