"""Private names used to spare DDP its launches for each tensor, which a replayed step cannot hide."""

from collections import defaultdict

from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn.parallel import DistributedDataParallel

from harness.internals.patching import Undo, override
from harness.internals.pytorch import copy_each


class _QuickDDP(DistributedDataParallel):
    def _distributed_broadcast_coalesced(
        self, tensors: list[Tensor], buffer_size: int, authoritative_rank: int = 0
    ) -> None:
        """The same messages as DDP's own, copied back to the buffers in one launch for each dtype."""
        if sum(tensor.nbytes for tensor in tensors) >= buffer_size:
            super()._distributed_broadcast_coalesced(tensors, buffer_size, authoritative_rank)
            return
        groups = defaultdict(list)
        for tensor in filter(Tensor.numel, tensors):
            groups[tensor.device, tensor.dtype].append(tensor)
        flats = list(map(_flatten_dense_tensors, groups.values()))
        super()._distributed_broadcast_coalesced(flats, buffer_size, authoritative_rank)
        for group, flat in zip(groups.values(), flats, strict=True):
            copy_each(group, _unflatten_dense_tensors(flat, group))


def wrap_in_quick_ddp(strategy: DDPStrategy) -> Undo:
    """Lightning wraps on a side stream, so every gradient would cross streams. A subclass's own wrapping stands."""

    def setup_model(model: nn.Module) -> DistributedDataParallel:
        return _QuickDDP(model, device_ids=strategy.determine_ddp_device_ids(), **strategy._ddp_kwargs)

    is_stock = getattr(strategy._setup_model, "__func__", None) is DDPStrategy._setup_model
    return override(strategy, "_setup_model", setup_model if is_stock else strategy._setup_model)


def keep_gradients_in_buckets(strategy: DDPStrategy) -> Undo:
    """Saves DDP a copy, and a launch, for each parameter. A choice of the user's stands."""
    return override(strategy, "_ddp_kwargs", {"gradient_as_bucket_view": True} | strategy._ddp_kwargs)
