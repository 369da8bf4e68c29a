"""Each rank's own random numbers for dropout, though all were seeded alike."""

import hashlib
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from harness.internals.trainer import Step, intercept_step
from harness.scoped import Scoped


class OwnNoise(Scoped):
    """Seeds the device for each training step, from the host's generator, the batch's number and the rank.

    Between steps the host's generator stays alike on all ranks, as samplers that share out one shuffle need.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if getattr(trainer.strategy, "world_size", 1) > 1 and trainer.strategy.root_device.type in ("cpu", "cuda"):
            self.undo.callback(intercept_step(trainer, partial(_seeded, trainer)))


def _seeded(trainer: Trainer, step: Step, batch: Any) -> dict[str, Any]:
    device, shared = trainer.strategy.root_device, torch.get_rng_state()
    place = f"{trainer.fit_loop.total_batch_idx} {trainer.global_rank}".encode()
    seed = int.from_bytes(hashlib.blake2b(shared.numpy().tobytes() + place, digest_size=7).digest())
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
        return step(batch)
    torch.default_generator.manual_seed(seed)
    try:
        return step(batch)
    finally:
        torch.set_rng_state(shared)
