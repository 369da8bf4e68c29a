"""Saving a run's predictions as they are made, on any number of devices."""

import io
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities import apply_to_collection
from torch import Tensor

from harness.data.interface import data_info
from harness.errors import require
from harness.export.table import TABLE, PredictionTable
from harness.files import replacing
from harness.modules.classifier import Classifier
from harness.notices import notice
from harness.ranks import gather

OUTPUTS = "predictions.pt"
PART_BYTES = 2**28


class _Batch(NamedTuple):
    rank: int
    loader: int
    number: int
    output: Any


def predict(
    trainer: Trainer, module: LightningModule, data: Any, checkpoint: Path | None, folder: Path, out: Path | None
) -> Path | None:
    """A table for the harness's images. For all but a Classifier on them, also the list of `predict_step` results.

    Args:
        out: A .csv file for the table alone, or a .pt file for the list alone. Otherwise they go into `folder`.
    """
    info, ours, wanted = data_info(data), isinstance(module, Classifier), out and out.suffix.lower()
    split, described = info.split("predict"), info.describe()
    require(split or wanted != ".csv", "Only the harness's own images have names for a table. Give --out a .pt file.")
    table = PredictionTable(split, described["classes"], described["task"], ours) if split and wanted != ".pt" else None
    outputs = _Outputs(out or folder / OUTPUTS) if not table or not (ours or out) else None

    def take(batches: list[_Batch]) -> None:
        lines: list[tuple[int, str]] = []
        for batch in batches:
            if outputs:
                outputs.add(batch.output, batch.loader)
            if table:
                shard = range(batch.rank, len(table.split), trainer.world_size)
                places = list(shard[batch.number * data.batch_size :][: data.batch_size])
                lines += zip(places, table.lines(table.split.rows[places].tolist(), batch.output), strict=False)
        if write:  # beside the list, they stay in its order
            write([line for _, line in (lines if outputs else sorted(lines))])

    trainer.callbacks.append(_Collector(take))  # type: ignore[attr-defined]
    with table.writing(out or folder / TABLE) if table and trainer.is_global_zero else nullcontext() as write:
        keeps = is_overridden("on_predict_epoch_end", module)  # it may read them from the Trainer
        trainer.predict(module, datamodule=data, ckpt_path=checkpoint, return_predictions=keeps)
        saved = outputs.finish() if outputs and trainer.is_global_zero else None
    return (out or folder / TABLE) if write else saved


class _Collector(Callback):
    """Every rank hands each batch's output to the first. One that has run out goes on handing over nothing."""

    def __init__(self, take: Callable[[list[_Batch]], None]) -> None:
        self.take = take

    def on_predict_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, number: int, loader: int = 0
    ) -> None:
        on_host = apply_to_collection(outputs, Tensor, Tensor.cpu, allow_frozen=True)
        self._exchange(trainer, _Batch(trainer.global_rank, loader, number, on_host))

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self._exchange(trainer, None):
            pass

    def _exchange(self, trainer: Trainer, own: _Batch | None) -> bool:
        batches = [each for each in gather(own, trainer.world_size) if each]
        if trainer.is_global_zero and batches:
            self.take(batches)
        return bool(batches)


class _Outputs:
    """What predict_step returns, as the list that `Trainer.predict` gives. Too much for memory goes into parts."""

    def __init__(self, path: Path) -> None:
        self.path, self._parts, self._bytes = path, 0, 0
        self._by_loader: dict[int, list[Any]] = defaultdict(list)

    def add(self, output: Any, loader: int) -> None:
        if self._bytes > PART_BYTES:
            self._save_part()
        sizes: list[int] = []
        apply_to_collection(output, Tensor, lambda tensor: sizes.append(tensor.nbytes), allow_frozen=True)
        self._bytes += sum(sizes)
        self._by_loader[loader].append(output)

    def finish(self) -> Path:
        if not self._parts:
            return self._save(self.path)
        path = self._save_part()
        notice(f"The outputs are too large for one file, so they are in {self._parts} parts, up to {path.name}.")
        return path

    def _save_part(self) -> Path:
        self._parts += 1
        return self._save(self.path.with_suffix(f".{self._parts - 1:04}.pt"))

    def _save(self, path: Path) -> Path:
        lists = [self._by_loader[at] for at in range(max(self._by_loader, default=0) + 1)]
        content = io.BytesIO()  # torch's own writer hides why a write failed
        torch.save(lists if len(lists) > 1 else lists[0], content)
        with replacing(path) as file:
            file.write(content.getbuffer())
        for each in lists:
            each.clear()
        self._bytes = 0
        return path
