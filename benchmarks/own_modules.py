"""Users' own modules under harness.Trainer against the alternatives, on one GPU in one go.

python -m benchmarks.own_modules

It needs timm and transformers, and about 50 GiB of GPU memory. With less, name some of the --contenders.
"""

import argparse
import contextlib
import multiprocessing.forkserver
import os
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torch.utils.data import DataLoader

import harness
from benchmarks import networks, peers
from benchmarks.clock import machine, markdown
from benchmarks.turns import Figures, Turn, contest
from harness.callbacks import GpuMemory
from harness.run.run import Run
from harness.tracking.quiet import quieten

MIXED, MASTER = {"precision": "bf16-mixed"}, {"precision": "bf16-master"}
OURS: dict[str, dict[str, Any]] = {
    "harness bf16-mixed": MIXED,
    "harness bf16-master": MASTER,
    "harness bf16-mixed, compiled": MIXED | {"compile": True},
    "harness bf16-master, compiled": MASTER | {"compile": True},
    "harness bf16-mixed, DDP": MIXED | {"strategy": "ddp", "use_distributed_sampler": False},
}
CONTENDERS = ("stock", "graph", "hand-tuned", *OURS)
BUILT_IN = ("vgg16", "vgg16 with callbacks")
RATIOS = (
    *((name, "graph") for name in CONTENDERS[3:5]),
    *((name, "hand-tuned") for name in CONTENDERS[5:7]),
    (CONTENDERS[7], CONTENDERS[3]),
)
_PRELOADED = ["benchmarks.networks", "harness.run.run", "torch._dynamo", "torch.utils.tensorboard"]


def time_network(name: str, contender: str, turn: Turn) -> Figures:
    quieten()
    network, batch = networks.build(name)
    turn.begin_warm_up(compiles=contender == "hand-tuned" or "compiled" in contender)
    if contender in ("graph", "hand-tuned"):
        torch.backends.cudnn.benchmark = True
        peers.adamw_graph_loop(network, batch, networks.loss_of, turn, compiled=contender == "hand-tuned")
        return {}
    memory = GpuMemory()
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):  # the bar is still drawn
        trainer = (L.Trainer if contender == "stock" else harness.Trainer)(
            **OURS.get(contender, MIXED),
            devices=1,
            max_steps=turn.total,
            callbacks=[turn, memory],
            enable_checkpointing=False,
            default_root_dir=f"{name} {contender}",
        )
        trainer.fit(networks.UsersModule(network), DataLoader([batch] * turn.total, None))  # type: ignore[arg-type]
    if isinstance(trainer, harness.Trainer):
        summary = trainer.summary
        assert summary["replay"]["training"] and not summary["skipped_steps"], summary
    return {kind: memory.latest[f"memory/{kind}_peak_mib"] for kind in ("allocated", "reserved")}


def time_built_in(contender: str, turn: Turn) -> Figures:
    quieten()
    turn.begin_warm_up(compiles=True)
    options = {"model": "vgg16", "precision": "16-master", "compile": True, "batch_size": 128, "lr": peers.LR}
    options |= {"data.samples": 128 * turn.total, "trainer.max_steps": turn.total}
    options |= {"trainer.benchmark": False}  # so that each process runs the same kernels
    run = Run("fit", list(options.items()), [turn])
    if contender != "vgg16":
        added = [LearningRateMonitor(), EarlyStopping("val/loss"), ModelCheckpoint("best", monitor="val/loss")]
        run.trainer.callbacks += added
    assert run.execute()["replay"]["whole_step"]
    return {}


def report(results: dict[tuple[str, str], Figures], names: list[str]) -> str:
    def table(title: str, text: str, contenders: tuple[str, ...]) -> str:
        rows = [[each, *(_cell(text, results.get((name, each))) for name in names)] for each in contenders]
        return markdown([title, *names], rows)

    def ratio(ours: tuple[str, str], theirs: tuple[str, str]) -> str:
        return f"{results[ours]['ms'] / results[theirs]['ms']:.2f}" if {ours, theirs} <= results.keys() else ""

    ratios = [[f"{a} / {b}", *(ratio((name, a), (name, b)) for name in names)] for a, b in RATIOS]
    trainers = ("stock", *OURS)
    built_in = [[each, _cell("{ms:.3f}", results.get(("vgg16", each)))] for each in BUILT_IN]
    return "\n\n".join(
        [
            machine(),
            table("ms a step", "{ms:.2f}", CONTENDERS),
            markdown(["Ratio", *names], ratios),
            table("Warm-up, seconds", "{warmup_s:.1f}", CONTENDERS),
            table("Peak MiB, allocated / reserved", "{allocated:,.0f} / {reserved:,.0f}", trainers),
            markdown(["Built-in, 16-master, compiled", "ms a step"], built_in),
        ]
    )


def _cell(text: str, figures: Figures | None) -> str:
    return text.format(**figures) if figures else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="*", default=networks.NETWORKS, choices=networks.NETWORKS)
    parser.add_argument("--contenders", nargs="+", default=[*CONTENDERS, *BUILT_IN], choices=[*CONTENDERS, *BUILT_IN])
    parser.add_argument("--profile", type=Path, help="A folder for a table of each contender's kernels.")
    parser.add_argument("--together", type=int, default=1, help="Networks that warm up at once, each in 50 GiB.")
    given = parser.parse_args()
    if given.profile:
        given.profile.mkdir(parents=True, exist_ok=True)
    jobs: dict[tuple[str, str], Any] = {}
    for contender in given.contenders:
        for name in ["vgg16"] if contender in BUILT_IN else ["ResNet-50"] if "DDP" in contender else given.networks:
            profile = given.profile and given.profile.resolve() / re.sub(r"\W+", "_", f"{name} {contender}")
            if contender in BUILT_IN:
                jobs[name, contender] = partial(time_built_in, contender), Turn(20, 200, profile)
            else:
                steps = 15 if contender == "stock" else 50
                jobs[name, contender] = partial(time_network, name, contender), Turn(20, steps, profile)
    multiprocessing.set_forkserver_preload(_PRELOADED)
    multiprocessing.forkserver.ensure_running()  # from here, where it can import the benchmarks
    results: dict[tuple[str, str], Figures] = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        names = list(dict.fromkeys(name for name, _ in jobs))
        for start in range(0, len(names), given.together):
            chosen = names[start : start + given.together]
            results |= contest({key: job for key, job in jobs.items() if key[0] in chosen})
    print(report(results, list(given.networks)))
    if failed := [" ".join(key) for key in jobs if key not in results]:
        raise SystemExit(f"No figures for {'; '.join(failed)}. The errors are above the tables.")


if __name__ == "__main__":
    main()
