"""The start of any loader's worker processes. A loader can sit anywhere in a user's code, so no hook finds them all."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

from harness.internals.patching import Undo, set_attribute


def prepare_workers(around_start: Callable[[], AbstractContextManager], first: Callable[[], None]) -> Undo:
    """Workers of torch's and torchdata's loaders are started under `around_start()`, and begin with `first()`."""
    start = BaseProcess.start

    def start_prepared(process: Any) -> None:
        if getattr(process._target, "__name__", None) != "_worker_loop":
            return start(process)
        process._target = partial(_after, first, process._target)
        with around_start():
            return start(process)

    return set_attribute(BaseProcess, "start", start_prepared)


def _after(first: Callable[[], None], work: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    first()
    work(*args, **kwargs)
