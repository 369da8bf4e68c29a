"""Going on with another number of devices, in such a way that each update has the samples that it would have had."""

import os
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from harness.data.batches.loader import ImageLoader
from harness.errors import require
from harness.internals.evaluation import with_batches
from harness.internals.loops import Position, prepare_training_loaders
from harness.internals.names import available
from harness.notices import notice
from harness.optim.casting import RUNNING_NORMS
from harness.scoped import Scoped


class RedealtSampler(DistributedSampler):
    """Its order follows from its seed and the epoch, so it has no state to restore."""


@dataclass
class Layout:
    """How the first training loader was shared out.

    Attributes:
        devices: When training began.
        given: The batch size that the loader came with. `total` is that of all devices together.
        seed: Of the order, as a DistributedSampler's. None if it is not known.
        redealt: It has been changed to keep to this.
    """

    devices: int
    given: int | None = None
    total: int | None = None
    shuffle: bool = True
    seed: int | None = None
    redealt: bool = False


class Redealing(Scoped):
    """Keeps the `layout` in checkpoints.

    Attributes:
        batch_size: On one device, if it has been changed.
    """

    def __init__(self) -> None:
        super().__init__()
        self._layout: Layout | None = None
        self.batch_size: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and available("redealing", trainer=trainer):
            self._layout, self.batch_size = Layout(trainer.world_size), None
            self.undo.callback(prepare_training_loaders(trainer, partial(self._prepare, trainer)))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._layout:
            checkpoint["layout"] = asdict(self._layout)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if not (self._layout and trainer.state.fn == "fit" and (states := checkpoint.get("random_states"))):
            return
        layout = Layout(**checkpoint.get("layout", {"devices": len(states)}))
        if layout.redealt or len(states) != trainer.world_size:
            self._layout = replace(layout, redealt=True)
            self._first_pass = (states[0].get("loaders") or [None])[0]
            self._position = Position.of(checkpoint)

    def _prepare(self, trainer: Trainer, index: int, loader: Any) -> Any:
        assert self._layout is not None
        size, devices = _batch_size(loader, trainer.world_size), trainer.world_size
        if self._layout.redealt and not index and self.batch_size is None:
            self._settle(self._layout, loader, size, devices)
        layout = self._layout
        if not layout.redealt:
            if not index and size:
                sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
                order = getattr(sampler, "shuffle", type(sampler) is not SequentialSampler), _seed_of(sampler)
                self._layout = Layout(devices, size, size * devices, *order)
            return loader
        if size is None:
            return loader
        total = size * self._sharing
        counts = ", ".join(str(count) for count in range(1, min(total, 1024) + 1) if not total % count)
        require(
            not total % devices,
            f"This run's batches of {total} samples do not divide among {devices} devices. These numbers of devices "
            f"would do: {counts}.",
        )
        if not index:
            if self.batch_size is None:
                notice(f"Each of {devices} device(s) now takes {total // devices} of a batch's {total} samples.")
            layout.given, layout.total, self.batch_size = size, total, total // devices
        if isinstance(loader, ImageLoader):
            needs_two = any(isinstance(part, RUNNING_NORMS) for part in trainer.lightning_module.modules())
            samples = (
                replace(loader, world_size=layout.devices, batch_size=total // layout.devices).count * layout.devices
            )
            count = -(-samples // devices)
            count += needs_two and count % (total // devices) == 1
            return replace(loader, batch_size=total // devices, fixed_count=count)
        return _redealt(loader, layout, total // devices, trainer.global_rank, devices)

    def _settle(self, layout: Layout, loader: Any, size: int | None, devices: int) -> None:
        """Whether the loader's batch size is the one that it had, or has been worked out for these devices."""
        given, total = layout.given or size, layout.total or (size or 0) * layout.devices
        if size is None or (size != given and size * devices != total):
            notice("The training loader cannot be shared out as it was, so the updates from here on differ.")
            self._layout = Layout(devices)
            return
        self._sharing = total // size
        if isinstance(loader, DataLoader) and layout.devices == 1 and layout.shuffle and layout.seed is None:
            layout.seed = self._seed_of_first_pass(loader)

    def _seed_of_first_pass(self, loader: DataLoader) -> int | None:
        """What a RandomSampler drew for the epoch under way, with which a DistributedSampler gives the same order."""
        if not (self._position.batch and self._first_pass):
            return None
        saved, generator = self._first_pass["pass"], torch.Generator()
        generator.set_state(saved["at_start" if loader.num_workers else "at_first_batch"]["torch"].cpu())
        draw = partial(torch.empty((), dtype=torch.int64).random_, generator=generator)
        if loader.num_workers and not (loader.persistent_workers and saved["number"] > 1):
            draw()  # the workers' seed
        if loader.generator is not None:
            notice("A loader's own generator cannot be shared out, so in this epoch some samples repeat.")
        return int(draw()) - self._position.epoch


def _seed_of(sampler: Any) -> int | None:
    return sampler.seed if isinstance(sampler, DistributedSampler) else None


def _batch_size(loader: Any, devices: int) -> int | None:
    """None if we cannot tell how it shares out its samples."""
    if isinstance(loader, ImageLoader):
        return loader.batch_size
    batches = loader.batch_sampler if isinstance(loader, DataLoader) else None
    if type(batches) is not BatchSampler or isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return None
    return batches.batch_size if devices == 1 or isinstance(batches.sampler, DistributedSampler) else None


def _redealt(loader: DataLoader, layout: Layout, size: int, rank: int, devices: int) -> DataLoader:
    batches: Any = loader.batch_sampler
    sampler, dataset = batches.sampler, loader.dataset
    once_each = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(dataset)  # type: ignore[arg-type]
    if once_each or type(sampler) in (DistributedSampler, SequentialSampler):
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if layout.seed is None else layout.seed  # as Lightning's
        drops = getattr(sampler, "drop_last", False)
        samples = DistributedSampler(dataset, layout.devices, 0, drop_last=drops).total_size
        samples -= samples % (size * devices) if batches.drop_last else 0
        count = -(-samples // devices)
        sampler = RedealtSampler(dataset, devices, rank, layout.shuffle, seed)
        sampler.num_samples, sampler.total_size = count, count * devices
        sampler.drop_last = sampler.total_size <= len(dataset)  # type: ignore[arg-type]
    else:
        notice("This sampler cannot be shared out as it was, so batches keep their size but not their samples.")
    other = with_batches(loader, BatchSampler(sampler, size, batches.drop_last))
    vars(other).update(sampler=sampler, batch_size=size)
    return other
