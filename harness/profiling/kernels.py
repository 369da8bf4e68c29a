"""The device's time by kernel, and by kind of kernel."""

import re
from collections import Counter
from typing import Any

from harness.profiling.trace import Work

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
