"""Taking from Lightning the duties that a command-line run has itself: signals, and choosing a checkpoint."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy

from harness.internals.patching import Undo, override, undo_all, wrap


def spawns(strategy: Strategy) -> bool:
    """Whether each call of the Trainer runs in new processes, and returns to this one."""
    return hasattr(strategy.launcher, "get_extra_results")


def leave_signals_alone(trainer: Trainer) -> Undo:
    """Lightning's handlers save in the middle of a step, and have the ranks ask about SIGTERM before each batch."""
    return undo_all(
        override(trainer._signal_connector, "register_signal_handlers", lambda: None),
        override(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None),
    )


def load_only_what_is_named(trainer: Trainer) -> Undo:
    """Under SLURM, Lightning loads any hpc_ckpt_N.ckpt in the root folder whenever it is given no checkpoint."""

    def select(original: Callable[..., Any], stage: Any, path: Any, **named: Any) -> Any:
        return None if path is None and named["model_provided"] else original(stage, path, **named)

    return wrap(trainer._checkpoint_connector, "_parse_ckpt_path", select)


def excuse_write_errors(logger: object, tell: Callable[[OSError], None]) -> Undo:
    def attempt(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except OSError as error:
            return tell(error)

    return undo_all(*(wrap(logger, name, attempt) for name in ("log_metrics", "log_hyperparams", "save", "finalize")))
