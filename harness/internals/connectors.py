"""Private names of what Lightning does around its loops: launching, signals, and choosing a checkpoint."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy

from harness import notices
from harness.errors import Diverged
from harness.internals.names import available, find
from harness.internals.patching import Undo, mix_in, override, undo_all, wrap, wrap_in_thread
from harness.ranks import HostChannel

F = TypeVar("F")
defaults_from_environment: Callable[[F], F] = find("lightning.pytorch.utilities.argparse._defaults_from_env_vars") or (
    lambda init: init
)
_Spawner: Any = find("lightning.pytorch.strategies.launchers._MultiProcessingLauncher") or type("Absent", (), {})


def spawns(strategy: Strategy) -> bool:
    """Whether each call of the Trainer runs in new processes, and returns to this one."""
    return isinstance(strategy.launcher, _Spawner)


class _Reporting(_Spawner):
    def _wrapping_function(self, index: int, trainer: Any, function: Any, args: Any, kwargs: Any, *rest: Any) -> None:
        try:
            with notices.collected(trainer.record.notices):
                super()._wrapping_function(index, trainer, function, args, kwargs, *rest)
        except Diverged as error:  # all ranks raise it together, and torch would pass on its text alone
            if index == 0:
                vars(error)["summary"] = _summary(trainer)
                rest[0].put(error)

    def get_extra_results(self, trainer: Any) -> dict[str, Any]:
        return super().get_extra_results(trainer) | {"summary": _summary(trainer)}

    def _recover_results_in_main_process(self, output: Any, trainer: Any) -> None:
        diverged = isinstance(output, Diverged)
        trainer.record.take_from_worker(vars(output).pop("summary") if diverged else output.extra["summary"])
        if diverged:
            raise output
        super()._recover_results_in_main_process(output, trainer)


def _summary(trainer: Any) -> dict[str, Any]:
    trainer.record.from_worker = {}
    trainer.record.keep_metrics(trainer)
    return trainer.summary


def report_from_workers(trainer: Trainer) -> None:
    """Has spawned processes send back their summary, or the news that training diverged."""
    if spawns(trainer.strategy) and available("spawning", trainer=trainer):
        mix_in(trainer.strategy.launcher, _Reporting)


def leave_signals_alone(trainer: Trainer) -> Undo:
    """Lightning's handlers save in the middle of a step, and have the ranks ask about SIGTERM before each batch."""
    return undo_all(
        override(trainer._signal_connector, "register_signal_handlers", lambda: None),
        override(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None),
    )


def agree_on_sigterm(trainer: Trainer) -> Undo:
    """All ranks hear of a SIGTERM at one step's end. Lightning's handler sends a message in the middle of others."""
    connector, loop, heard = trainer._signal_connector, trainer.fit_loop.epoch_loop, list[int]()
    if "register_signal_handlers" in vars(connector):  # they are left alone
        return undo_all()
    channel = HostChannel()

    def end_step(end: Callable[..., None], *arguments: Any) -> None:
        connector.received_sigterm = bool(channel.maximum([len(heard)])[0])
        end(*arguments)

    return undo_all(
        override(connector, "_sigterm_notifier_fn", lambda signum, frame: heard.append(signum)),
        override(loop, "_broadcast_sigterm_tensor", lambda: None),
        wrap(loop, "on_advance_end", end_step),
    )


def load_only_what_is_named(trainer: Trainer) -> Undo:
    """Under SLURM, Lightning loads any hpc_ckpt_N.ckpt in the root folder whenever it is given no checkpoint."""

    def select(original: Callable[..., Any], stage: Any, path: Any, **named: Any) -> Any:
        return None if path is None and named["model_provided"] else original(stage, path, **named)

    return wrap(trainer._checkpoint_connector, "_parse_ckpt_path", select)


def prepare_workers(around_start: Callable[[], AbstractContextManager], first: Callable[[], None]) -> Undo:
    """Any loader's workers, wherever it is kept, start under `around_start()` and begin with `first()`."""

    def start_prepared(start: Callable[[Any], None], process: Any) -> None:
        if getattr(process._target, "__name__", None) != "_worker_loop":  # torch's, or torchdata's
            return start(process)
        process._target = partial(_after, first, process._target)
        with around_start():
            return start(process)

    return wrap_in_thread(BaseProcess, "start", start_prepared)


def _after(first: Callable[[], None], work: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    first()
    work(*args, **kwargs)


def excuse_write_errors(logger: object) -> Undo:
    def attempt(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except OSError as error:
            problem = f"{type(logger).__name__} could not write ({error.strerror or error})"
            return notices.notice(f"{problem}, so it may lack some values. Training goes on.")

    return undo_all(*(wrap(logger, name, attempt) for name in ("log_metrics", "log_hyperparams", "save", "finalize")))
