"""Running a job in a process of its own, which ends with this one."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import cloudpickle
import psutil

from harness.cluster.signals import Stop
from harness.errors import HarnessError, InputError, Interrupted
from harness.files import DISK_FULL, WriteError
from harness.study.identity import imported_code

# Imported once by a server that never touches the GPU, and inherited by each cell that it forks.
_PRELOADED = ["harness.study.cell", "torch._dynamo", "torch.utils.tensorboard", "torchvision"]


def isolated(job: str, arguments: tuple[Any, ...], show: Callable[[str], object]) -> dict[str, Any]:
    """Calls `job` of `harness.study.cell`. A crash is a result; bad input and signals are raised here."""
    try:
        packed = cloudpickle.dumps(arguments)  # by value, for what a notebook or a script defines
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            f"The model and data must be copied to each run's process, but: {error}. "
            "Pass a class or a function that builds them, and open files inside it."
        ) from None
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    context.set_forkserver_preload(_PRELOADED)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(job, packed, dict(os.environ), sender))
    _start_without_main(process)
    sender.close()
    try:
        message = _last_message(receiver, process, show)
        if isinstance(message, Stop | HarnessError):
            raise message
    except BaseException:
        if process.is_alive():
            _kill_with_children(process.pid)
        raise
    finally:
        process.join()
    if message is not None:
        return message
    code = process.exitcode
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    hint = ", as happens when the host runs out of memory" if code == -9 else ""
    return {"status": "crashed", "message": f"The process {cause}{hint}."}


def _start_without_main(process: Any) -> None:
    """The new process would run the user's script again, and with it the study."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main


def _last_message(receiver: Connection, process: Any, show: Callable[[str], object]) -> Any:
    """Text is progress; anything else is the outcome. A dead cell's workers may keep the pipe open."""
    with suppress(EOFError):
        while (alive := process.is_alive()) or receiver.poll():
            if receiver.poll(0.2 if alive else 0):
                if not isinstance(message := receiver.recv(), str):
                    return message
                show(message)
    return None


def _kill_with_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _kill_with_children(os.getpid())


def _work(job: str, packed: bytes, environment: dict[str, str], sender: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.freeze()  # one full collection over the inherited modules takes as long as a short run
    os.environ.clear()  # the server's may be from an earlier study
    os.environ.update(environment)
    # A cell's loaders should start their workers as they do under `fit`.
    multiprocessing.set_start_method(None, force=True)
    outcome: Any
    try:
        work = getattr(import_module("harness.study.cell"), job)
        packages, began = {name.partition(".")[0] for name in sys.modules}, time.time()
        outcome = work(*pickle.loads(packed), sender.send)
        outcome["inputs"] = outcome.get("inputs", {}) | imported_code(packages, began)
    except Interrupted as error:
        outcome = Stop(error.exit_status - 128)
    except KeyboardInterrupt:
        outcome = Stop(signal.SIGINT)
    except InputError as error:
        outcome = InputError(str(error))
    except WriteError as error:
        outcome = error
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".partition(os.linesep)[0]
        outcome = {"status": "crashed", "message": summary, "traceback": traceback.format_exc()}
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            outcome = WriteError.of(error.filename or "a run's files", error)
    sender.send(outcome)
