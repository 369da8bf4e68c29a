"""Passes over many tensors: one kernel launch where Triton can run, torch operations elsewhere."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from harness.optim.tables import group_rows


def placed_like(param: Tensor, tensor: Tensor) -> Tensor:
    """`tensor` on the device and in the memory order of `param`; itself if it already is."""
    if tensor.stride() == param.stride() and tensor.device == param.device:
        return tensor
    placed = torch.empty_like(param, dtype=tensor.dtype)
    # A parameter with gaps in memory has strides that no new tensor shares.
    return tensor if placed.stride() == tensor.stride() and placed.device == tensor.device else placed.copy_(tensor)


def total_norm(tensors: Iterable[Tensor], divisor: Tensor | None, device: torch.device) -> Tensor:
    """The fp32 L2 norm of `tensors / divisor`. It is finite only if every element is, so it is the overflow check."""
    rows = list(zip(tensors))
    batches, rest = group_rows(rows)
    counts = [batch.chunks().size(0) for batch in batches]
    squares = torch.empty(sum(counts) + len(rest), dtype=torch.float32, device=device)
    *parts, last = squares.split_with_sizes([*counts, len(rest)])
    for batch, part in zip(batches, parts, strict=True):
        batch.launch("sum_squares", *batch.tables(), part, divisor)
    if rest:
        norms = torch.stack([_norm(*rows[number]) for number in rest])
        torch.square(norms if divisor is None else norms / divisor, out=last)
    return squares.sum().sqrt()


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)).float()


def convert(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies between dtypes, unseen by autograd."""
    batches, rest = group_rows(rows := list(zip(targets, sources, strict=True)))
    for batch in batches:
        batch.launch("convert", *batch.tables(), SOURCE=batch.dtypes[1])
    for target, source in map(rows.__getitem__, rest):
        target.data.copy_(source.data)


def followed(master: Tensor, weight: Tensor) -> Tensor:
    """The master, except where someone has since put another value in the weight."""
    return torch.where(master.to(weight.dtype) == weight, master, weight)


def follow_weights(weights: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
    batches, rest = group_rows(rows := list(zip(weights, masters, strict=True)))
    for batch in batches:
        batch.launch("follow_weights", *batch.tables())
    for weight, master in map(rows.__getitem__, rest):
        master.copy_(followed(master, weight))


def keep_finite(tensors: Sequence[Tensor], backups: Sequence[Tensor], revert: Tensor) -> None:
    """Takes non-finite elements, or all if `revert` is set, from the backups. Then refreshes the backups."""
    batches, rest = group_rows(rows := list(zip(tensors, backups, strict=True)))
    for batch in batches:
        batch.launch("keep_finite", *batch.tables(), revert)
    for tensor, backup in map(rows.__getitem__, rest):
        torch.where(tensor.isfinite() & (revert == 0), tensor, backup, out=backup)
        # Through .data, so that a retained autograd graph does not see a change.
        tensor.data.copy_(backup)
