"""The arithmetic rate that this device really reaches."""

import torch

from harness.precision.switches import tf32_in_use
from harness.profiling.clock import synchronized_clock


def matmul_tflops(device: torch.device, dtype: torch.dtype, tf32: bool) -> float:
    """The best of a few large matrix products. They use random data, since zeros run faster than real values."""
    side = 8192 if device.type == "cuda" else 1024
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    previous, torch.backends.cuda.matmul.allow_tf32 = tf32_in_use()["matmul"], tf32
    times = []
    try:
        for _ in range(5):
            start = synchronized_clock(device)
            torch.mm(left, right)
            times.append(synchronized_clock(device) - start)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = previous
    return 2 * side**3 / min(times) / 1e12
