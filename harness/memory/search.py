"""`micro_batch="auto"`: rehearsing a step at several sizes, without a trace and without the other ranks."""

import copy
import traceback
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import psutil
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from harness.errors import require
from harness.graphs.recorder import spare_bytes
from harness.internals.autograd import free_blas_scratch
from harness.internals.distributed import Alone, local
from harness.internals.names import available
from harness.internals.patching import Undo, set_attribute, undo_all
from harness.internals.trainer import PooledLogs
from harness.memory.advice import is_out_of_memory, lasting_bytes
from harness.memory.pieces import cut
from harness.optim.casting import map_tensors
from harness.ranks import gather

# For the graphs' own inputs and outputs, and for batches that need more than the first.
_HEADROOM = 1.15
_LARGE_BYTES = 2**24


def largest_size(trainer: Trainer, hook: str, batch: Any, samples: int, rest: tuple) -> int:
    """Of the even pieces of this batch, on every rank."""
    module, ran = trainer.lightning_module, list[int]()
    lazy = any(map(nn.parameter.is_lazy, module.parameters()))
    require(not lazy, "A micro-batch size cannot be found for lazy layers. Run the module once first, or give a size.")

    restore = _snapshot(module)

    def is_too_large(size: int) -> bool:
        pieces = (map_tensors(Tensor.clone, cut(batch, samples, slice(size))) for _ in range(1 + (size < samples)))
        with undo_all(restore), PooledLogs(trainer, []):
            spare = _rehearse(trainer, hook, pieces, rest)
        ran.extend([size] * (spare is not None))
        return spare is None or spare < 0

    sizes = sorted({-(-samples // count) for count in range(2, samples + 1)})
    fitting = samples if not is_too_large(samples) else [0, *sizes][bisect_left(sizes, True, key=is_too_large)]
    if trainer.strategy.root_device.type == "cuda":
        _empty_cache()
    if not (size := min(gather(fitting or min(ran, default=0), trainer.world_size))):
        raise torch.OutOfMemoryError("Not even one sample fits.")
    return size


def _rehearse(trainer: Trainer, hook: str, pieces: Iterator[Any], rest: tuple) -> float | None:
    """The bytes that training would have to spare. None if memory ran out."""
    strategy: Any = trainer.strategy
    device, training = strategy.root_device, hook == "training_step"
    if on_gpu := device.type == "cuda":
        _empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
        free = spare_bytes(device)
    with ExitStack() as stack:
        stack.enter_context(isolate_rng(include_cuda=False))
        stack.enter_context(torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type))
        stack.callback(set_attribute(torch.backends.cudnn, "benchmark", False))  # tuning takes whatever is free
        stack.enter_context(Alone() if device.type != "cpu" else _WithinHostMemory())
        try:
            for piece in pieces:  # the second runs beside the first one's gradients
                strategy.rehearse(hook, piece, *rest)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            failed = True
        else:
            failed = False
        if failed and getattr(strategy, "shards", None):
            strategy.shards.abandon_step()
        if training:
            trainer.lightning_module.zero_grad()
    if failed or not on_gpu:
        return None if failed else 0
    eager = torch.cuda.max_memory_reserved(device) - reserved  # with the gaps between its blocks
    need = max(eager, _HEADROOM * (torch.cuda.max_memory_allocated(device) - allocated))
    return free - need - (_still_to_come(trainer) if training else 0)


def _empty_cache() -> None:
    """cuBLAS's workspace may have come to lie in a block that was made for a large piece, and would keep all of it."""
    if available("cuda graphs"):
        free_blas_scratch()
    torch.cuda.empty_cache()


def _still_to_come(trainer: Trainer) -> int:
    lasting = lasting_bytes(trainer)
    made = any(optimizer.state for optimizer in trainer.optimizers)
    graphs = trainer.strategy.replay.cuda_graph is not False  # type: ignore[attr-defined]
    # Graphs keep half copies of the weights or a piece's gradients, and under DDP a whole set beside its buckets.
    for_graphs = lasting.gradients // (1 if isinstance(trainer.strategy, DDPStrategy) else 2)
    return (0 if made else lasting.optimizer) + lasting.average + graphs * for_graphs


class _WithinHostMemory(Alone):
    """A host does not refuse memory that it lacks: it ends the process."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if type(result) is Tensor and result.numel() * result.itemsize >= _LARGE_BYTES:
            memory = psutil.virtual_memory()
            if memory.available < 0.1 * memory.total + result.numel() * result.itemsize:
                raise torch.OutOfMemoryError("The host's memory is nearly full.")
        return result


def _snapshot(module: nn.Module) -> Undo:
    """Of the attributes of every layer, what their lists and dictionaries hold, and their tensors' values."""
    holders: list[Any] = [vars(part) for part in module.modules()]
    holders += [value for each in holders for value in each.values() if isinstance(value, list | dict | set | deque)]
    contents = [dict(each) if isinstance(each, dict) else copy.copy(each) for each in holders]
    held = (value for each in holders for value in (each.values() if isinstance(each, dict) else each))
    tensors = {local(each) for each in held if isinstance(each, Tensor) and each.layout == torch.strided}
    values = {each: each.detach().to("cpu", copy=True) for each in tensors if 0 not in each.stride()}

    def restore() -> None:
        for holder, content in zip(holders, contents, strict=True):
            holder.clear()
            holder.extend(content) if isinstance(holder, list | deque) else holder.update(content)
        for tensor, value in values.items():
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(value)

    return restore
