"""Reading the profiler's trace: the device's work, and the host's spans that launched it. Times are in microseconds."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

STEP, DATA, LAYER, WAIT = "step", "data", "layer: ", "waited at "
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_COMPILED = ("Torch-Compiled", "CompiledFunction")
_LAUNCHES = ("cuda_runtime", "cuda_driver")


class Event(NamedTuple):
    name: str
    start: float
    end: float
    thread: Any
    details: dict[str, Any]

    @property
    def length(self) -> float:
        return self.end - self.start


class Work(NamedTuple):
    """A GPU's kernel or a CPU's operator, and the host's call that started it."""

    event: Event
    launch: Event


class Nest:
    """Finds the innermost of some nested spans at a given time."""

    def __init__(self, spans: Iterable[Event]) -> None:
        self.spans = sorted(spans, key=lambda span: (span.start, -span.end))
        self._starts = [span.start for span in self.spans]
        self._parents: list[int] = []
        for index, span in enumerate(self.spans):
            self._parents.append(self._enclosing(index - 1, span.start))

    def _enclosing(self, index: int, time: float) -> int:
        while index >= 0 and self.spans[index].end <= time:
            index = self._parents[index]
        return index

    def at(self, time: float) -> Event | None:
        index = self._enclosing(bisect_right(self._starts, time) - 1, time)
        return self.spans[index] if index >= 0 else None

    def outermost(self) -> list[Event]:
        return [span for span, parent in zip(self.spans, self._parents, strict=True) if parent < 0]


class Trace:
    def __init__(self, entries: list[dict[str, Any]]) -> None:
        self._events: dict[str, list[Event]] = defaultdict(list)
        for entry in entries:
            if entry.get("ph") == "X":
                start = float(entry["ts"])
                event = Event(entry["name"], start, start + entry["dur"], entry["tid"], entry.get("args", {}))
                self._events[entry.get("cat", "")].append(event)

    def events(self, *categories: str) -> list[Event]:
        return sorted((each for name in categories for each in self._events[name]), key=lambda each: each.start)

    def spans(self, name: str) -> list[Event]:
        """Those of that name, or that begin with it if it ends in a space."""
        marked = self.events("user_annotation")
        return [each for each in marked if (each.name.startswith(name) if name.endswith(" ") else each.name == name)]

    def calls(self) -> list[Event]:
        """The host's calls to CUDA."""
        return self.events(*_LAUNCHES)

    def work(self, on_gpu: bool) -> list[Work]:
        if on_gpu:
            launches = {each.details.get("correlation"): each for each in self.calls()}
            kernels = self.events(*_ON_DEVICE)
            return [Work(each, launches.get(each.details.get("correlation"), each)) for each in kernels]
        steps = Nest(self.spans(STEP))
        operators = [each for each in self.events("cpu_op") if "::" in each.name or each.name.startswith(_COMPILED)]
        operators = [each for each in operators if not each.name.startswith(("autograd::", "torch::autograd"))]
        return [Work(each, each) for each in Nest(operators).outermost() if steps.at(each.start)]


def busy_time(work: list[Work], on_gpu: bool) -> float:
    """On a GPU it includes the pause before a kernel that was already queued, which no faster host would shorten."""
    total, reached, previous = 0.0, float("-inf"), None
    for event, launch in work:
        queued = on_gpu and previous is not None and (launch is previous or launch.end <= reached)
        total += max(0, event.end - (reached if queued else max(reached, event.start)))
        reached, previous = max(reached, event.end), launch
    return total
