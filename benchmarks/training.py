"""A training step of `fit` against its alternatives, on one GPU in one go.

python -m benchmarks.training --data CIFAR_FOLDER
"""

import argparse
import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import peers
from benchmarks.clock import Clock, clean_slate, machine, markdown
from harness.data.module import ImageData
from harness.files import cache_folder
from harness.models.catalogue import find_network
from harness.run.run import Run
from harness.study.bench import matmul_tflops
from harness.tracking.quiet import quieten


@dataclass(frozen=True)
class Workload:
    batch_size: int
    real_data: bool
    fast_steps: int  # in a window; on real data, an epoch
    slow_steps: int


WORKLOADS = {
    "vgg16": Workload(128, True, 390, 30),
    "simple_cnn": Workload(128, True, 780, 30),
    "conv_probe": Workload(4096, False, 600, 60),
    "torchvision:vgg16": Workload(60, False, 32, 8),
    "torchvision:vgg16_bn": Workload(60, False, 32, 8),
}
_NEGLIGIBLE_MIB = 3
COMPILED = ("hand-tuned", "fit 16-master compiled", "fit 16-mixed compiled")
CONTENDERS = ("stock 16-mixed", "stock 32", "script", "graph", "fit 16-mixed", "fit 16-master", *COMPILED)


def time_fit(model: str, data: str, contender: str, clock: Clock) -> dict[str, float]:
    """Everything is at its default, except that there is no validation and no short last batch."""
    _, precision, *compiled = contender.split()
    workload = WORKLOADS[model]
    options: dict[str, Any] = {
        "model": model,
        "batch_size": workload.batch_size,
        "lr": peers.LR,
        "precision": precision,
        "trainer.benchmark": torch.backends.cudnn.benchmark,
    }
    options |= {"compile": bool(compiled), "trainer.max_steps": clock.total, "trainer.limit_val_batches": 0}
    if workload.real_data:
        options |= {"data": data, "data.flip": True, "data.shift": 4, "data.val_fraction": 0, "data.drop_last": True}
    else:
        options |= {"data.samples": (50 if model == "conv_probe" else 8) * workload.batch_size}
    run = Run("fit", list(options.items()), [clock])
    summary = run.execute()
    assert summary["environment"]["cuda_graph"] and summary["environment"]["compile"] == bool(compiled)
    assert summary["skipped_steps"] < 20, "skipped steps would flatter the time"
    resident = summary["data"]["resident_mib"]
    return {tag: value - resident for tag, value in summary["metrics"].items() if tag.endswith("peak_mib")}


def contend(model: str, data: str, contender: str, clock: Clock, autotune: bool = True) -> dict[str, float]:
    """Trains for the clock's steps, and returns the peaks of memory in MiB, if the contender has any."""
    quieten()
    torch.backends.cudnn.benchmark = autotune
    tags = (time_fit if contender.startswith("fit") else time_peer)(model, data, contender, clock)
    return {kind: tags[tag] for kind in ("allocated", "reserved") if (tag := f"memory/{kind}_peak_mib") in tags}


def measure(model: str, data: str, contenders: list[str], timed: bool) -> dict[str, Any]:
    """One workload alone on the GPU, in one process, so that all get the same choices from cuDNN's autotuning."""
    workload, spec = WORKLOADS[model], find_network(model)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        logits = spec.build(spec.synthetic_classes)(torch.empty(workload.batch_size, *spec.input_shape))
        cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long)).backward()
    ceiling = matmul_tflops(torch.device("cuda"), torch.float16, tf32=False)
    times, peaks = {"floor": counter.get_total_flops() / ceiling / 1e9}, {}
    print(f"{model}, floor: {times['floor']:.3f} ms at {ceiling:.0f} TFLOP/s", flush=True)
    for contender in contenders:
        clean_slate()
        left_over = torch.cuda.memory_allocated() / 2**20  # on a GPU, the last Trainer's data can outlive it
        slow = contender.startswith(("stock", "script"))
        clock = Clock(10, workload.slow_steps) if slow else Clock(workload.fast_steps + 10, workload.fast_steps)
        clock = clock if timed else Clock(5, 1)
        peaks[contender] = contend(model, data, contender, clock) | {"left_over": left_over}
        times[contender] = clock.step_ms
        print(f"{model}, {contender}: {clock.step_ms:.3f} ms {peaks[contender]}", flush=True)
    return {"machine": machine(), "ceiling_tflops": ceiling, "ms": times, "mib": peaks}


