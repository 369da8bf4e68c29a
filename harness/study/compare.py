"""One cell of `compare`: a training run and its test."""

import math
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from harness.callbacks import cadence
from harness.config.options import Options
from harness.data.interface import data_info
from harness.errors import Diverged, InputError
from harness.profiling.steps import synchronized_clock
from harness.report.metrics import BEATS_CONSTANT, is_own, is_top1, quantity_of, stage_of, usual_metric
from harness.run.run import Run
from harness.study.bench import memory_figures
from harness.study.inputs import built_in_description, datasets_of
from harness.study.plan import Cell, Plan

_CURVE_POINTS = 200


class MissingMetric(InputError):
    """It would be missing from every cell, so it stops the study."""


def find_metric(given: str | None, tags: Collection[str]) -> str:
    metric = given or usual_metric(tags)
    if metric is None or metric not in tags:
        cause = f"The model does not log '{given}'" if given else "The model logs no metric with a usual name"
        logged = ", ".join(filter(is_own, tags))
        raise MissingMetric(
            f"{cause}. " + (f"Pass --metric with one of: {logged}." if logged else "Log one with self.log.")
        )
    return metric


def can_test(run: Run) -> bool:
    module, data = run.module, run.data
    has_data = data_info(data).has_labelled("test")
    if has_data is None:
        hook = "test_dataloader"
        has_data = is_overridden(hook, data, LightningDataModule) or is_overridden(hook, module)
    return has_data and is_overridden("test_step", module)


class Compare(Callback):
    def __init__(self, plan: Plan, cell: Cell) -> None:
        self.metric, steps = plan.settings["metric"], plan.settings["steps"]
        self.observers = [self]
        length: Options = [("trainer.max_steps", steps), ("trainer.max_epochs", -1)] if steps else []
        self.options = plan.options(cell) + length
        self.figures: dict[str, float | None] = {}
        # Kept on the device and read at the end, since logging this often would slow the step.
        self._losses: list[tuple[int, Tensor]] = []
        self._stride = 1
        self._batches = 0
        self._validated: dict[str, dict[int, float]] = {}
        self._evaluated: Counter[str] = Counter()

    def measure(self, run: Run, folder: Path) -> dict[str, Any]:
        self.run = run
        summary = run.execute(folder, then=self._test)
        metrics, timing = summary["metrics"], summary["timing"]
        metric = find_metric(self.metric, metrics)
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
            "beats_constant": self._beats_constant(metric, metrics),
            "skipped_steps": summary["skipped_steps"],
        }
        curves = {"curve": self._curve, "validation": self._validation_curves(metric)}
        return {"figures": self.figures, "metric": metric, "data": {"samples": self._samples()}, **curves}

    def _beats_constant(self, metric: str, metrics: dict[str, float]) -> float | None:
        """As the Classifier logs it. For another module, its accuracy is set against the commonest class's share."""
        stage = stage_of(metric) or "val"
        logged, split = metrics.get(f"{stage}/{BEATS_CONSTANT}"), data_info(self.run.data).split(stage)
        if logged is not None or split is None or split.labels.is_floating_point() or not is_top1(metric):
            return logged
        return float(metrics[metric] > int(split.labels[split.rows].bincount().max()) / len(split) + 1e-6)

    def _test(self) -> None:
        self.figures |= memory_figures(self.run.logger.latest, self.run.data)
        if can_test(self.run):
            for _ in range(2 if self.run.trainer.strategy.root_device.type == "cuda" else 1):  # the first autotunes
                self.run.evaluate("test")

    def _validation_curves(self, metric: str) -> dict[str, list[tuple[int, float]]]:
        """Of the loss, and of the metric or its counterpart on the validation set."""
        tags = [tag for name in ("loss", quantity_of(metric)) for tag in self._validated if quantity_of(tag) == name]
        points = {tag: list(self._validated[tag].items()) for tag in tags}
        return {tag: each[:: -math.ceil(len(each) / _CURVE_POINTS)][::-1] for tag, each in points.items()}

    def _samples(self) -> dict[str, int]:
        """Where an evaluation is limited, or its data set has no length, those that it was given."""
        trainer = self.run.trainer
        sizes = built_in_description(self.run.data).get("samples") or {
            split: len(dataset) for split, dataset in datasets_of(trainer).items()
        }
        limits = {"val": trainer.limit_val_batches, "test": trainer.limit_test_batches}
        whole = [split for split in sizes if repr(limits.get(split, 1.0)) == "1.0"]
        return sizes | {split: count for split, count in self._evaluated.items() if count and split not in whole}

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

    def _count(self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int, loader: int = 0) -> None:
        split = "test" if trainer.testing else "val"
        if not loader and not trainer.sanity_checking:
            samples, *_ = cadence.leading_shape(batch) or (0,)
            self._evaluated[split] = (self._evaluated[split] if index else 0) + samples

    on_validation_batch_start = on_test_batch_start = _count  # type: ignore[assignment]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for tag, value in () if trainer.sanity_checking else trainer.callback_metrics.items():
            if stage_of(tag) == "val" and not tag.endswith("_step"):
                self._validated.setdefault(tag, {})[self._batches] = float(value)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = synchronized_clock(pl_module.device)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.figures["test_s"] = synchronized_clock(pl_module.device) - self._began
