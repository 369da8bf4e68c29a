"""What really ran, for `Trainer.summary`."""

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

import harness
from harness import notices
from harness.callbacks import nvml


class Record(Callback):
    """Keeps how the last call went, the time of training, and each tag's last value, which Lightning forgets.

    Attributes:
        from_worker: The summary of the first of the processes that Lightning spawned to do the work.
    """

    def __init__(self) -> None:
        self.command = self.status = self.error = cast(str | None, None)
        self.notices: list[str] = []
        self.metrics: dict[str, float] = {}
        self.train_seconds: float | None = None
        self.first_step = 0
        self.from_worker: dict[str, Any] = {}

    @contextmanager
    def call(self, trainer: Trainer, command: str) -> Iterator[None]:
        self.command, self.status, self.error = command, "finished", None
        with notices.collected(self.notices):
            try:
                yield
            except BaseException as error:
                stopped = isinstance(error, KeyboardInterrupt | SystemExit)
                self.status = getattr(error, "run_status", "interrupted" if stopped else "failed")
                self.error = str(error)
                raise
            finally:
                self.keep_metrics(trainer)

    def take_from_worker(self, summary: dict[str, Any]) -> None:
        """A worker that evaluates knows nothing of the training before it."""
        earlier, self.notices[:] = self.from_worker, summary["notices"]
        news = {"metrics": earlier.get("metrics", {}) | summary["metrics"], "notices": summary["notices"]}
        self.from_worker = (earlier if earlier and self.command != "fit" else summary) | news

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began, self.first_step = time.perf_counter(), trainer.global_step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.device.type == "cuda":
            torch.cuda.synchronize(pl_module.device)
        self.train_seconds = time.perf_counter() - self._began

    def keep_metrics(self, trainer: Trainer) -> None:
        logged = {**trainer.logged_metrics, **trainer.callback_metrics}
        self.metrics |= {tag: float(value) for tag, value in logged.items() if isinstance(value, Tensor | float | int)}


def machine(trainer: Trainer) -> dict[str, Any]:
    device = trainer.strategy.root_device
    on_gpu = device.type == "cuda"
    versions: dict[str, Any] = {"harness": harness.__version__, "python": platform.python_version()}
    for name in ("torch", "lightning", "triton"):
        versions[name] = next((each.version for each in distributions(name=name)), None)
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else device.type,
        "devices": trainer.world_size,
        "driver": nvml.Card(device).driver() if on_gpu else None,
        "versions": versions
        | ({"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()} if on_gpu else {}),
    }
