"""Putting a resumed run's position and random state back."""

import random
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from harness.data.interface import data_info
from harness.errors import require
from harness.internals.loops import Position
from harness.notices import notice
from harness.ranks import gather
from harness.scoped import Scoped


class Continuation(Scoped):
    """Keeps random state in checkpoints. Given one, it puts the Trainer exactly where that was saved."""

    def __init__(self, checkpoint: dict[str, Any] | None) -> None:
        super().__init__()
        self.work_left = True
        require(
            not checkpoint or {"loops", "optimizer_states"} <= checkpoint.keys(),
            "This checkpoint holds weights only, so training cannot continue from it. Use --init_from.",
        )
        self.position = Position.of(checkpoint) if checkpoint else None
        self._random_states = checkpoint.get("random_states", []) if checkpoint else []

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["random_states"] = gather(_random_state(trainer.strategy.root_device), trainer.world_size)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reached = gather(self.position and self.position.total_batches, trainer.world_size)
        require(
            len(set(reached)) == 1,
            "The processes read different checkpoints. Put the run on a disk that all hosts share, and let any "
            "earlier job that writes to it end first.",
        )
        if self.position:
            devices = len(self._random_states) or trainer.world_size
            require(devices == trainer.world_size, f"This run must continue on {devices} device(s), as it began.")
            self.undo.callback(self.position.restore(trainer, lambda: self._restore_random_state(trainer)))
            trainer.should_stop = not self.work_left

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.position:
            return
        self._restore_random_state(trainer)
        follows_trainer = data_info(trainer.datamodule).split("train") is not None  # type: ignore[attr-defined]
        restorable = follows_trainer or self.position.loader_states
        if self.position.batch and not restorable:
            notice(
                "The training loader cannot be restored, since it has no state_dict and load_state_dict. It starts "
                "over for the rest of this epoch, so some samples repeat and as many are skipped."
            )

    def _restore_random_state(self, trainer: Trainer) -> None:
        if not self._random_states:
            return
        state, device = self._random_states[trainer.global_rank], trainer.strategy.root_device
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], device)


def _random_state(device: torch.device) -> dict[str, Any]:
    numpy_state = tuple(part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state())
    state = {"python": random.getstate(), "numpy": numpy_state, "torch": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})
