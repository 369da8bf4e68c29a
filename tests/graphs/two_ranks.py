"""A user's script for two processes, which share one device. Rank 1 gives up replay half-way, and rank 0 does not."""

import sys

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import harness
from harness.graphs import recorder
from tests.graphs import habits
from tests.graphs.tape import TapeRecorder
from tests.helpers import fitted


class Network(nn.Sequential):
    waits = False

    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
        buffers = torch.arange(3.0), torch.tensor(4), torch.zeros(0, 3), torch.arange(4.0).view(2, 2).T, torch.arange(2)
        for number, buffer in enumerate(buffers):
            self.register_buffer(f"broadcast{number}", buffer)

    def forward(self, x):
        return super().forward(x if not self.waits or x.sum() < 1e9 else 0)


class Halved(habits.Plain):
    network = Network

    def change(self):
        self.net.waits = self.global_rank == 1
        for buffer in self.net.buffers():  # DDP must undo this
            buffer += self.global_rank

    def train_dataloader(self):
        shares = [
            [part.chunk(self.trainer.world_size)[self.global_rank] for part in each] for each in habits.batches(24)
        ]
        return DataLoader(shares, None)


def train(kind, device, **options):
    options |= {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
    return fitted(kind, Halved, device, use_distributed_sampler=False, **options)


if __name__ == "__main__":
    device, precision = sys.argv[1:]
    if device == "cpu":
        recorder.recorder_for = TapeRecorder
    shared = [torch.device("cuda:0" if device == "cuda" else "cpu")] * 2
    strategy = DDPStrategy(parallel_devices=shared, process_group_backend="gloo")
    scale = None if precision == "32" else 128
    module = train(harness.Trainer, device, devices="auto", strategy=strategy, precision=precision, loss_scale=scale)
    torch.save((module.state_dict(), module.trainer.summary["replay"]), f"rank{module.global_rank}.pt")
    module.trainer.strategy.barrier()
