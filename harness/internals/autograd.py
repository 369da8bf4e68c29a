"""Private names that tell what torch is in the middle of, and that CUDA graphs need."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_watched() -> bool:
    """Whether something relies on seeing each operation as it runs, as checkpointing, vmap and anomaly detection do."""
    core = torch._C
    return bool(
        core._len_torch_dispatch_stack()
        or core._are_functorch_transforms_active()
        or core._current_graph_task_id() != -1
        or core._autograd._top_saved_tensors_default_hooks(True)
        or forward_ad._current_level >= 0
        or torch.is_anomaly_enabled()
        or torch.jit.is_tracing()
    )


def backward_id() -> int:
    return torch._C._current_graph_task_id()


def backward_fills_every_grad() -> bool:
    """Whether this pass is a `backward()` without `inputs`, rather than a query such as `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def version(tensor: Tensor) -> int:
    """It rises with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    """It holds for as long as the storage lives."""
    return tensor.untyped_storage()._cdata


count_holders = torch._C._storage_Use_Count


@contextmanager
def own_blas_scratch() -> Iterator[None]:
    """Has a capture allocate cuBLAS's workspace in its own pool, instead of pointing at one that may be freed."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def leave_pool(device: torch.device, pool: Any) -> None:
    """After a capture that CUDA itself gave up on, the allocator would go on treating it as under way."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def running_node() -> Any:
    """The node of autograd's graph whose gradient is being computed, if any."""
    return torch._C._current_autograd_node()
