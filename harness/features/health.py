"""Logs the update rule's figures, and stops a run that has diverged."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from harness.callbacks import cadence
from harness.errors import Diverged, either, setting
from harness.notices import notice
from harness.numerics.culprit import find_culprit, first_bad_weight
from harness.optim.counters import Reading
from harness.optim.scaler import COLLAPSED_SCALE
from harness.precision.plugin import ModePrecision
from harness.ranks import gather

BAD_LOSSES_LIMIT = 3
SKIPS_LIMIT = 10
_UNLOGGED_BATCHES_LIMIT = 200


class Health(Callback):
    """On a GPU it looks only when the Trainer waits for the device anyway. Meanwhile bad steps are skipped.

    Tags:
        numerics/loss_scale, numerics/skipped_steps, numerics/grad_norm (unscaled, before the Trainer's clipping).
    """

    def __init__(self, precision: ModePrecision) -> None:
        self.precision = precision
        self._batch: Any = None
        self._unchecked = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batch = None
        self._limit = 1 if self.precision.device.type == "cpu" else _UNLOGGED_BATCHES_LIMIT

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batch = batch
        self._unchecked += 1
        logging = cadence.logging_due(trainer)
        if logging or self._unchecked >= self._limit:
            self._unchecked = 0
            reading = self.precision.rule.counters.read()
            if logging:
                self._log(trainer, reading)
            self._judge(trainer, self._fault(reading))

    def _log(self, trainer: Trainer, reading: Reading, finished: bool = False) -> None:
        figures = {
            "loss_scale": reading.loss_scale,
            "skipped_steps": reading.skipped_steps,
            "grad_norm": reading.grad_norm,
        }
        known = {
            f"numerics/{name}": value for name, value in figures.items() if value is not None and math.isfinite(value)
        }
        cadence.log(trainer, known, finished)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._batch is not None:
            self._judge(trainer, self._fault(self.precision.rule.counters.read()), weights=True)

    def on_exception(self, *_: Any) -> None:
        self._batch = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batch is None:
            return
        reading = self.precision.rule.counters.read()
        self._log(trainer, reading, finished=True)
        self._judge(trainer, self._fault(reading, final=True), weights=True)
        self._batch = None
        if reading.skipped_steps >= trainer.global_step > 0:
            notice(
                "Every step overflowed and was skipped, so nothing was learnt. Train longer, or lower "
                + either("--loss_scale.", "loss_scale.")
            )
        elif reading.skipped_steps and not self.precision.rule.scaler.dynamic:
            notice(f"{reading.skipped_steps} step(s) had infinite or NaN gradients and were skipped.")

    def _fault(self, reading: Reading, final: bool = False) -> str | None:
        dynamic = self.precision.rule.scaler.dynamic
        # A run that ends on a bad loss has not shown that it passes.
        if reading.bad_losses_in_a_row >= (1 if final else BAD_LOSSES_LIMIT):
            return f"the loss was infinite or NaN on the last {reading.bad_losses_in_a_row} batch(es)"
        if dynamic and (reading.loss_scale or 0) <= COLLAPSED_SCALE:
            if reading.skips_in_a_row or final:
                return "the loss scale collapsed below 1"
            self._limit = 1  # wait for a batch that overflows, so as to find the culprit
        # A dynamic scale may need many halvings, so it gets until it collapses.
        if reading.skips_in_a_row >= SKIPS_LIMIT and (final or not dynamic):
            return f"the gradients overflowed on the last {reading.skips_in_a_row} steps"
        return None

    def _judge(self, trainer: Trainer, fault: str | None, weights: bool = False) -> None:
        rule = self.precision.rule
        if trainer.world_size > 1 and trainer.strategy.reduce_boolean_decision(bool(fault), all=False):
            fault = next(filter(None, gather(fault, trainer.world_size)))
        bad_weight = first_bad_weight(rule) if fault or weights else None
        if not fault and not bad_weight:
            return
        reading = rule.counters.read()
        self._log(trainer, reading)
        if bad_weight:
            fault, advice = f"the weight '{bad_weight}' is infinite or NaN", f"Lower {_rate()}."
        else:
            _, culprit = min(gather(find_culprit(trainer, rule, self._batch), trainer.world_size))
            advice = f"{culprit} {self._remedy(reading)}"
        raise Diverged(f"Training diverged by step {trainer.global_step}: {fault}. {advice}")

    def _remedy(self, reading: Reading) -> str:
        if self.precision.mode.compute != "float16":
            return f"Check the data, or lower {_rate()}."
        static = reading.loss_scale and not self.precision.rule.scaler.dynamic and not reading.bad_losses_in_a_row
        if static:
            return f"Try {setting('loss_scale', 'dynamic')}."
        return f"Run `{either('harness diagnose', 'harness.diagnose')}`, use a bf16 mode, or lower {_rate()}."


def _rate() -> str:
    return either("--lr", "the learning rate")
