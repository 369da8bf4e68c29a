"""What a command-line run changes in Lightning and torch, for as long as it lasts."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from lightning.pytorch import Trainer

from harness.cluster.signals import held
from harness.data.cache.workers import obey_parent_alone
from harness.internals.connectors import excuse_write_errors, leave_signals_alone, load_only_what_is_named
from harness.internals.workers import prepare_workers
from harness.notices import notice


@contextmanager
def taking_over(trainer: Trainer, signals: Collection[int]) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(leave_signals_alone(trainer))
        undo.callback(load_only_what_is_named(trainer))
        # A signal to the whole job reaches the workers too, and the step under way still needs them.
        undo.callback(prepare_workers(partial(held, signals), partial(obey_parent_alone, 0)))
        for logger in trainer.loggers[1:]:  # the first is the run's own
            undo.callback(excuse_write_errors(logger, partial(_tell, type(logger).__name__)))
        yield


def _tell(logger: str, error: OSError) -> None:
    notice(f"{logger} could not write ({error.strerror or error}), so it may lack some values. Training goes on.")
