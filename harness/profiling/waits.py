"""The lines of code at which the host waits for the GPU. On a CPU, those at which it would."""

import inspect
import linecache
import warnings
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import loops
from torch.overrides import TorchFunctionMode
from torch.profiler import record_function

from harness.internals import patching
from harness.internals.pytorch import call_after_synchronize
from harness.profiling.trace import WAIT, Trace
from harness.user_code import is_in, owner_of

_READS = ("item", "tolist", "numpy", "cpu", "nonzero", "argwhere", "unique", "masked_select", "equal", "allclose")
_CONVERSIONS = ("__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__", "__array__")
_WARNING = "synchronizing CUDA operation"
Line = tuple[str, int]
# What lies between a call and the moment that we hear of it.
_RELAYS: tuple[str, ...] = (str(Path(__file__).parent), inspect.getfile(call_after_synchronize), patching.__file__)
_RELAYS += tuple(
    str(Path(torch.__file__).with_name(name))
    for name in ("overrides.py", "_tensor.py", "_jit_internal.py", "functional.py")
)
_LOOPS = str(Path(loops.__file__).parent)


class Waits:
    def __init__(self) -> None:
        self.lines: list[Line] = []

    def _note(self) -> None:
        """The user's innermost line, or else the innermost outside torch."""
        file, line = min(callers(), key=lambda line: (owner_of(line[0]) == "framework", is_in(line[0], "torch")))
        self.lines.append((file, line))
        with record_function(f"{WAIT}{Path(file).name}:{line}"):
            pass

    @contextmanager
    def on_gpu(self) -> Iterator[None]:
        """Torch warns of each wait as soon as it is over."""
        show, previous = warnings.showwarning, torch.cuda.get_sync_debug_mode()

        def catch(message: Any, *details: Any, **named: Any) -> None:
            self._note() if _WARNING in str(message) else show(message, *details, **named)

        with warnings.catch_warnings():
            warnings.filterwarnings("always", f".*{_WARNING}")
            warnings.filterwarnings("ignore", ".*Synchronization debug mode is a prototype")
            warnings.showwarning = catch
            torch.cuda.set_sync_debug_mode("warn")
            undo = call_after_synchronize(self._note)
            try:
                yield
            finally:
                undo()
                torch.cuda.set_sync_debug_mode(previous)

    def on_cpu(self) -> TorchFunctionMode:
        """Only the user's own calls count, since torch keeps some tensors on the host whatever the device."""

        def note() -> None:
            lines = callers()
            if owner_of(lines[0][0]) != "framework" and not lines[-1][0].endswith("fetchers.py"):
                self._note()

        return _Reads(note)

    def figures(self, steps: int, trace: Trace | None) -> list[dict[str, Any]]:
        waited = _time_waited(trace, self.lines) if trace else {}
        figures = [
            {
                "file": file,
                "line": line,
                "code": linecache.getline(file, line).strip(),
                "in_your_code": owner_of(file) != "framework",
                "per_step": count / steps,
                "ms": waited[file, line] / 1000 / steps if trace else None,
            }
            for (file, line), count in Counter(self.lines).most_common()
        ]
        return sorted(figures, key=lambda each: -(each["ms"] or 0))


def _time_waited(trace: Trace, lines: list[Line]) -> dict[Line, float]:
    """Each mark takes the last wait before it. A copy to the host blocks first, and then waits for nothing."""
    calls = trace.calls()
    totals: dict[Line, float] = defaultdict(float)
    waits = [at for at, call in enumerate(calls) if "Synchronize" in call.name]
    starts = [calls[at].start for at in waits]
    for mark, line in zip(trace.spans(WAIT), lines, strict=False):
        if before := bisect_right(starts, mark.start):
            at = waits[before - 1]
            totals[line] += calls[at].length + (calls[at - 1].length if at and "Memcpy" in calls[at - 1].name else 0)
    return totals


class _Reads(TorchFunctionMode):
    def __init__(self, note: Callable[[], None]) -> None:
        super().__init__()
        self.note = note

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        indices = (args[1] if isinstance(args[1], tuple) else args[1:]) if name == "__getitem__" else ()
        masked = any(isinstance(index, torch.Tensor) and index.dtype == torch.bool for index in indices)
        if masked or name in _READS or name in _CONVERSIONS:
            self.note()
        return function(*args, **(kwargs or {}))


def callers() -> list[Line]:
    """From the innermost to the Trainer's loop."""
    found: list[Line] = []
    frame = inspect.currentframe()
    while frame and not (found and found[-1][0].startswith(_LOOPS)):
        file = frame.f_code.co_filename
        standard = owner_of(file) == "framework" and not is_in(file, "torch", "lightning", "harness", "torchmetrics")
        if not file.startswith(_RELAYS) and not standard:
            found.append((file, frame.f_lineno))
        frame = frame.f_back
    return found
