"""A training step of `fit` against its alternatives, on one GPU in one go.

python -m benchmarks.training --data CIFAR_FOLDER
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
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
from harness.run.quiet import quieten
from harness.run.run import Run
from harness.study.ceiling import matmul_tflops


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
COMPILED = ("hand-tuned", "fit 16-master compiled", "fit 16-mixed compiled")
CONTENDERS = ("stock 16-mixed", "stock 32", "script", "graph", "fit 16-mixed", *COMPILED, "bare 16-mixed compiled")


def time_fit(model: str, data: str, contender: str, clock: Clock) -> dict[str, float]:
    """Everything is at its default, except that there is no validation and no short last batch.

    "bare" also does without the callbacks, logging and progress bar.
    """
    kind, precision, *compiled = contender.split()
    workload = WORKLOADS[model]
    options: dict[str, Any] = {
        "model": model,
        "batch_size": workload.batch_size,
        "lr": peers.LR,
        "precision": precision,
    }
    options |= {"compile": bool(compiled), "trainer.max_steps": clock.total, "trainer.limit_val_batches": 0}
    if workload.real_data:
        options |= {"data": data, "data.flip": True, "data.shift": 4, "data.val_fraction": 0, "data.drop_last": True}
    else:
        options |= {"data.samples": (50 if model == "conv_probe" else 8) * workload.batch_size}
    run = Run("fit", list(options.items()), [clock])
    if kind == "bare":
        run.trainer.callbacks, run.trainer.log_every_n_steps = [clock, run.speed], 0  # type: ignore[attr-defined]
    summary = run.execute()
    assert summary["environment"]["cuda_graph"] and summary["environment"]["compile"] == bool(compiled)
    assert summary["skipped_steps"] < 20, "skipped steps would flatter the time"
    resident = summary["data"]["resident_mib"]
    return {tag: value - resident for tag, value in summary["metrics"].items() if tag.endswith("peak_mib")}


def measure(model: str, data: str, contenders: tuple[str, ...], rehearsal: bool = False) -> dict[str, Any]:
    """One workload in one process, so that all contenders get the same choices from cuDNN's autotuning."""
    quieten()
    multiprocessing.set_start_method(None, force=True)
    torch.backends.cudnn.benchmark = not rehearsal
    workload, spec = WORKLOADS[model], find_network(model)
    results: dict[str, Any] = {"machine": machine()}
    for contender in contenders:
        before = clean_slate()
        slow = contender.startswith(("stock", "script"))
        clock = Clock(10, workload.slow_steps) if slow else Clock(workload.fast_steps + 10, workload.fast_steps)
        clock = Clock(5, 1) if rehearsal else clock
        if contender.startswith(("fit", "bare")):
            memory = time_fit(model, data, contender, clock)
        else:
            memory = time_peer(model, data, contender, clock)
        peaks = {kind: memory[tag] - before[kind] for kind in before if (tag := f"memory/{kind}_peak_mib") in memory}
        results[contender] = {"ms": clock.step_ms, **peaks}
        if not rehearsal:
            print(f"{model}, {contender}: {results[contender]}", flush=True)
    if not rehearsal:
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            logits = spec.build(spec.synthetic_classes)(torch.empty(workload.batch_size, *spec.input_shape))
            cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long)).backward()
        results["ceiling_tflops"] = matmul_tflops(torch.device("cuda"), torch.float16, tf32=False)
        results["floor"] = {"ms": counter.get_total_flops() / results["ceiling_tflops"] / 1e9}
    return results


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
        assert split.pixels is not None
        peers.script_loop(network, DataLoader(peers.PilImages(split.pixels, split.labels), size, shuffle=True), clock)
    elif contender == "script":
        peers.script_loop(network, [batch], clock)
    else:
        peers.graph_loop(network, batch, clock, compiled=contender == "hand-tuned")
    return {}


def report(results: dict[str, dict[str, Any]]) -> str:
    def table(title: str, lines: dict[str, Any]) -> str:
        rows = []
        for name, text in lines.items():
            rows.append([name, *(_or_blank(text, result) for result in results.values())])
        return markdown([title, *results], rows)

    def ratio(ours: str, theirs: str) -> Any:
        return lambda result: f"{result[ours]['ms'] / result[theirs]['ms']:.2f}"

    times = {name: lambda result, name=name: f"{result[name]['ms']:.3f}" for name in (*CONTENDERS, "floor")}
    pairs = [("fit 16-mixed", "graph"), *((name, "hand-tuned") for name in COMPILED[1:]), (COMPILED[2], CONTENDERS[-1])]
    memory = {
        name: lambda result, name=name: "{allocated:,.0f} / {reserved:,.0f}".format(**result[name])
        for name in ("stock 16-mixed", "fit 16-mixed", *COMPILED[1:])
    }
    first = next(iter(results.values()))
    tables = [table("ms a step", times), table("Ratio", {f"{a} / {b}": ratio(a, b) for a, b in pairs})]
    tables.append(table("Peak MiB, allocated / reserved", memory))
    return "\n\n".join([f"{first['machine']}; fp16 ceiling {first['ceiling_tflops']:.0f} TFLOP/s", *tables])


def _or_blank(text: Any, result: dict[str, Any]) -> str:
    try:
        return text(result)
    except KeyError:
        return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="CIFAR-10 as a folder of images.")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--json", type=Path, help="Also save the figures here.")
    parser.add_argument("--rehearse", choices=("first", "only", "no"), default="first", help="Fill the compile cache.")
    given = parser.parse_args()
    data, saved = str(given.data.resolve()), given.json and given.json.resolve()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.training", "torch._dynamo", "torch.utils.tensorboard"])
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        compiled = cache_folder() / "benchmark"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(compiled)
        assert ImageData(data).dataset  # decoded once, for all
        # Compile side by side, to save minutes. What was tuned while sharing the GPU is then dropped.
        jobs = [
            (model, data, (name,), True) for model in given.workloads for name in COMPILED if name in given.contenders
        ]
        jobs = [] if given.rehearse == "no" else jobs
        with ProcessPoolExecutor(max(1, len(jobs)), context) as pool:
            for future in [pool.submit(measure, *job) for job in jobs]:
                future.result()
        for choice in compiled.rglob("*.best_config"):
            choice.unlink()
        if given.rehearse == "only":
            return
        for model in given.workloads:
            contenders = tuple(name for name in given.contenders if model == "vgg16" or not name.startswith("bare"))
            with ProcessPoolExecutor(1, context) as pool:
                results[model] = pool.submit(measure, model, data, contenders).result()
            if saved:
                saved.write_text(json.dumps(results, indent=1))
    print(report(results))


if __name__ == "__main__":
    main()
