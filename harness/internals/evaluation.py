"""Private names of Lightning's evaluation loops and logged results, and of torchmetrics' states."""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector import result as logged
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import Metric

from harness.internals.loops import iterate_over
from harness.internals.patching import Undo, undo_all, wrap
from harness.ranks import gather

_COMBINE: dict[Callable, Callable] = {torch.max: torch.amax, torch.min: torch.amin}


def _loops(trainer: Trainer) -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


def replace_loaders(trainer: Trainer, replace: Callable[[list[Any], list[float]], list[Any]]) -> Undo:
    """`replace(loaders, limits)` gives what is iterated over instead, and may change each one's limit in batches.

    Loaders that are zipped together, or that the step fetches from by itself, stay as they are.
    """
    undos: list[Undo] = []

    def setup_data(loop: Any, original: Callable[[], None]) -> None:
        before = loop._max_batches
        original()
        if loop._max_batches is not before and loop._is_sequential and not _fetches_by_itself(trainer):
            combined = loop._combined_loader
            undos.append(iterate_over(combined, replace(combined.flattened, loop._max_batches)))

    undos += [wrap(loop, "setup_data", partial(setup_data, loop)) for loop in _loops(trainer)]
    return lambda: undo_all(*undos)()


def _fetches_by_itself(trainer: Trainer) -> bool:
    step = getattr(trainer.lightning_module, "test_step" if trainer.testing else "validation_step")
    return is_param_in_hook_signature(step, "dataloader_iter", explicit=True)


def with_batches(loader: DataLoader, batch_sampler: Iterable[list[int]]) -> DataLoader:
    """A DataLoader refuses a new batch sampler, and a subclass may not be built again from its attributes."""
    other = copy.copy(loader)
    vars(other).update(batch_sampler=batch_sampler, _iterator=None)
    return other


def around_batches(trainer: Trainer, context: Callable[[int, int], AbstractContextManager]) -> Undo:
    """`context(loader number, batch number)` surrounds each step with its hooks."""

    def step(original: Callable[..., None], batch: Any, batch_idx: int, dataloader_idx: int, *rest: Any) -> None:
        with context(dataloader_idx, batch_idx):
            original(batch, batch_idx, dataloader_idx, *rest)

    return undo_all(*(wrap(loop, "_evaluation_step", step) for loop in _loops(trainer)))


class LoggedValues:
    """Reduces over all ranks what evaluation steps give to `self.log`. The ranks need not log the same names.

    Attributes:
        in_step: A step or one of its hooks is running.
        is_filler: This rank's batch does not count.
        any_filler: Some rank's does not.
        is_sharded: The ranks are known to have different samples, without which their sums cannot be added.
        logged_outside: Whether a plain value has been logged outside the steps.
    """

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.in_step = self.is_filler = self.any_filler = self.is_sharded = self.logged_outside = False
        self._keys: set[str] = set()

    def install(self, trainer: Trainer) -> Undo:
        loops = _loops(trainer)
        return undo_all(
            *(wrap(loop._results, "update_metrics", partial(self._update, loop._results)) for loop in loops),
            *(wrap(loop, "_store_dataloader_outputs", partial(self._end_loader, loop._results)) for loop in loops),
        )

    def _update(self, results: Any, update: Callable[..., None], key: str, value: Any, batch_size: int) -> None:
        result = results[key]
        if not result.is_tensor or not self.in_step:
            self.logged_outside |= result.is_tensor
            return update(key, value, batch_size)
        meta, before = result.meta, _totals(result)
        update(key, value, batch_size)
        if self.is_filler and meta.on_epoch:
            vars(result).update(before)
        if meta.sync.rank_zero_only or meta.sync.group is not None:
            return None
        if meta.on_step and meta.sync.should and self.any_filler:
            values = gather(None if self.is_filler else value.detach().cpu(), self.world_size)
            shares = [{"value": each, "cumulated_batch_size": 1} for each in values if each is not None]
            result._forward_cache = _reduced(shares, meta).to(result._forward_cache)
        if meta.on_epoch and (self.is_sharded or meta.sync.should or not meta.is_sum_reduction):
            self._keys.add(key)
        return None

    def _end_loader(self, results: Any, store: Callable[[], None]) -> None:
        own = {}
        for key in [key for key in results if key in self._keys]:
            meta = copy.copy(results[key].meta)
            meta._sync = None  # it holds the strategy
            own[key] = meta, {name: total.cpu() for name, total in _totals(results[key]).items()}
        self._keys.clear()
        by_rank, borrowed = gather(own, self.world_size), []
        for key, (meta, _) in {key: entry for each in by_rank for key, entry in each.items()}.items():
            value = _reduced([each[key][1] for each in by_rank if key in each], meta)
            if key not in results:  # callbacks must find the same names on every rank
                borrowed.append(key)
                meta.sync = logged._Sync()
                results[key] = logged._ResultMetric(meta, is_tensor=True)
            result = results[key]
            result._computed, result.has_reset = value.to(result.value), False
        store()
        for key in borrowed:
            del results[key]


def _totals(result: Any) -> dict[str, Tensor]:
    return {name: vars(result)[name] for name in ("value", "cumulated_batch_size") if name in vars(result)}


def _reduced(totals: list[dict[str, Any]], meta: Any) -> Tensor:
    values = torch.stack([each["value"].double().reshape(()) for each in totals])
    value = _COMBINE.get(meta.reduce_fx, torch.sum)(values)
    return value / sum(each["cumulated_batch_size"] for each in totals) if meta.is_mean_reduction else value


def forget_updates(metric: Metric) -> Undo:
    """The undo takes back what the metric is given meanwhile. Its states keep the form that the other ranks' have."""
    before = {
        name: state.clone() if isinstance(state, Tensor) else list(state) for name, state in metric.metric_state.items()
    }

    def undo() -> None:
        for name, now in metric.metric_state.items():
            old: Any = before[name]
            if isinstance(now, Tensor) and isinstance(old, Tensor):
                setattr(metric, name, old if old.ndim else old.to(now).expand_as(now).clone())
            elif isinstance(now, list):
                joined = metric._reductions[name] is not None  # otherwise each item is gathered on its own
                added = [_emptied(item, joined) for item in now[len(old) :]]
                setattr(metric, name, [*now[: len(old)], *added])
        metric._computed = None

    return undo


def _emptied(item: Any, joined: bool) -> Any:
    return torch.atleast_1d(item)[:0] if isinstance(item, Tensor) and (item.ndim or joined) else item
