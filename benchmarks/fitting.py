"""What micro-batches, recomputation and sharding cost and save, for ViT-B/16 with AdamW on one GPU.

python -m benchmarks.fitting

It needs timm, and about 65 GiB of GPU memory.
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
from benchmarks.clock import machine, markdown
from benchmarks.turns import Figures, Turn, contest
from harness.tracking.quiet import quieten

_GIB = 2**30
SHARDED = {
    "Lightning's FSDP, bf16-mixed": {"strategy": "fsdp"},
    "Lightning's FSDP, 16-mixed": {"strategy": "fsdp", "precision": "16-mixed"},
    "fsdp2, bf16-mixed": {"strategy": "fsdp2"},
    "fsdp2, 16-master": {"strategy": "fsdp2", "precision": "16-master"},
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


def train(network: str, size: int, options: dict[str, Any], limit_gib: float | None, turn: Turn) -> Figures:
    quieten()
    on_gpu, stock = torch.cuda.is_available(), options.get("strategy") == "fsdp" or not options
    if on_gpu:
        torch.cuda.set_per_process_memory_fraction(
            limit_gib * _GIB / torch.cuda.mem_get_info()[1] if limit_gib else 1.0
        )
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        os.environ["MASTER_PORT"] = str(free.getsockname()[1])
    module, device = Classifier(network), "cuda" if on_gpu else "cpu"
    batch = [torch.randn(size, *module.network.pretrained_cfg["input_size"], device=device)]
    batch.append(torch.randint(10, (size,), device=device))
    lasting = 16 * sum(map(Tensor.numel, module.parameters())) + batch[0].nbytes
    if options.get("strategy") == "fsdp":
        options = options | {"strategy": FSDPStrategy(auto_wrap_policy={type(module.network.blocks[0])})}
    turn.begin_warm_up(compiles=False)
    kind: Any = L.Trainer if stock else harness.Trainer
    trainer = kind(
        **{"precision": "bf16-mixed"} | options,
        devices=1,
        max_steps=turn.total,
        callbacks=[turn],
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader([batch] * turn.total, batch_size=None))  # type: ignore[arg-type]
    reserved = torch.cuda.max_memory_reserved() if on_gpu else lasting
    figures = {"size": size, "gib": reserved / _GIB, "activations": (reserved - lasting) / _GIB}
    figures["loss"] = float(trainer.callback_metrics["loss"])
    if stock:
        return figures
    summary = trainer.summary
    print({name: summary[name] for name in ("replay", "notices", "optimizers", "skipped_steps")}, flush=True)
    replayed = summary["replay"]["training"] and not summary["replay"]["held_back"]
    return figures | {"piece": summary["micro_batch"] or size, "graphs": bool(replayed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--network", default="vit_base_patch16_224")
    parser.add_argument("--batch_size", type=int, default=256, help="The sharded runs take half of it.")
    parser.add_argument("--steps", type=int, default=5, help="In each of three timed windows.")
    parser.add_argument("--parts", nargs="+", default=["sharding", "memory"], choices=["sharding", "memory"])
    given = parser.parse_args()
    multiprocessing.forkserver.set_forkserver_preload(["benchmarks.fitting", "harness.trainer", "torch._dynamo"])

    def job(options: dict[str, Any], size: int = given.batch_size, limit_gib: float | None = None) -> Any:
        return partial(train, given.network, size, options, limit_gib), Turn(8, given.steps)

    sharded = SHARDED if "sharding" in given.parts else {}
    results = contest({"stock": job({})} | {name: job(each, given.batch_size // 2) for name, each in sharded.items()})
    if "memory" in given.parts:
        quarter, default = results["stock"]["gib"] / 4, {"cuda_graph": None}
        results |= contest(
            {
                "harness": job(default),
                "recompute": job({"recompute": True}),
                'micro_batch="auto", in a quarter': job({"micro_batch": "auto"}, limit_gib=quarter),
                "both, in a quarter": job({"micro_batch": "auto", "recompute": True}, limit_gib=quarter),
            }
        )
    headers = ["", "Batch", "Piece", "Step (ms)", "Reserved (GiB)", "Activations (GiB)", "Graphs"]
    rows = [
        [name, *(f"{each.get(key, each['size']):.0f}" for key in ("size", "piece"))]
        + [f"{each[key]:.1f}" for key in ("ms", "gib", "activations")]
        + ["yes" if each.get("graphs") else "no"]
        for name, each in results.items()
    ]
    print(f"{markdown(headers, rows)}\n\n{machine()}")


if __name__ == "__main__":
    main()
