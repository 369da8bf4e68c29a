"""A step's wall time, divided into waiting for data, host work and device work."""

import statistics
from typing import Any

from harness.callbacks import step_timer
from harness.profiling.trace import STEP, Trace, busy_time

_STALL_RATIO = 4


def split_time(timings: list[step_timer.Timing], trace: Trace, traced_steps: int, on_gpu: bool) -> dict[str, Any]:
    """Each moment goes to what holds the step up. Host work that overlaps the GPU's costs nothing, and is left out."""
    step_ms, data_ms, loop_ms = (
        statistics.fmean(getattr(each, name) for each in timings) for name in ("step_ms", "wait_ms", "loop_ms")
    )
    busy_ms = busy_time(trace.work(on_gpu), on_gpu) / 1000 / traced_steps
    if not on_gpu:  # the profiler slows the operators and the Python between them, so only their ratio carries over
        busy_ms *= step_ms / (sum(span.length for span in trace.spans(STEP)) / 1000 / traced_steps)
    device_ms = min(busy_ms, step_ms + loop_ms)
    return {
        "timed_steps": len(timings),
        "wall_ms": step_ms + data_ms + loop_ms,
        "data_ms": data_ms,
        "host_ms": step_ms + loop_ms - device_ms,
        "device_ms": device_ms,
        "between_steps_ms": loop_ms,
        "stalls": _stalls(timings),
    }


def _stalls(timings: list[step_timer.Timing]) -> dict[str, float] | None:
    """A few batches that take most of the wait, rather than a loader that is slow throughout."""
    waits = [each.wait_ms for each in timings]
    least = max(_STALL_RATIO * statistics.median(waits), 0.25 * max(waits))
    long = [wait for wait in waits if wait > least]
    if not long or sum(long) < 0.5 * sum(waits):
        return None
    return {"one_in": len(waits) / len(long), "ms": statistics.fmean(long)}
