"""Everyday models under harness.Trainer with no flags, beside stock Lightning, on one GPU in one go.

python -m benchmarks.everyday

It needs timm and transformers, and about 60 GiB of GPU memory.
"""

import argparse
import contextlib
import multiprocessing.forkserver
import os
import tempfile
from functools import partial
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data import DataLoader

import harness
from benchmarks.clock import machine, markdown
from benchmarks.turns import Figures, Turn, contest
from benchmarks.workloads import WARM_UPS, WORKLOADS
from harness.graphs.shapes import tensors_in
from harness.tracking.quiet import quieten

TRAINERS = {"stock": L.Trainer, "harness": harness.Trainer}
_EPOCH, _RUN, _BATCHES_BYTES, _TOGETHER = 5000, 500, 2**29, 6


def time_workload(name: str, contender: str, turn: Turn) -> Figures:
    quieten()
    torch.set_num_threads(1)
    L.seed_everything(0)
    module = WORKLOADS[name]().train()
    count = min(turn.total, _BATCHES_BYTES // sum(each.nbytes for each in tensors_in(module.draw())))
    batches = [move_data_to_device(module.draw(), torch.device("cuda")) for _ in range(count)]
    data = torch.cuda.memory_reserved()
    epoch = DataLoader([batches[at % count] for at in range(_EPOCH)], None, collate_fn=lambda batch: batch)  # type: ignore[arg-type, var-annotated]
    turn.begin_warm_up(compiles=True)
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):  # the bar is still drawn
        trainer = TRAINERS[contender](
            precision="bf16-mixed",
            devices=1,
            max_epochs=1,
            callbacks=[turn, _Stop(turn)],
            enable_checkpointing=False,
            default_root_dir=f"{name} {contender}",
        )
        trainer.fit(module, epoch)
    if replay := getattr(trainer, "summary", {}).get("replay"):
        print(name, "replays", replay["training"], "and holds back", replay["held_back"][:3], flush=True)
    return {"mib": (torch.cuda.max_memory_reserved() - data) / 2**20}


class _Stop(L.Callback):
    """Leaves the rest of the epoch out, so that the Trainer plans for a run of real length."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn

    def on_train_batch_end(self, trainer: L.Trainer, *_: object) -> None:
        trainer.should_stop = self.turn.done >= self.turn.total


def report(results: dict[tuple[str, str], Figures], names: list[str]) -> str:
    rows = []
    for name in names:
        stock, ours = (results.get((name, each)) for each in TRAINERS)
        if stock and ours:
            times = f"{stock['ms']:.1f}", f"{ours['ms']:.1f}", f"{stock['ms'] / ours['ms']:.2f}"
            theirs, own = (each["warmup_s"] + (_RUN - WARM_UPS[name]) * each["ms"] / 1000 for each in (stock, ours))
            rows.append([name, *times, f"{theirs / own:.2f}", f"{ours['mib'] / stock['mib']:.2f}"])
    headers = ["", "Stock, ms", "harness, ms", "Speed", f"Over the first {_RUN} steps", "Reserved memory"]
    return machine() + "\n\n" + markdown(headers, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    names = parser.parse_args().workloads
    multiprocessing.set_forkserver_preload(["benchmarks.everyday", "harness.trainer", "torch._dynamo"])
    multiprocessing.forkserver.ensure_running()  # from here, where it can import the benchmarks
    results: dict[tuple[str, str], Figures] = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for start in range(0, len(names), _TOGETHER):
            keys = [(name, each) for name in names[start : start + _TOGETHER] for each in TRAINERS]
            results |= contest({key: (partial(time_workload, *key), Turn(WARM_UPS[key[0]], 10)) for key in keys})
    print(report(results, names))
    if len(results) < len(TRAINERS) * len(names):
        raise SystemExit("Some figures are missing. The errors are above the table.")


if __name__ == "__main__":
    main()
