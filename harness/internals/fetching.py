"""The moment at which the Trainer asks its training loader for a batch. No hook marks it."""

from collections.abc import Callable

from lightning.pytorch import Trainer
from lightning.pytorch.profilers import PassThroughProfiler


def call_before_fetch(trainer: Trainer, listener: Callable[[], None]) -> Callable[[], None]:
    """Takes effect from the next epoch's start. Returns its undo, which may be called in any order with others'."""
    loop = trainer.fit_loop.epoch_loop
    listeners = vars(loop).setdefault("_fetch_listeners", [])
    listeners.append(listener)
    profiled = type(trainer.profiler) is not PassThroughProfiler  # type: ignore[attr-defined]

    def before_fetch() -> None:
        for each in listeners:
            each()
        if profiled:
            type(loop)._on_before_fetch(loop)

    def undo() -> None:
        listeners.remove(listener)
        if not listeners:
            del vars(loop)["_on_before_fetch"], vars(loop)["_fetch_listeners"]

    vars(loop)["_on_before_fetch"] = before_fetch
    return undo
