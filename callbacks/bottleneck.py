"""Saying when the device waited, and what would help."""

from typing import Any

from harness.data.interface import is_streamed
from harness.errors import either, setting

_IDLE_SHARE = 0.2
# Below this, the wait is the Trainer's own handing over of a batch, and no loader could shorten it.
_LEAST_WAIT_MS = 1.0


def starvation(timing: dict[str, float], data: object) -> str | None:
    """`timing` is a StepTimer's summary. Data that is not streamed has no loader to speed up."""
    if not timing or timing["data_wait_share"] < _IDLE_SHARE or timing["data_wait_ms"] < _LEAST_WAIT_MS:
        return None
    remedy = "more loader workers, or less work for each sample" if is_streamed(data) else "less augmentation"
    return f"Starved for data: training waited for it {timing['data_wait_share']:.0%} of the time. Try {remedy}."


def bottleneck(timing: dict[str, float], environment: dict[str, Any], data: object) -> str | None:
    if (starved := starvation(timing, data)) or not timing or not environment["versions"].get("cuda"):
        return starved
    larger = either("a larger --batch_size", "a larger batch")
    if not environment["cuda_graph"] and timing["host_ms"] > 0.75 * timing["step_ms"]:
        graphs = setting("cuda_graph", True)
        return f"Host-bound: launching a step takes as long as running it. Try {graphs}, or {larger}."
    if timing["data_wait_ms"] + timing["loop_ms"] > _IDLE_SHARE * timing["mean_cycle_ms"]:
        return f"Host-bound: the GPU waits between steps. Try {larger}."
    return None
