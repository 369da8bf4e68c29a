"""Capturing on a real GPU."""

import json
import math
import sys
import threading
from pathlib import Path

import pytest
import torch

import harness
from harness.graphs.recorder import Pool, Recorder
from tests.graphs import habits
from tests.helpers import fitted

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


def test_a_capture_that_cuda_gives_up_on_leaves_the_device_usable():
    recorder, total = Recorder(torch.device("cuda", 0), lambda: None), torch.zeros(4, device="cuda")
    with pytest.raises(RuntimeError):
        recorder.capture(lambda: total.add_(1).sum().item(), Pool())
    torch.manual_seed(0)
    drawn = torch.rand(4, device="cuda")
    torch.manual_seed(0)
    recorder.capture(lambda: total.add_(torch.rand(4, device="cuda")), Pool())[0]()
    assert torch.equal(total, drawn)


def test_another_thread_may_use_cuda_throughout():
    done, rounds, errors = threading.Event(), [], []

    def busy():
        try:
            while not done.is_set():
                rounds.append((torch.randn(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")).sum().item())
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=busy)).start()
    try:
        module = fitted(harness.Trainer, habits.ManyShapes, "cuda", max_epochs=2)
    finally:
        done.set()
        thread.join()
    assert not errors and len(rounds) > 10 and all(map(math.isfinite, rounds))
    assert bool(module.trainer.summary["replay"]["training"]) == (sys.version_info >= (3, 12))


def test_growing_shapes_share_a_pool_as_large_as_the_largest_and_the_allocator_is_left_as_it_was():
    recorder, pool, replays = Recorder(torch.device("cuda", 0), lambda: None), Pool(), []
    settings, total = torch.cuda.memory._snapshot()["allocator_settings"], torch.zeros((), device="cuda")
    before = torch.cuda.memory_reserved()
    for mib in range(100, 201, 25):
        replays.append(recorder.capture(lambda n=mib: total.add_(torch.ones(n * 2**18, device="cuda")[-1]), pool)[0])
    assert torch.cuda.memory_reserved() - before < 240 * 2**20  # apart, they would take 750
    for replay in replays:
        replay()
    assert total == 5 and torch.cuda.memory._snapshot()["allocator_settings"] == settings
