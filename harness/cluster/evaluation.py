"""Evaluation on several devices in which every sample counts once, and no rank is left waiting.

A step may talk to the other ranks, so all of them run the same number of batches, of the same sizes. Where the samples
do not go round, some ranks run a filler batch, which is then counted out as a whole.
"""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.fabric.utilities.data import has_iterable_dataset, sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchmetrics import Metric, SumMetric

from harness.data.batches.loader import ImageLoader
from harness.internals.evaluation import LoggedValues, around_batches, forget_updates, replace_loaders, with_batches
from harness.internals.names import available
from harness.notices import notice
from harness.ranks import gather
from harness.scoped import Scoped

_PADDING_SAMPLERS = (DistributedSampler.__iter__, DistributedSamplerWrapper.__iter__)


@dataclass(frozen=True)
class Deal:
    """Each rank takes `even` samples in turn. Then comes a batch of `last`, which counts on the first `real` ranks."""

    ranks: int
    batch_size: int
    even: int
    last: int
    real: int

    @classmethod
    def of(cls, samples: int, ranks: int, batch_size: int) -> "Deal":
        """With the least filler. Much code fails on a batch of one, so there is none unless there would be anyway."""
        deals = [
            cls(ranks, batch_size, (samples - last * real) // ranks, last, real)
            for last in range(1, min(batch_size, samples) + 1)
            for real in range(1, ranks)
            if samples >= last * real and (samples - last * real) % ranks == 0
        ]
        anyway = 1 in (samples % batch_size, math.ceil(samples / ranks) % batch_size)
        return min(deals, key=lambda deal: (not anyway and deal.has_single, deal.last * (ranks - deal.real)))

    @property
    def has_single(self) -> bool:
        return 1 in (self.last, self.even % self.batch_size)

    def __len__(self) -> int:
        return math.ceil(self.even / self.batch_size) + 1

    def positions(self, rank: int) -> tuple[range, range]:
        dealt = self.even * self.ranks
        filler = range(self.last)
        last = range(dealt + rank, dealt + self.last * self.real, self.real) if rank < self.real else filler
        return range(rank, dealt, self.ranks), last


@dataclass
class _DealtBatches:
    """A batch sampler, in the order of a DistributedSampler."""

    sampler: DistributedSampler
    deal: Deal

    def __len__(self) -> int:
        return len(self.deal)

    def __iter__(self) -> Iterator[list[int]]:
        whole: Any = copy.copy(self.sampler)
        whole.num_replicas, whole.rank = 1, 0
        whole.num_samples = whole.total_size = len(whole.dataset)
        order = list(whole)
        for part in self.deal.positions(self.sampler.rank):
            yield from BatchSampler([order[position] for position in part], self.deal.batch_size, drop_last=False)


class _Shard:
    """A rank's batches of one loader. `fillers` has the ranks that run filler, for each batch in which any does."""

    def __init__(self, parts: list[Any], is_sharded: bool, last_fillers: Iterable[int] = ()) -> None:
        self.parts, self.is_sharded = parts, is_sharded
        self.fillers = {len(self) - 1: ranks} if (ranks := set(last_fillers)) else {}

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(*map(iter, self.parts))


class _UnevenShard(_Shard):
    """Of a loader that shards itself. A rank that has run out borrows its filler from one that has not."""

    def __init__(self, loader: Any, is_sharded: bool, lengths: list[Any]) -> None:
        super().__init__([loader], is_sharded)
        self.lengths = lengths

    def __len__(self) -> int:
        if None in self.lengths:
            raise TypeError("The loader has no length.")
        return max(self.lengths)

    def __iter__(self) -> Iterator[Any]:
        self.fillers = {}
        return self._batches(iter(self.parts[0]), len(self.lengths))

    def _batches(self, batches: Iterator[Any], ranks: int) -> Iterator[Any]:
        for index in itertools.count():
            own = list(itertools.islice(batches, 1))
            done = {rank for rank, has_one in enumerate(gather(bool(own), ranks)) if not has_one}
            if len(done) == ranks:
                return
            if done:
                self.fillers[index] = done
                borrowed = next(filter(None, gather(own, ranks)))
                own = own or borrowed
            yield own[0]


def _shard(loader: Any, rank: int, ranks: int) -> _Shard:
    if isinstance(loader, ImageLoader):
        if len(loader.split) % ranks == 0:
            return _Shard([loader], True)
        deal = Deal.of(len(loader.split), ranks, loader.batch_size)
        return _Shard([replace(loader, chosen=part) for part in deal.positions(rank)], True, range(deal.real, ranks))
    batches = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(batches, "sampler", getattr(loader, "sampler", None))
    is_sharded = isinstance(sampler, DistributedSampler) and sampler.num_replicas == ranks
    pads = is_sharded and type(sampler).__iter__ in _PADDING_SAMPLERS and sampler.total_size > len(sampler.dataset)
    if not pads or not isinstance(loader, DataLoader):
        lengths = gather(sized_len(loader), ranks)
        even = None not in lengths and not has_iterable_dataset(loader) and len(set(lengths)) == 1
        return _Shard([loader], is_sharded) if even else _UnevenShard(loader, is_sharded, lengths)
    padded = range(len(sampler.dataset) % ranks, ranks)
    if batches is None:
        return _Shard([loader], True, padded)
    if type(batches) is not BatchSampler:
        notice(f"With a batch sampler of your own, evaluation counts {len(padded)} sample(s) twice.")
        return _Shard([loader], True)
    if batches.drop_last:  # the padding is dropped, or fills up a batch that would have been
        return _Shard([loader], True, () if len(sampler) % batches.batch_size else padded)
    deal = Deal.of(len(sampler.dataset), ranks, batches.batch_size)
    return _Shard([with_batches(loader, _DealtBatches(sampler, deal))], True, range(deal.real, ranks))


class ExactEvaluation(Scoped):
    """Counts filler out of logged values and torchmetrics. `trainer.is_filler_batch` tells other code of it."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size == 1 or trainer.strategy.root_device.type not in ("cpu", "cuda"):
            return
        if not torch.distributed.is_initialized() or not available(
            "exact evaluation", trainer=trainer, metric=SumMetric()
        ):
            return
        self._trainer, self._logged, self._had_filler = trainer, LoggedValues(trainer.world_size), False
        self._shards: list[_Shard] = []
        self.undo.callback(self._shards.clear)
        self.undo.callback(replace_loaders(trainer, self._even_out))
        self.undo.callback(around_batches(trainer, self._counting))
        self.undo.callback(self._logged.install(trainer))
        self.undo.callback(self._warn_of_own_totals)

    def _even_out(self, loaders: list[Any], limits: list[float]) -> list[_Shard]:
        trainer = self._trainer
        self._shards[:] = [_shard(loader, trainer.global_rank, trainer.world_size) for loader in loaders]
        for index, (loader, shard) in enumerate(zip(loaders, self._shards, strict=True)):
            whole = limits[index] == sized_len(loader) and not isinstance(shard, _UnevenShard)
            limits[index] = max(gather(len(shard) if whole else limits[index], trainer.world_size))
        return list(self._shards)

    @contextmanager
    def _counting(self, loader: int, batch: int) -> Iterator[None]:
        trainer, logged = self._trainer, self._logged
        shard = self._shards[loader] if loader < len(self._shards) else _Shard([], False)
        fillers = shard.fillers.get(batch, ())
        self._had_filler |= bool(fillers)
        logged.in_step, logged.any_filler, logged.is_sharded = True, bool(fillers), shard.is_sharded
        logged.is_filler = vars(trainer)["is_filler_batch"] = trainer.global_rank in fillers
        with ExitStack() as undo:
            for metric in _metrics(trainer) if logged.is_filler else ():
                undo.callback(forget_updates(metric))
            yield
        logged.in_step = vars(trainer)["is_filler_batch"] = False

    def _warn_of_own_totals(self) -> None:
        if self._had_filler and self._logged.logged_outside and self._trainer.is_global_zero:
            notice(
                "The evaluation samples do not divide evenly among the devices, so a few were repeated as filler. "
                "What steps log, and torchmetrics, leave them out. A value that your code works out from outputs "
                "that it collected has them in, unless it leaves out the batches with trainer.is_filler_batch."
            )


def _metrics(trainer: Trainer) -> set[Metric]:
    owners = [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]
    held = [value for owner in owners for value in vars(owner).values()]
    held += [item for value in held if type(value) in (dict, list) for item in _items(value)]
    modules = [each for each in (*owners, *held) if isinstance(each, nn.Module)]
    return {part for module in modules for part in module.modules() if isinstance(part, Metric)}


def _items(container: dict | list) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container
