"""Recording steps under torch's profiler, and reading its trace. Times are in microseconds."""

import json
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from harness.files import WriteError
from harness.internals.patching import ignoring

STEP, DATA, LAYER, WAIT = "step", "data", "layer: ", "waited at "
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_COMPILED = ("Torch-Compiled", "CompiledFunction")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_LISTED = 30
# The first match counts.
_KINDS = {
    "Compiled kernels": r"^triton_(poi|red|per|for|tem|unk)|^Torch-Compiled|^CompiledFunction",
    "Optimizer and loss scaling": r"multi_tensor|_foreach|_fused_|_amp_|adam|sgd|"
    r"^(update|sum_squares|advance_steps|keep_finite|follow_weights|write_addresses)$",
    "Preparing batches": r"^(prepare_batch|resize_crops)$",
    "Normalisation": r"(batch|layer|group|instance|rms)_?norm|bn_fw|bn_bw",
    "Pooling": r"pool",
    "Attention": r"attention|attn|flash|fmha|sdpa",
    "Convolutions and matrix products": r"conv(?!ert)|[wd]grad|fprop|winograd|"
    r"gemm|gemv|xmma|nvjet|cutlass|linear\b|matmul|mm\b",
    "Copies and casts": r"memcpy|memset|copy|::to\b|nchwtonhwc|nhwctonchw|convert",
}
OTHER = "Element-wise and the rest"


class Event(NamedTuple):
    name: str
    start: float
    end: float
    details: dict[str, Any]

    @property
    def length(self) -> float:
        return self.end - self.start


class Work(NamedTuple):
    """A GPU's kernel or a CPU's operator, and the host's call that started it."""

    event: Event
    launch: Event


class NestedSpans:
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
                event = Event(entry["name"], start, start + entry["dur"], entry.get("args", {}))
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
        steps = NestedSpans(self.spans(STEP))
        operators = [each for each in self.events("cpu_op") if "::" in each.name or each.name.startswith(_COMPILED)]
        operators = [each for each in operators if not each.name.startswith(("autograd::", "torch::autograd"))]
        return [Work(each, each) for each in NestedSpans(operators).outermost() if steps.at(each.start)]


def busy_time(work: list[Work], on_gpu: bool) -> float:
    """On a GPU it includes the pause before a kernel that was already queued, which no faster host would shorten."""
    total, reached, previous = 0.0, float("-inf"), None
    for event, launch in work:
        queued = on_gpu and previous is not None and (launch is previous or launch.end <= reached)
        total += max(0, event.end - (reached if queued else max(reached, event.start)))
        reached, previous = max(reached, event.end), launch
    return total


@contextmanager
def recording(device: torch.device) -> Iterator[profile]:
    """The caller waits for the device at both ends, so that the trace holds whole steps."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with ignoring(".*Profiler clears events"), profile(activities=activities) as profiler:
        yield profiler


def read_trace(profiler: profile) -> tuple[bytes, Trace]:
    try:
        with TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
            content = file.read_bytes()
        return content, Trace(json.loads(content.decode(errors="replace"), strict=False)["traceEvents"])
    except (OSError, ValueError, RuntimeError) as error:  # the profiler does not say when a write fails
        raise WriteError(
            "Could not write the trace to the temporary folder. Free some space, or set TMPDIR."
        ) from error


def step_span(batch: Any) -> record_function:
    return record_function(STEP)


def kernel_figures(work: list[Work], steps: int) -> dict[str, list[dict[str, Any]]]:
    times: Counter[str] = Counter()
    calls = Counter(each.event.name for each in work)
    for event, _ in work:
        times[event.name] += event.length / 1000 / steps  # type: ignore[assignment]
    kinds: Counter[str] = Counter()
    for name, ms in times.items():
        kinds[next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.I)), OTHER)] += ms
    total = sum(times.values()) or 1
    return {
        "kernel_kinds": [{"name": name, "ms": ms, "share": ms / total} for name, ms in kinds.most_common()],
        "kernels": [
            {"name": name, "ms": ms, "share": ms / total, "calls": calls[name] / steps}
            for name, ms in times.most_common(_LISTED)
        ],
    }
