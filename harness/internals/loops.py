"""Private names of Lightning's loops that saving, resuming and sharding a run rely on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from harness.internals.patching import Undo, mix_in, override, undo_all, wrap


def call_when_settled(trainer: Trainer, after_batch: Callable[[], None], after_epoch: Callable[[], None]) -> Undo:
    """Unlike hooks, these run when validation, schedulers and counters are all up to date."""

    def then(after: Callable[[], None], function: Callable[..., None], *arguments: Any) -> None:
        function(*arguments)
        after()

    return undo_all(
        wrap(trainer.fit_loop.epoch_loop, "on_advance_end", partial(then, after_batch)),
        wrap(trainer.fit_loop, "on_advance_end", partial(then, after_epoch)),
    )


def close_short_epoch(trainer: Trainer) -> int | None:
    """If the loader ended before its length, marks the epoch as done all the same, and returns its batches."""
    progress, fetcher = trainer.fit_loop.epoch_loop.batch_progress, trainer.fit_loop._data_fetcher
    if progress.is_last_batch or fetcher is None or not fetcher.done:
        return None
    progress.is_last_batch = True
    return progress.current.ready


def stopped_early(trainer: Trainer) -> bool:
    """Whether training was told to stop short of its length, and has."""
    epochs, steps = trainer.max_epochs or -1, trainer.max_steps
    loop = trainer.fit_loop
    epochs_done = loop.epoch_progress.total.ready - (not trainer.is_last_batch)
    at_length = 0 <= steps <= trainer.global_step or 0 <= epochs <= epochs_done
    return bool(trainer.should_stop and loop._can_stop_early and not at_length)


class _WithStandIns(CombinedLoader):
    stand_ins: list[Any]

    def __iter__(self) -> Any:
        loaders, self._flattened = self._flattened, self.stand_ins
        try:
            return super().__iter__()
        finally:
            self._flattened = loaders


def iterate_over(combined: CombinedLoader, stand_ins: list[Any]) -> Undo:
    """Has the batches come from `stand_ins`, one for each loader. Users' code still finds its own loaders."""
    return undo_all(mix_in(combined, _WithStandIns), override(combined, "stand_ins", stand_ins))


@dataclass(frozen=True)
class Position:
    """Where training goes on from. It replaces Lightning's restart logic, which repeats and skips work."""

    epoch: int
    batch: int
    total_batches: int
    global_step: int
    logged_steps: int
    loader_states: list[dict[str, Any]]

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "Position":
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        finished = batches["is_last_batch"] or not batches["total"]["processed"]
        return cls(
            epoch=loop["epoch_progress"]["total"]["started"] - (not finished),
            batch=0 if finished else batches["current"]["processed"],
            total_batches=batches["total"]["processed"],
            global_step=checkpoint["global_step"],
            logged_steps=loop["epoch_loop.state_dict"]["_batches_that_stepped"],
            loader_states=loop["state_dict"].get("combined_loader", []),
        )

    def restore(self, trainer: Trainer, on_first_batch: Callable[[], None]) -> Undo:
        """Call before training starts, having removed "loops" from the checkpoint."""
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        fit_loop.epoch_progress.increment_by(self.epoch)
        loop.batch_progress.total.increment_by(self.total_batches)
        loop._batches_that_stepped = self.logged_steps
        # Both counters, since a change of precision can change the kind of optimization.
        loop.automatic_optimization.optim_progress.optimizer.step.increment_by(self.global_step)
        loop.manual_optimization.optim_step_progress.increment_by(self.global_step)

        def start_first_epoch(start: Callable[..., None], fetcher: Any) -> None:
            undo()
            loop.batch_progress.current.increment_by(self.batch)
            loader = fit_loop._combined_loader if self.loader_states and self.total_batches else None
            if loader is not None:
                loader._load_state_dicts(self.loader_states)
                if not self.epoch:  # in later epochs, `start` makes the new iterator
                    iter(fetcher)
            start(fetcher)
            if self.batch:
                on_first_batch()
            elif loader is not None and not getattr(fetcher, "batches", None):
                fetcher.iterator = _past_the_last_epoch(loader)

        undo = wrap(loop, "on_run_start", start_first_epoch)
        return undo


def _past_the_last_epoch(loader: Any) -> Iterator[Any]:
    """Lightning never asks a loader for more than its length, so one restored at an epoch's end may only now end."""
    with suppress(StopIteration):
        try:
            yield next(loader)
        except StopIteration:
            iter(loader)
        while True:
            yield next(loader)
