"""Private names of Lightning's loops that saving, resuming and sharding a run rely on."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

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


def loader_is_spent(trainer: Trainer) -> bool:
    """Even if it ended before its length."""
    return bool(trainer.is_last_batch or getattr(trainer.fit_loop._data_fetcher, "done", False))


def unused_batches(trainer: Trainer) -> int:
    """One during a step, whose batch is fetched but not yet trained on."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return progress.ready - progress.processed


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
        with override(self, "_flattened", self.stand_ins):
            return super().__iter__()


def iterate_over(combined: CombinedLoader, stand_ins: list[Any]) -> Undo:
    """Has the batches come from `stand_ins`, one for each loader. Users' code still finds its own loaders."""
    return undo_all(mix_in(combined, _WithStandIns), override(combined, "stand_ins", stand_ins))


def replace_training_loaders(trainer: Trainer, replace: Callable[[list[Any]], list[Any]]) -> Undo:
    """`replace(loaders)` gives what is iterated over instead, each time that Lightning has asked for them."""
    loop, undo = trainer.fit_loop, ExitStack()

    def before_first_iterator(load_states: Callable[[], None]) -> None:
        undo.close()
        load_states()
        assert loop._combined_loader is not None
        undo.callback(iterate_over(loop._combined_loader, replace(loop._combined_loader.flattened)))

    return undo_all(wrap(loop, "_load_combined_loader_states", before_first_iterator), undo.close)


def prepare_training_loaders(trainer: Trainer, prepare: Callable[[int, Any], Any]) -> Undo:
    """`prepare(number, loader)` gives each training loader's replacement, before Lightning takes its length."""
    numbers = itertools.count()

    def setup_data(original: Callable[[], None]) -> None:
        nonlocal numbers
        numbers = itertools.count()
        original()

    def prepare_loader(original: Callable[..., Any], *args: Any, **named: Any) -> Any:
        loader = original(*args, **named)
        return prepare(next(numbers), loader) if named.get("mode") == "train" else loader

    return undo_all(
        wrap(trainer.fit_loop, "setup_data", setup_data),
        wrap(trainer._data_connector, "_prepare_dataloader", prepare_loader),
    )


def restore_loops_by(trainer: Trainer, restore: Callable[[dict[str, Any]], bool]) -> Undo:
    """`restore(checkpoint)` takes the place of Lightning's restart logic for this fit, unless it returns false."""
    connector = trainer._checkpoint_connector

    def restore_loops(stock: Callable[[], None]) -> None:
        undo()
        if not restore(connector._loaded_checkpoint):
            stock()

    undo = wrap(connector, "restore_loops", restore_loops) if connector._loaded_checkpoint else lambda: None
    return undo


def describe_position(trainer: Trainer, epoch_over: bool) -> dict[str, Any]:
    """What Lightning's counters do not tell. A hook that saves comes before the rest of its batch's work."""
    loop: Any = trainer.fit_loop.epoch_loop
    epochs, batches = loop.trainer.fit_loop.epoch_progress.total, loop.batch_progress.current
    pending = None
    if epochs.processed > epochs.completed:
        pending = "plateau" if trainer.is_last_batch else None
    elif epochs.started > epochs.processed and trainer.validating and trainer.state.fn == "fit":
        pending = "counting" if loop.val_loop.batch_progress.is_last_batch else "validation"
    elif epochs.started > epochs.processed and batches.processed > batches.completed:
        pending = "validation"
    known = trainer._logger_connector._callback_metrics  # the public one may compute, and talk to the other ranks
    return {
        "epoch_over": epoch_over,
        "pending": pending,
        "reloaded_at": trainer.fit_loop._last_train_dl_reload_epoch,
        "metrics": {tag: float(value) for tag, value in known.items() if isinstance(value, Tensor) and not value.ndim},
    }


Around = Callable[[Trainer], AbstractContextManager]


