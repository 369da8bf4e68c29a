"""Peak memory, without the scratch space of autotuning."""

from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from .cadence import leading_shape, log, logging_due
from .nvml import Card

_MIB = 2**20
_SHAPES_REMEMBERED = 16


class GpuMemory(Callback):
    """Logs memory on the Trainer's logging steps and at the end.

    cuDNN can take many GiB to autotune for a new shape, so the first batch of each shape stays out of the peaks.
    A figure that cannot be read is left out.

    Tags:
        memory/allocated_peak_mib, memory/reserved_peak_mib: the peaks in torch's allocator since `fit` began.
        memory/device_used_mib, gpu/utilization_percent: of the whole card, from NVML.
        memory/host_rss_mib: this process's resident memory, without mapped files. Without a GPU, it is the only tag.
    """

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._device = torch.device("cpu")
        self._card: Card | None = None
        self._peaks: dict[str, float] = {}
        self._seen: set[tuple] = set()
        self._warming_up = self._warmed = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_card": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        device = trainer.strategy.root_device
        if stage == "fit" or device != self._device:  # the module may be another one
            self._peaks, self._seen, self._warmed = {}, set(), False
        self._card = self._card if device == self._device else None
        self._device, self._warming_up = device, False
        if device.type == "cuda":
            self._card = self._card or Card(device)
            torch.cuda.reset_peak_memory_stats(device)

    def _begin(self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any) -> None:
        if self._card is None:
            return
        kind = (trainer.training, leading_shape(batch))
        if kind not in self._seen and len(self._seen) < _SHAPES_REMEMBERED:
            self._seen.add(kind)
            self.leave_out_batch()

    def leave_out_batch(self) -> None:
        """The rest of the running batch autotunes, so it stays out of the peaks."""
        if self._card is not None and not self._warming_up:
            self._note_peaks()
            self._warming_up = True

    def _end(self, *_: Any) -> None:
        if self._warming_up:
            self._warming_up = False
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)
            self._warmed = True

    def _note_peaks(self) -> None:
        if not self._warmed:
            return
        statistics = torch.cuda.memory_stats_as_nested_dict(self._device)
        for kind in ("allocated", "reserved"):
            tag = f"memory/{kind}_peak_mib"
            self._peaks[tag] = max(self._peaks.get(tag, 0), statistics[f"{kind}_bytes"]["all"]["peak"] / _MIB)

    def read(self) -> dict[str, float]:
        """The current figures, by tag."""
        host = psutil.Process().memory_info()
        figures: dict[str, float | None] = {"memory/host_rss_mib": (host.rss - getattr(host, "shared", 0)) / _MIB}
        if self._card is not None:
            self._note_peaks()
            figures |= self._peaks
            figures["memory/device_used_mib"] = self._card.used_mib()
            figures["gpu/utilization_percent"] = self._card.utilization_percent()
        self.latest = {tag: value for tag, value in figures.items() if value is not None}
        return self.latest

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._end()
        if logging_due(trainer):
            log(trainer, self.read())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        log(trainer, self.read(), finished=True)

    def _evaluation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            log(trainer, self.read())

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end  # type: ignore[assignment]
    on_validation_end = on_test_end = on_predict_end = _evaluation_end
