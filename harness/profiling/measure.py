"""The two runs behind a profile: one as `fit` would run, and an eager one in which layers can be told apart."""

import gc
from contextlib import nullcontext
from typing import Any

import torch

from harness.config.options import Options, last
from harness.data.interface import data_info
from harness.errors import naming_flags, require
from harness.memory.advice import lasting_bytes, remedies
from harness.notices import notice, silenced
from harness.profiling.advice import advise
from harness.profiling.layers import EagerSteps
from harness.profiling.steps import Endless, endless
from harness.profiling.timed import TimedSteps, split_time
from harness.profiling.trace import kernel_figures, read_trace
from harness.run.run import Run


def measure(options: Options, steps: int | None) -> tuple[dict[str, Any], bytes]:
    """The profile, and the trace of the step as `fit` runs it."""
    options = [*endless(options), ("trainer.profiler", None)]
    profile, trace = _as_fit_runs(options, steps)
    gc.collect()  # the first run's tensors would count in the second's peak
    profile |= _eagerly(options)
    return profile | {"advice": advise(profile)}, trace


def _train(options: Options, script: TimedSteps | EagerSteps) -> Run:
    # A stored run is only read, so it does not continue with the settings of a measurement.
    with silenced() if last(options, "resume") or last(options, "ckpt_path") else nullcontext():
        run = Run("fit", options, [Endless(), *script.observers])
    require(run.trainer.world_size == 1, "profile measures one device. Drop --trainer.devices.")
    device = run.trainer.strategy.root_device.type
    require(device in ("cpu", "cuda"), f"profile cannot trace {device}. Pass --trainer.accelerator cpu.")
    data_info(run.data).drop_short_batches()
    run.execute(write=False)
    require(script.finished, "Training stopped before the profile was complete. Remove what stops it early.")
    return run


def _as_fit_runs(options: Options, steps: int | None) -> tuple[dict[str, Any], bytes]:
    run = _train(options, timed := TimedSteps(steps))
    require(timed.timings, "Every timed batch had a new size, and so was left out as a warm-up. Pass more --steps.")
    on_gpu = run.trainer.strategy.root_device.type == "cuda"
    content, trace = read_trace(timed.profiler)
    if on_gpu and not trace.work(on_gpu):
        notice("The profiler saw no kernels, so device work is counted as the host's. Is CUPTI installed and allowed?")
    summary = run.summary
    profile = {key: summary[key] for key in ("model", "precision", "batch_size", "environment", "replay", "notices")}
    profile["data"] = summary["data"]["source"]
    profile["loader_workers"] = getattr(run.trainer.train_dataloader, "num_workers", None)
    profile["time"] = split_time(timed.timings, trace, timed.traced_steps, on_gpu) | {"clock_ms": timed.clock_ms}
    profile |= kernel_figures(trace.work(on_gpu), timed.traced_steps)
    return profile | {"waits": timed.waits.figures(timed.traced_steps, trace)}, content


def _eagerly(options: Options) -> dict[str, Any]:
    with torch.compiler.set_stance("force_eager"):  # for a module that compiles itself
        run = _train([*options, ("cuda_graph", False), ("compile", False)], eager := EagerSteps())
    holders = eager.holders
    if eager.allocated_mib is not None:
        resident = run.summary["data"].get("resident_mib") or 0
        rest = eager.allocated_mib - resident - sum(holder["mib"] for holder in holders)
        extras = {"Images kept on the GPU": resident, "Workspaces and the rest": rest}
        holders += [{"name": name, "mib": mib, "layers": []} for name, mib in extras.items() if mib > 0]
    holders.sort(key=lambda holder: -holder["mib"])
    peak = sum(holder["mib"] for holder in holders)
    with naming_flags():
        tries = remedies(run.trainer, crowded=sum(lasting_bytes(run.trainer)) / 2**20 > peak / 2)
    memory = {"peak_mib": peak, "holders": holders, "over_time": eager.held_over_time}
    return eager.figures | {"memory": memory | {"advice": f"To need less memory, try {', or '.join(tries)}."}}