def fill_compile_cache(models: list[str], data: str, contenders: list[str], context: BaseContext) -> None:
    """Compiles side by side, to save minutes. What was tuned on a shared GPU is dropped, and so tuned again."""
    jobs = [(model, data, name, Clock(5, 1), False) for model in models for name in COMPILED if name in contenders]
    with ProcessPoolExecutor(max(1, (os.cpu_count() or 1) - 1), context, max_tasks_per_child=1) as pool:
        for future in [pool.submit(contend, *job) for job in jobs]:
            if error := future.exception():  # together they may not fit the GPU
                print(f"A contender is left to compile in its turn: {error!r:.200}", flush=True)
    for choice in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"):
        choice.unlink()


def time_peer(model: str, data: str, contender: str, clock: Clock) -> dict[str, float]:
    workload, spec = WORKLOADS[model], find_network(model)
    network, size = spec.build(spec.synthetic_classes), workload.batch_size
    batch = (
        torch.randn(size, *spec.input_shape, device="cuda"),
        torch.randint(spec.synthetic_classes, [size], device="cuda"),
    )
    if contender.startswith("stock"):
        return peers.stock_on_gpu(network, batch, clock, contender.split()[1])
    if contender == "script" and workload.real_data:
        split = ImageData(data).dataset.splits["train"]
        images = peers.PilImages(split.pixels, split.labels)
        peers.script_loop(network, DataLoader(images, size, shuffle=True), clock)
    elif contender == "script":
        peers.script_loop(network, [batch], clock)
    else:
        peers.graph_loop(network, batch, clock, compiled=contender == "hand-tuned")
    return {}


def report(results: dict[str, dict[str, Any]], only: str | None = None) -> str:
    def table(title: str, lines: dict[str, Callable[[dict[str, Any]], str]]) -> str:
        rows = [[name, *(_or_blank(text, result) for result in results.values())] for name, text in lines.items()]
        return markdown([title, *results], [row for row in rows if any(row[1:])])

    def time(name: str, result: dict[str, Any]) -> str:
        return f"{result['ms'][name]:.3f}"

    def ratio(ours: str, theirs: str, result: dict[str, Any]) -> str:
        return f"{result['ms'][ours] / result['ms'][theirs]:.2f}"

    def peaks(name: str, result: dict[str, Any]) -> str:
        mib = result["mib"][name]
        doubt = " (up to {left_over:,.0f} is not its own)" if mib["left_over"] > _NEGLIGIBLE_MIB else ""
        return ("{allocated:,.0f} / {reserved:,.0f}" + doubt).format(**mib)

    pairs = [(name, "hand-tuned" if name in COMPILED else "graph") for name in CONTENDERS if name.startswith("fit")]
    first = next(iter(results.values()))
    parts = [f"{first['machine']}; fp16 ceiling {first['ceiling_tflops']:.0f} TFLOP/s"]
    if only != "memory":
        parts.append(table("ms a step", {name: partial(time, name) for name in (*CONTENDERS, "floor")}))
        parts.append(table("Ratio", {f"{ours} / {theirs}": partial(ratio, ours, theirs) for ours, theirs in pairs}))
    if only != "time":
        parts.append(table("Peak MiB, allocated / reserved", {name: partial(peaks, name) for name in CONTENDERS}))
    return "\n\n".join(parts)


def _or_blank(text: Callable[[dict[str, Any]], str], result: dict[str, Any]) -> str:
    try:
        return text(result)
    except KeyError:
        return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="CIFAR-10 as a folder of images.")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--only", choices=("memory", "time"), help="Memory alone takes a few steps of each.")
    given = parser.parse_args()
    data = str(given.data.resolve())
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "benchmark")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.training", "torch._dynamo", "torch.utils.tensorboard"])
    multiprocessing.forkserver.ensure_running()  # from here, where it can import the benchmarks
    results = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        assert ImageData(data).dataset  # decoded once, for all
        fill_compile_cache(given.workloads, data, given.contenders, context)
        for model in given.workloads:
            with ProcessPoolExecutor(1, context) as pool:
                results[model] = pool.submit(measure, model, data, given.contenders, given.only != "memory").result()
    print(report(results, given.only))


if __name__ == "__main__":
    main()