@dataclass(frozen=True)
class Position:
    """Where training goes on from. It replaces Lightning's restart logic, which repeats and skips work.

    Attributes:
        batch: Those of the epoch that are done. `last_batch` counts them before an epoch that is over was left.
        noted: What `describe_position` gave.
    """

    epoch: int
    batch: int
    last_batch: int
    total_batches: int
    global_step: int
    logged_steps: int
    loader_states: list[dict[str, Any]]
    noted: dict[str, Any]

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "Position":
        loop, noted = checkpoint["loops"]["fit_loop"], checkpoint.get("position", {})
        batches = loop["epoch_loop.batch_progress"]
        done, total = batches["current"]["processed"], batches["total"]["processed"]
        finished = (batches["is_last_batch"] or noted.get("epoch_over")) and done == batches["current"]["ready"]
        return cls(
            epoch=max(0, loop["epoch_progress"]["total"]["started"] - (not finished)),
            batch=0 if finished else done,
            last_batch=done,
            total_batches=total,
            global_step=checkpoint["global_step"],
            logged_steps=loop["epoch_loop.state_dict"]["_batches_that_stepped"],
            loader_states=loop["state_dict"].get("combined_loader", []) if total else [],
            noted=noted,
        )

    def restore(self, trainer: Trainer, pending: Around, epoch_hooks: Around, fetching: Around) -> Undo:
        """The first context surrounds the work that was pending. The others apply to an epoch that was under way."""
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        _set(fit_loop.epoch_progress, self.epoch)
        _set(loop.batch_progress.total, self.total_batches)
        loop._batches_that_stepped = self.logged_steps
        # Both counters, since a change of precision can change the kind of optimization.
        _set(loop.automatic_optimization.optim_progress.optimizer.step, self.global_step)
        _set(loop.manual_optimization.optim_step_progress, self.global_step)
        self._count_batches(loop, self.batch, not self.batch and bool(self.total_batches))
        fit_loop._restarting = loop._restarting = loop.val_loop._restarting = False  # an earlier fit may have left them

        def start_training(start: Callable[[], None]) -> None:
            undos[0]()
            start()
            fit_loop._last_train_dl_reload_epoch = self.noted.get("reloaded_at", self.epoch)
            with pending(trainer):
                self._finish_last_batch(trainer)

        def start_epoch(start: Callable[[], None]) -> None:
            undos[1]()
            with epoch_hooks(trainer) if self.batch else nullcontext():
                start()

        def start_batches(start: Callable[..., None], fetcher: Any) -> None:
            undos[2]()
            self._count_batches(loop, self.batch, False)
            loader = fetcher.combined_loader
            if self.batch:
                loader.reset()
            loader._load_state_dicts(self.loader_states)
            with fetching(trainer) if self.batch else nullcontext():
                if self.batch and not self.epoch:  # in later epochs, `start` makes the new iterator
                    iter(fetcher)
                start(fetcher)
            if self.loader_states and not self.batch and not getattr(fetcher, "batches", None):
                fetcher.iterator = _past_the_last_epoch(loader)

        undos = [
            wrap(fit_loop, "on_run_start", start_training),
            wrap(fit_loop, "on_advance_start", start_epoch),
            wrap(loop, "on_run_start", start_batches),
        ]
        return undo_all(*undos)

    def _count_batches(self, loop: Any, done: int, is_last: bool) -> None:
        _set(loop.batch_progress.current, done)
        loop.batch_progress.is_last_batch = is_last

    def _finish_last_batch(self, trainer: Any) -> None:
        if not (pending := self.noted.get("pending")):
            return
        fit_loop, loop, over = trainer.fit_loop, trainer.fit_loop.epoch_loop, not self.batch
        trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in self.noted["metrics"].items()})
        _set(fit_loop.epoch_progress, self.epoch - over)
        fit_loop.epoch_progress.increment_ready()
        fit_loop.epoch_progress.increment_started()
        self._count_batches(loop, self.last_batch, over)
        if pending != "plateau":
            loop._skip_next_val = pending == "counting"
            loop.on_advance_end(fit_loop._data_fetcher)
        if over and pending == "counting":
            fit_loop.on_advance_end()
        elif over:  # as in stock, the hooks that end the epoch are left out, since they may need its steps' outputs
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        _set(fit_loop.epoch_progress, self.epoch)


def _set(progress: Any, count: int) -> None:
    for tracker in (progress.total, progress.current) if hasattr(progress, "total") else (progress,):
        tracker.reset()
        tracker.increment_by(count)


def _past_the_last_epoch(loader: Any) -> Iterator[Any]:
    """Lightning never asks a loader for more than its length, so one restored at an epoch's end may only now end."""
    with suppress(StopIteration):
        try:
            yield next(loader)
        except StopIteration:
            iter(loader)
        while True:
            yield next(loader)
