"""`profile` on modules with a planted cause."""

import json
from pathlib import Path

import pytest
import torch

from harness.profiling.advice import advise
from harness.profiling.trace import Trace, busy_time, kernel_figures
from harness.profiling.waits import Waits
from tests.helpers import ROOT, RUN, TINY, cli
from tests.profiling import planted

PLANTED = f"--model {planted.__file__}:Planted"
MIB = 2**20


def profile(line, device="cpu", check_clock=True):
    assert cli(f"profile {line} --out out", device) == 0
    saved = json.loads(Path("out/results.json").read_text())
    time = saved["time"]
    assert min(parts := [time[f"{part}_ms"] for part in ("data", "host", "device")]) >= 0 and time["device_ms"] > 0
    assert not check_clock or sum(parts) == pytest.approx(time["clock_ms"], rel=0.05)
    assert 2 <= len(saved["advice"]) <= 3
    return saved, [change["cause"] for change in saved["advice"]]


def test_a_loader_that_stalls_on_one_batch_in_eight(device):
    saved, causes = profile(f"{PLANTED} --model.fault stall --steps 16", device)
    assert causes[0] == "data" and "stalls on one batch in 8" in saved["advice"][0]["text"] and "wait" not in causes
    assert 0.9 * 200 / 8 < saved["time"]["data_ms"] < 2 * 200 / 8
    events = json.loads(Path("out/trace.json").read_text())["traceEvents"]
    assert max(event["dur"] for event in events if event.get("name") == "data") > 199_000


def test_an_item_in_the_step(device, capsys):
    saved, causes = profile(f"{PLANTED} --model.fault item --steps 8", device, check_clock=False)
    line = next(at for at, text in enumerate(Path(planted.__file__).read_text().splitlines(), 1) if ".item()" in text)
    (wait,) = [wait for wait in saved["waits"] if wait["in_your_code"]]
    assert (wait["line"], wait["per_step"]) == (line, 1) and (device == "cpu" or wait["ms"] > 0)
    assert "wait" in causes and f"planted.py:{line}" in capsys.readouterr().out.split("would help most")[1]
    # Its rank depends on what else the machine is doing, so it is checked on a step that is half the host's.
    saved["time"] |= {"wall_ms": 2.0, "host_ms": 1.0, "device_ms": 1.0, "data_ms": 0.0}
    assert advise(saved | {"layers": []})[0]["cause"] == "wait"


def test_one_oversized_layer(device):
    rows, width = (64, 1024) if device == "cpu" else (2048, 8192)
    saved, causes = profile(
        f"{PLANTED} --model.fault layer --model.rows {rows} --model.width {width} --steps 32", device
    )
    top = saved["layers"][0]
    assert causes[0] == "layer" and "network.middle" in saved["advice"][0]["text"]
    assert (top["name"], top["parameters"]) == ("network.middle", width * (width + 1))
    assert min(top["forward_ms"], top["backward_ms"]) > 0
    assert saved["kernel_kinds"][0]["name"] == "Convolutions and matrix products"
    held = {holder["name"]: holder for holder in saved["memory"]["holders"]}
    for kind in ("Weights and buffers", "Optimizer state", "Gradients"):
        assert held[kind]["layers"][0] == {"name": "network.middle", "mib": 4 * top["parameters"] / MIB}
    tracked = saved["memory"]["over_time"]
    peak = sum(holder["mib"] for name, holder in held.items() if name in tracked)
    assert max(map(sum, zip(*tracked.values(), strict=True))) == pytest.approx(peak, rel=0.02)
    page = Path("out/report.html").read_text()
    assert page.count("<img") == 3 and page.index("One layer, network.middle") < page.index("<img")


@pytest.mark.parametrize(
    "line",
    [f"{TINY} --precision 16-master --trainer.accumulate_grad_batches 2", f"--model {ROOT}/examples/gan.py:RingGan"],
)
def test_other_kinds_of_step(device, line):
    saved, _ = profile(f"{line} --steps 64", device)
    assert sum(layer["share"] for layer in saved["layers"]) == pytest.approx(1)
    assert any(layer["kind"] and layer["backward_ms"] for layer in saved["layers"])
    assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()


def test_what_needs_validation_or_ends_with_the_run_does_not_stop_a_measurement():
    line = f"--model {planted.__file__}:Scheduled --trainer.limit_train_batches 2 --steps 8"
    assert cli(f"profile {line} --out profiled") == cli(f"bench {line} --kind train --precision 32 --out timed") == 0
    assert json.loads(Path("profiled/results.json").read_text())["time"]["timed_steps"] == 8
    assert json.loads(Path("timed/results.json").read_text())["cells"][0]["figures"]["timed_steps"] == 8
    assert not Path("checkpoints").exists()


def test_a_stored_run_is_profiled_and_left_as_it_was(capsys):
    assert cli(f"fit {TINY} --trainer.max_epochs 1 --patience 1") == 0
    before = {file: file.read_bytes() for file in RUN.rglob("*") if file.is_file()}
    assert cli(f"profile --resume {RUN} --steps 8") == 0 and "Continuing" not in str(capsys.readouterr())
    assert before == {file: file.read_bytes() for file in RUN.rglob("*") if file.is_file()}


def test_a_host_that_keeps_up_is_not_blamed():
    saved, _ = profile(f"{TINY} --steps 4", check_clock=False)
    saved["time"] |= {"wall_ms": 2.0, "device_ms": 2.0, "data_ms": 0.0, "host_ms": 0.0}
    assert [change["cause"] for change in advise(saved | {"layers": [], "waits": []})] == ["compile", "model"]


def test_another_commands_results_are_not_overwritten(capsys):
    assert cli(f"profile --out {ROOT}/tests/stored/format_1") == 2
    assert "holds the results of compare" in capsys.readouterr().err


def test_a_gpus_trace_is_read_by_what_launched_each_kernel():
    def event(category, name, start, length, correlation=None):
        return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, "tid": 1} | {
            "args": {"correlation": correlation}
        }

    trace = Trace(
        [
            event("cuda_runtime", "cudaGraphLaunch", 0, 30, 1),
            event("kernel", "sm90_xmma_fprop", 10, 10, 1),
            event("kernel", "triton_poi_fused_relu", 22, 38, 1),  # the pause inside a graph is the device's
            event("cuda_runtime", "cudaLaunchKernel", 35, 5, 2),
            event("kernel", "cudnn::bn_fw_tr", 61, 9, 2),  # and so is the one before a queued kernel
            event("cuda_runtime", "cudaMemcpyAsync", 45, 30, 3),
            event("cuda_runtime", "cudaStreamSynchronize", 76, 2, 4),
            event("user_annotation", "waited at model.py:7", 80, 0),
            event("cuda_driver", "cuLaunchKernel", 200, 5, 5),
            event("kernel", "update", 206, 4, 5),
        ]
    )
    assert busy_time(trace.work(on_gpu=True), on_gpu=True) == 60 + 4
    kinds = {kind["name"].split()[0]: 1000 * kind["ms"] for kind in kernel_figures(trace.work(True), 1)["kernel_kinds"]}
    assert kinds == pytest.approx({"Compiled": 38, "Convolutions": 10, "Normalisation": 9, "Optimizer": 4})
    waits = Waits()
    waits.lines = [("model.py", 7)]
    assert waits.figures(2, trace)[0]["ms"] == pytest.approx(0.016)
