"""Private names that tell what torch is in the middle of, and that CUDA graphs need."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from harness.internals.patching import Undo, set_attribute, set_shared, undo_all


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


def holders(storages: Iterable[int]) -> list[int]:
    """How many tensors use each."""
    return list(map(torch._C._storage_Use_Count, storages))


def borrowed(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it from being freed."""
    storage = tensor.untyped_storage()
    span = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    with torch.inference_mode(False):
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return blank.set_(span, tensor.storage_offset(), tensor.shape, tensor.stride())


def divert_hooks(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    """Gives the dictionary that `register_hook` will fill, and that autograd then leaves to the caller."""
    tensor._backward_hooks = hooks = OrderedDict[int, Any]()
    return hooks


def around_backward(wrapper: Callable[..., Any]) -> Undo:
    """`backward` and `autograd.grad` both end here, by whatever name and in whichever thread they were called."""
    run = torch.autograd._engine_run_backward
    relay = run if getattr(run, "func", None) is wrapper else partial(wrapper, run)
    return set_attribute(torch.autograd, "_engine_run_backward", relay)


def free_blas_scratch() -> None:
    """Each stream gets a new one when it next needs it."""
    torch._C._cuda_clearCublasWorkspaces()


def segment_growth(device: torch.device) -> Callable[[], undo_all]:
    """Gives a context in which a pool takes its memory as one range that grows, so that freed blocks merge.

    It does nothing if the allocator is another, does so already, or cannot map memory on this device.
    """
    if torch.cuda.get_allocator_backend() != "native" or sys.platform != "linux":
        return undo_all
    own = torch.cuda.memory._snapshot()["allocator_settings"]
    if own["expandable_segments"]:
        return undo_all

    def switch(on: bool) -> None:
        # A setting that is left out goes back to its default, except for this one.
        chosen = own["PYTORCH_CUDA_ALLOC_CONF"]
        torch._C._accelerator_setAllocatorSettings(f"{chosen},expandable_segments:{on}".lstrip(","))
        torch._C._accelerator_setAllocatorSettings(chosen)

    growing = partial(set_shared, "expandable segments", bool, switch, True)
    try:
        with growing():
            torch.empty(1, device=device)
    except RuntimeError:
        return undo_all
    return growing


def leave_pool(device: torch.device, pool: Any) -> None:
    """After a capture that CUDA itself gave up on, the allocator would go on treating it as under way."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def running_node() -> Any:
    """The node of autograd's graph whose gradient is being computed, if any."""
    return torch._C._current_autograd_node()
