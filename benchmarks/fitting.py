"""What micro-batches, recomputation and sharding cost and save, for ViT-B/16 with AdamW on one GPU.

python -m benchmarks.fitting

It needs timm, and about 70 GiB of GPU memory.
"""

import argparse
import multiprocessing.forkserver
import os
import socket
from functools import partial
from typing import Any

import lightning as L
import timm
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import harness
from benchmarks.clock import clean_slate, machine, markdown
from benchmarks.turns import Figures, Turn, contest
from harness.tracking.quiet import quieten

_GIB = 2**30
_OFF = ("use_distributed_sampler", "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
_QUIET = {"devices": 1, **dict.fromkeys(_OFF, False)}
PARTS: dict[str, dict[str, dict[str, Any]]] = {
    "memory": {
        "stock Lightning": {},
        "harness": {"cuda_graph": None},
        "recompute": {"recompute": True},
        'micro_batch="auto", in a quarter': {"micro_batch": "auto"},
    },
    "sharding": {
        "Lightning's FSDP, bf16-mixed": {"strategy": "fsdp"},
        "fsdp2, bf16-mixed": {"strategy": "fsdp2"},
        "Lightning's FSDP, 16-mixed": {"strategy": "fsdp", "precision": "16-mixed"},
        "fsdp2, 16-master": {"strategy": "fsdp2", "precision": "16-master"},
    },
}


class Classifier(L.LightningModule):
    def __init__(self, network: str) -> None:
        super().__init__()
        self.network: Any = timm.create_model(network, drop_path_rate=0.1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        self.log("loss", loss := cross_entropy(self.network(batch[0]), batch[1]))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


def fit(network: str, size: int, options: dict[str, Any], steps: int, callbacks: list[L.Callback]) -> Figures:
    """With no options, or with Lightning's FSDP, the Trainer is stock Lightning's."""
    device, stock = "cuda" if torch.cuda.is_available() else "cpu", options.get("strategy") == "fsdp" or not options
    with torch.device(device):
        module = Classifier(network)
        batch = [torch.randn(size, *module.network.pretrained_cfg["input_size"]), torch.randint(10, (size,))]
    lasting = 16 * sum(map(Tensor.numel, module.parameters())) + batch[0].nbytes
    if options.get("strategy") == "fsdp":
        options = options | {"strategy": FSDPStrategy(auto_wrap_policy={type(module.network.blocks[0])})}
    kind: Any = L.Trainer if stock else harness.Trainer
    trainer = kind(**_QUIET, **{"precision": "bf16-mixed"} | options, max_steps=steps, callbacks=callbacks)
    trainer.fit(module, DataLoader([batch] * steps, batch_size=None))  # type: ignore[arg-type]
    reserved = torch.cuda.max_memory_reserved() if device == "cuda" else lasting
    figures = {"size": size, "piece": size, "gib": reserved / _GIB, "activations": (reserved - lasting) / _GIB}
    figures |= {"loss": float(trainer.callback_metrics["loss"]), "graphs": False}
    if stock:
        return figures
    summary = trainer.summary
    if remarks := summary["replay"]["held_back"] + summary["notices"]:
        print(options, remarks, flush=True)
    replayed = summary["replay"]["training"] and not summary["replay"]["held_back"]
    return figures | {"piece": summary["micro_batch"] or size, "graphs": bool(replayed)}


def contend(network: str, size: int, options: dict[str, Any], turn: Turn) -> Figures:
    """A run with micro-batches is held to a quarter of the memory that stock Lightning reserves."""
    quieten()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        os.environ["MASTER_PORT"] = str(free.getsockname()[1])
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(1.0)
    if torch.cuda.is_available() and "micro_batch" in options:
        quarter = fit(network, size, {}, 2, [])["gib"] * _GIB / 4
        clean_slate()
        torch.cuda.set_per_process_memory_fraction(quarter / torch.cuda.mem_get_info()[1])
    turn.begin_warm_up(compiles=False)
    return fit(network, size, options, turn.total, [turn])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--network", default="vit_base_patch16_224")
    parser.add_argument("--batch_size", type=int, default=256, help="The sharded runs take half of it.")
    parser.add_argument("--steps", type=int, default=5, help="In each of three timed windows.")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    given = parser.parse_args()
    multiprocessing.forkserver.set_forkserver_preload(["timm", "harness.drop_in", "torch._dynamo"])
    for part in given.parts:
        job = partial(contend, given.network, given.batch_size // (2 if part == "sharding" else 1))
        results = contest(
            {name: (partial(job, options), Turn(10, given.steps)) for name, options in PARTS[part].items()}
        )
        headers = ["", "Batch", "Piece", "Step (ms)", "Reserved (GiB)", "Activations (GiB)", "Graphs"]
        rows = [
            [name, str(each["size"]), str(each["piece"])]
            + [f"{each[key]:.1f}" for key in ("ms", "gib", "activations")]
            + ["yes" if each["graphs"] else "no"]
            for name in PARTS[part]
            if (each := results.get(name))
        ]
        print(f"{markdown(headers, rows)}\n\n{machine()}\n", flush=True)


if __name__ == "__main__":
    main()
