"""Taking the waits for the GPU, and work that has no effect, out of Lightning's loop."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from harness.internals import overhead
from harness.internals.patching import override, undo_all, wrap
from harness.ranks import HostChannel
from harness.step.observers import is_marked

_REFRESH_S = 0.2


class LateNumbers:
    """Reads tensors without waiting, and so a little late. Only the first reading of a name waits."""

    def __init__(self) -> None:
        self._shown: dict[str, Any] = {}
        self._flying: tuple[dict[str, Tensor], torch.cuda.Event] | None = None
        self._asked_at = 0.0

    def __call__(self, values: dict[str, Any]) -> dict[str, Any]:
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        if self._flying and self._flying[1].query():
            self._shown |= {name: value.item() for name, value in self._flying[0].items()}
            self._flying = None
        self._shown |= {name: tensors[name].item() for name in tensors.keys() - self._shown.keys()}
        if tensors and not self._flying and time.monotonic() - self._asked_at > _REFRESH_S:
            copies = {name: value.to("cpu", non_blocking=True) for name, value in tensors.items()}
            self._flying, self._asked_at = (copies, torch.cuda.current_stream().record_event()), time.monotonic()
        return {name: self._shown[name] if name in tensors else value for name, value in values.items()}


class NoWaits:
    """`prog_bar=True` and logged Python numbers do not wait, and nor do several ranks' checks for SIGTERM."""

    def __init__(self, on: bool) -> None:
        self.on = on
        self.check_for_sigterm: Callable[[], None] | None = None
        self._late: LateNumbers | None = None
        self._log: overhead.QuickLog | None = None
        self._drawing, self._drawn_at = False, 0.0

    def begin(self, trainer: Trainer, undo: ExitStack) -> None:
        """When training begins."""
        if not self.on:
            return
        module = trainer.lightning_module
        undo.callback(vars(self).update, vars(self).copy())
        undo.callback(overhead.skip_empty_calls(trainer, filter(is_marked, vars(trainer)["callbacks"])))
        self._log = overhead.QuickLog(module) if type(module).log is LightningModule.log else None
        if module.device.type != "cuda":
            return
        self._late = LateNumbers()
        if bar := trainer.progress_bar_callback:
            undo.callback(wrap(bar, "on_train_batch_end", self._draw))
        if trainer.world_size > 1:
            channel = HostChannel()

            def check_for_sigterm() -> None:
                if channel.maximum([trainer.received_sigterm and trainer.is_global_zero])[0]:
                    raise SIGTERMException

            self.check_for_sigterm = check_for_sigterm

    def logging(self) -> undo_all:
        """Around a step. A `log` that someone has put on the module itself gets every call as it was made."""
        log = self._log
        return wrap(log.module, "log", log) if log and "log" not in vars(log.module) else undo_all()

    def _draw(self, draw: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Lightning's bars are drawn up to 100 times a second, which takes longer than a replayed step."""
        bar = trainer.progress_bar_callback
        stock = type(bar) is RichProgressBar or (type(bar) is TQDMProgressBar and bar.refresh_rate == 1)
        last = trainer.is_last_batch or trainer.should_stop or trainer.global_step == trainer.max_steps
        if not stock or last or time.monotonic() - self._drawn_at > _REFRESH_S:
            self._drawn_at = time.monotonic()
            with override(self, "_drawing", True):
                draw(trainer, *args, **kwargs)

    def read_for_bar(self, values: dict[str, Any]) -> dict[str, Any]:
        """Anything but the bar gets the current values."""
        if self._drawing and self._late:
            return self._late(values)
        values.update({name: value.item() for name, value in values.items() if isinstance(value, Tensor)})
        return values
