"""Logs the update rule's figures, and stops a run that has diverged."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from harness.callbacks import cadence
from harness.errors import Diverged, either, setting
from harness.internals.trainer import accumulating, repeat_step
from harness.notices import notice
from harness.numerics.culprit import find_culprit, spoilt_elements
from harness.optim.casting import map_tensors
from harness.optim.counters import COLLAPSED_SCALE, Reading
from harness.precision.plugin import ModePrecision
from harness.ranks import gather
from harness.step.held_logs import HeldLogs

# Losses in a row that are not finite, after which the weights are suspected.
BAD_LOSSES_LIMIT = 3
# Skipped steps in a row after which the weights count as stuck: an epoch's worth, within these bounds.
FEWEST_SKIPS, MOST_SKIPS = 10, 100
_UNLOGGED_BATCHES_LIMIT = 200


class Health(Callback):
    """On a GPU it looks only when the Trainer waits for the device anyway. Meanwhile bad steps are skipped.

    Tags:
        numerics/loss_scale, numerics/skipped_steps, numerics/grad_norm (unscaled, before the Trainer's clipping).

    Args:
        stops: If false, it only logs.
    """

    def __init__(self, precision: ModePrecision, stops: bool = True) -> None:
        self.precision, self.stops = precision, stops
        self._first_batch: Callable[[], Any] | None = None  # of the fit that is under way

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_batch, self._unchecked, self._cleared = None, 0, 0
        self._limit = 1 if self.precision.device.type == "cpu" else _UNLOGGED_BATCHES_LIMIT
        self._bad_from_the_start = spoilt_elements(self.precision.rule)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._first_batch = self._first_batch or _parked(batch)
        self._unchecked += 1
        logging = cadence.logging_due(trainer)
        # The epoch's end is where the last good checkpoint would be replaced.
        due = self._unchecked >= self._limit or (trainer.is_last_batch and trainer.checkpoint_callback)
        if logging or (due and not accumulating(trainer)):
            self._unchecked = 0
            reading = self.precision.rule.counters.read()
            if logging:
                self._log(trainer, reading)
            self._judge(trainer, reading, BAD_LOSSES_LIMIT, lambda: batch)

    def _log(self, trainer: Trainer, reading: Reading, finished: bool = False) -> None:
        figures = {name: getattr(reading, name) for name in ("loss_scale", "skipped_steps", "grad_norm")}
        known = {
            f"numerics/{name}": value for name, value in figures.items() if value is not None and math.isfinite(value)
        }
        cadence.log(trainer, known, finished)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._first_batch and self.stops:
            self._check_weights(trainer)

    def on_exception(self, *_: Any) -> None:
        self._first_batch = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._first_batch:
            return
        reading = self.precision.rule.counters.read()
        self._log(trainer, reading, finished=True)
        if self.stops:
            self._check_weights(trainer)
        self._cleared = 0
        self._judge(trainer, reading, 1, self._first_batch)
        self._first_batch = None
        if reading.skipped_steps >= trainer.global_step > 0:
            notice(
                "Every step overflowed and was skipped, so nothing was learnt. Train longer, or lower "
                + either("--loss_scale.", "loss_scale.")
            )
        elif reading.skipped_steps and not self.precision.rule.scaler.dynamic:
            notice(f"{reading.skipped_steps} step(s) had infinite or NaN gradients and were skipped.")

    def _judge(self, trainer: Trainer, reading: Reading, bad_losses_limit: int, batch: Callable[[], Any]) -> None:
        """All ranks skip the same steps, so they go the same way here. The culprit is sought in `batch`."""
        skips = reading.skips_in_a_row
        self._cleared = min(self._cleared, skips)
        if not skips or not self.stops:
            return
        bad_losses = max(gather(reading.bad_losses_in_a_row, trainer.world_size))
        fault = f"the loss was infinite or NaN on the last {bad_losses} batch(es)"
        if self._is_stuck(trainer, reading):
            overflowed = f"the gradients overflowed on the last {skips} steps"
            collapsed = "the loss scale collapsed below 1" if self.precision.rule.scaler.dynamic else overflowed
            self._stop(trainer, fault if bad_losses else collapsed, batch())
        if bad_losses >= bad_losses_limit and skips > 2 * self._cleared:
            if any(gather(self._fails_on_first_batch(trainer), trainer.world_size)):
                self._stop(trainer, fault, batch())
            self._cleared = skips

    def _is_stuck(self, trainer: Trainer, reading: Reading) -> bool:
        # A dynamic scale may need many halvings, so it gets until it collapses.
        if self.precision.rule.scaler.dynamic and (reading.loss_scale or 0) > COLLAPSED_SCALE:
            return False
        epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        return reading.skips_in_a_row >= min(MOST_SKIPS, max(FEWEST_SKIPS, epoch))

    def _fails_on_first_batch(self, trainer: Trainer) -> bool:
        """Tells spoilt weights from a stretch of bad batches. It leaves no trace."""
        rule, module = self.precision.rule, trainer.lightning_module
        if not self._first_batch or (batch := self._first_batch()) is None:
            return True
        buffers = {buffer: buffer.clone() for buffer in module.buffers()}
        with isolate_rng(), rule.rehearsing(), HeldLogs(module).holding():
            repeat_step(trainer, batch)
            failed = rule.counters.read().bad_losses_in_a_row > 0
        module.zero_grad()
        with torch.no_grad():
            for buffer, value in buffers.items():
                buffer.copy_(value)
        return failed

    def _check_weights(self, trainer: Trainer) -> None:
        for name, count in spoilt_elements(self.precision.rule).items():
            if count > self._bad_from_the_start.get(name, 0):
                self._log(trainer, self.precision.rule.counters.read())
                raise _diverged(trainer, f"the weight '{name}' is infinite or NaN. Lower {_rate()}.")

    def _stop(self, trainer: Trainer, fault: str, batch: Any) -> None:
        self._check_weights(trainer)
        rule = self.precision.rule
        self._log(trainer, reading := rule.counters.read())
        _, culprit = min(gather(find_culprit(trainer, rule, batch), trainer.world_size))
        raise _diverged(trainer, f"{fault}. {culprit} {self._remedy(reading)}")

    def _remedy(self, reading: Reading) -> str:
        if self.precision.mode.compute != "float16":
            return f"Check the data, or lower {_rate()}."
        static = reading.loss_scale and not self.precision.rule.scaler.dynamic and not reading.bad_losses_in_a_row
        if static:
            return f"Try {setting('loss_scale', 'dynamic')}."
        return f"Run `{either('harness diagnose', 'harness.diagnose')}`, use a bf16 mode, or lower {_rate()}."


def _parked(batch: Any) -> Callable[[], Any]:
    """Gives the batch again, each tensor on its own device. Meanwhile it takes only the host's memory."""
    devices: dict[Tensor, torch.device] = {}

    def park(tensor: Tensor) -> Tensor:
        devices[parked := tensor.to("cpu", copy=True)] = tensor.device
        return parked

    with suppress(TypeError, AttributeError, RuntimeError):  # a container that cannot be built again
        return partial(map_tensors, lambda tensor: tensor.to(devices[tensor]), map_tensors(park, batch))
    return lambda: batch


def _diverged(trainer: Trainer, cause: str) -> Diverged:
    return Diverged(f"Training diverged by step {trainer.global_step}: {cause}")


def _rate() -> str:
    return either("--lr", "the learning rate")
