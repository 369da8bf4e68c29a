"""Passes over many tensors: one kernel launch where Triton can run, torch operations elsewhere."""

from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse

import torch
from torch import Tensor, nn

from harness.internals.distributed import is_sharded, local
from harness.internals.pytorch import buffers_of
from harness.optim.casting import RUNNING_NORMS
from harness.optim.tables import Batch, Row, group_rows


def placed_like(param: Tensor, tensor: Tensor) -> Tensor:
    """`tensor` on the device and in the memory order of `param`; itself if it already is."""
    if tensor.stride() == param.stride() and tensor.device == param.device:
        return tensor
    placed = torch.empty_like(param, dtype=tensor.dtype)
    # A parameter with gaps in memory has strides that no new tensor shares.
    return tensor if placed.stride() == tensor.stride() and placed.device == tensor.device else placed.copy_(tensor)


def _left_by(launch: Callable[[Batch], bool], *columns: Iterable[Tensor]) -> list[Row]:
    """Launches a kernel on the rows that it can serve, and gives the others."""
    batches, rest = group_rows(rows := list(zip(*columns, strict=True)))
    return [rows[at] for at in (*rest, *(at for batch in batches if not launch(batch) for at in batch.members))]


def total_norm(tensors: Iterable[Tensor], divisor: Tensor | None, device: torch.device) -> Tensor:
    """The fp32 L2 norm of `tensors / divisor`. It is NaN if any element is not finite, so it is the overflow check.

    If any is sharded, every rank must ask, and gets the same.
    """
    tensors, squares = list(tensors), []
    if any(map(is_sharded, tensors)):
        parts = total_norm(map(local, filter(is_sharded, tensors)), divisor, device).square()
        torch.distributed.all_reduce(parts)
        return (parts + total_norm(filterfalse(is_sharded, tensors), divisor, device).square()).sqrt()

    def launch(batch: Batch) -> bool:
        sums = torch.empty(batch.chunks().size(0), dtype=torch.float32, device=device)
        if done := batch.launch("sum_squares", *batch.tables(), sums, divisor):
            squares.append(sums)
        return done

    if rest := _left_by(launch, tensors):
        norms = torch.stack([_norm(tensor) for (tensor,) in rest])
        squares.append((norms if divisor is None else norms / divisor).square())
    return (squares[0] if len(squares) == 1 else torch.cat(squares or [torch.zeros(1, device=device)])).sum().sqrt()


def _norm(tensor: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)).float()
    return norm + (tensor * 0).sum().real.float()  # an infinite element makes it NaN


def _launch_convert(batch: Batch, adds: bool = False) -> bool:
    return batch.launch("convert", *batch.tables(), SOURCE=batch.dtypes[1], ADDS=adds)


def convert(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies between dtypes, unseen by autograd."""
    for target, source in _left_by(_launch_convert, targets, sources):
        target.data.copy_(source.data)


def add_to(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Adds narrow tensors to wide ones, for which torch would launch a kernel each."""
    for target, source in _left_by(lambda batch: batch.has_chunks() and _launch_convert(batch, True), targets, sources):
        target.data.add_(source.data)


def followed(master: Tensor, weight: Tensor) -> Tensor:
    """The master, except where someone has since put another value in the weight."""
    return torch.where(master.to(weight.dtype) == weight, master, weight)


def follow_weights(weights: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
    for weight, master in _left_by(lambda batch: batch.launch("follow_weights", *batch.tables()), weights, masters):
        master.copy_(followed(master, weight))


def keep_finite(tensors: Sequence[Tensor], backups: Sequence[Tensor]) -> None:
    """Takes non-finite elements from the backups. Then refreshes the backups."""
    for tensor, backup in _left_by(lambda batch: batch.launch("keep_finite", *batch.tables()), tensors, backups):
        torch.where(tensor.isfinite(), tensor, backup, out=backup)
        # Through .data, so that a retained autograd graph does not see a change.
        tensor.data.copy_(backup)


class RunningStatistics:
    """Keeps infinities and NaNs out of those of normalisation layers."""

    def __init__(self, module: nn.Module) -> None:
        self._buffers = [buffers_of(part) for part in module.modules() if isinstance(part, RUNNING_NORMS)]
        self._back_up()

    def tensors(self) -> list[Tensor]:
        pairs = ((buffers.get("running_mean"), buffers.get("running_var")) for buffers in self._buffers)
        return [tensor for pair in pairs for tensor in pair if tensor is not None]

    def _back_up(self) -> None:
        self._backups = [tensor if nn.parameter.is_lazy(tensor) else tensor.clone() for tensor in self.tensors()]

    def addresses(self) -> tuple[int, ...]:
        """Of the statistics and their backups, which are taken anew if the layers have changed."""
        tensors = self.tensors()
        if len(tensors) != len(self._backups) or any(map(_differs, tensors, self._backups)):
            self._back_up()
        return tuple(map(Tensor.data_ptr, (*tensors, *self._backups[:1])))

    def settle(self) -> None:
        """Each element that is not finite goes back to its last good value."""
        keep_finite(self.tensors(), self._backups)


def _differs(tensor: Tensor, backup: Tensor) -> bool:
    return tensor is backup or tensor.shape != backup.shape
