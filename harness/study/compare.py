"""One cell of `compare`: a training run and its test."""

import math
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from harness.config.options import Options
from harness.data.module import ImageData
from harness.errors import Diverged, InputError
from harness.run.run import Run
from harness.study.ceiling import synchronized_clock
from harness.study.memory import memory_figures
from harness.study.plan import Cell, Plan

_CURVE_POINTS = 200


class MissingMetric(InputError):
    """It would be missing from every cell, so it stops the study."""


class Compare(Callback):
    def __init__(self, plan: Plan, cell: Cell) -> None:
        self.metric, steps = plan.settings["metric"], plan.settings["steps"]
        self.observers = [self]
        self.options: Options = [("trainer.max_steps", steps), ("trainer.max_epochs", -1)] if steps else []
        self.figures: dict[str, float | None] = {}
        # Kept on the device and read at the end, since logging this often would slow the step.
        self._losses: list[tuple[int, Tensor]] = []
        self._stride = 1
        self._batches = 0

    def measure(self, run: Run, folder: Path) -> dict[str, Any]:
        self.run = run
        summary = run.execute(folder, then=self._test)
        metrics, timing = summary["metrics"], summary["timing"]
        metric = self.metric or next((tag for tag in ("test/acc", "val/acc") if tag in metrics), None)
        if metric not in metrics:
            logged = ", ".join(tag for tag in metrics if not tag.startswith(("time/", "memory/", "numerics/", "gpu/")))
            cause = f"The model does not log '{metric}'" if metric else "The model logs no test/acc or val/acc"
            raise MissingMetric(f"{cause}. Pass --metric with one of: {logged}.")
        if not math.isfinite(metrics[metric]):
            raise Diverged(f"{metric} ended as {metrics[metric]}.")
        if timing:
            train_s = timing["mean_cycle_ms"] * self._batches / 1000
            self.figures |= {"train_s": train_s, "step_ms": timing["step_ms"], "data_wait_ms": timing["data_wait_ms"]}
        self.figures |= {
            "train_loss": self._curve[-1][1] if self._curve else None,
            "test_loss": next((value for tag, value in metrics.items() if "test" in tag and "loss" in tag), None),
            "test_acc": metrics.get("test/acc"),
            "metric": metrics[metric],
            "skipped_steps": summary["skipped_steps"],
        }
        return {"figures": self.figures, "metric": metric, "curve": self._curve}

    def _test(self) -> None:
        module, data = self.run.module, self.run.data
        self.figures |= memory_figures(self.run.logger.latest, data)
        if isinstance(data, ImageData):
            has_data = data.has_labelled("test")
        else:
            has_data = is_overridden("test_dataloader", data, LightningDataModule) or is_overridden(
                "test_dataloader", module
            )
        if has_data and is_overridden("test_step", module):
            for _ in range(2 if self.run.speed.device.type == "cuda" else 1):  # the first pass autotunes
                self.run.evaluate("test")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = synchronized_clock(pl_module.device)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batches += 1
        self._loss = outputs.get("loss") if outputs else None
        if self._loss is None:
            self._loss = next((value for tag, value in trainer.callback_metrics.items() if "loss" in tag), None)
        if self._loss is not None and self._batches % self._stride == 0:
            self._losses.append((self._batches, self._loss.clone()))
            if len(self._losses) == _CURVE_POINTS:
                self._losses, self._stride = self._losses[1::2], 2 * self._stride

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.figures["train_with_warmup_s"] = synchronized_clock(pl_module.device) - self._began
        if self._loss is not None and self._losses[-1][0] != self._batches:
            self._losses.append((self._batches, self._loss))
        factor = trainer.accumulate_grad_batches  # Lightning hands out the loss divided by it
        self._curve = [(batch, factor * float(torch.mean(loss.float()))) for batch, loss in self._losses]
        for batch, loss in self._curve:
            self.run.logger.experiment.add_scalar("train/loss_by_batch", loss, batch)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = synchronized_clock(pl_module.device)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.figures["test_s"] = synchronized_clock(pl_module.device) - self._began
