"""Describes lists of tensors to the multi-tensor kernels, without waiting for the device."""

import os
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

BLOCK = 2048
WARPS = 8
_ADDRESSES_PER_LAUNCH = 64
_RECENT_TABLES = 256
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)

Row = Sequence[Tensor]

_recent: OrderedDict[tuple, Tensor] = OrderedDict()
# A graph reads its tables on every replay, so those are never dropped.
_captured: dict[tuple, Tensor] = {}


@cache
def has_kernels(device: torch.device) -> bool:
    runnable = device.type == "cuda" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")
    return runnable and find_spec("triton") is not None


def kernels() -> Any:
    return import_module("harness.optim.kernels")


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def same_layout(row: Row) -> bool:
    """Whether the tensors are dense, with their elements in the same order in memory."""
    if all(map(Tensor.is_contiguous, row)):
        return True
    return any(all(tensor.is_contiguous(memory_format=layout) for tensor in row) for layout in _LAYOUTS[1:])


def group_rows(rows: Iterable[Row]) -> tuple[list["Batch"], list[Row]]:
    """Sorts rows into those that one launch can serve, and those left to torch operations."""
    alike = defaultdict(list)
    rest = []
    for row in rows:
        first = row[0]
        if first.dtype in _DTYPES and has_kernels(first.device) and first.numel() and same_layout(row):
            alike[first.device, *[tensor.dtype for tensor in row]].append(row)
        else:
            rest.append(row)
    return [Batch(members) for members in alike.values()], rest


class Batch:
    """Rows of equally shaped tensors, such as (weight, gradient, moment), with one dtype per column."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.device = rows[0][0].device
        addresses = [tuple(map(Tensor.data_ptr, column)) for column in zip(*rows, strict=True)]
        self.columns = [address_table(column, self.device) for column in addresses]
        self.chunks = _chunk_table(tuple(row[0].numel() for row in rows), self.device)
        self.aligned = not any(address % 16 for column in addresses for address in column)

    def dtype(self, column: int) -> Any:
        return getattr(kernels().tl, str(self.rows[0][column].dtype).removeprefix("torch."))

    def launch(self, kernel: str, *arguments: object, **constants: object) -> None:
        with on_device(self.device):
            getattr(kernels(), kernel)[(len(self.chunks),)](
                self.chunks,
                *arguments,
                DTYPE=self.dtype(0),
                ALIGNED=self.aligned,
                BLOCK=BLOCK,
                num_warps=WARPS,
                **constants,
            )


def on_device(device: torch.device) -> AbstractContextManager:
    """Triton launches on the current device, whichever its arguments are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def address_table(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    key = ("addresses", device, addresses)
    if (table := _known(key, device)) is not None:
        return table
    if capturing(device):
        return _written_by_kernel(addresses, device)
    return _remember(key, torch.tensor(addresses), device)


def _chunk_table(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    key = ("chunks", device, sizes)
    if (table := _known(key, device)) is not None:
        return table
    if capturing(device):
        raise RuntimeError("Run one step eagerly before capturing it in a CUDA graph.")
    if device.type == "cuda":
        _written_by_kernel((2**32,), device)  # compiles it now, rather than during a capture
    return _remember(key, torch.cat(list(_chunk_rows(sizes))), device)


def _chunk_rows(sizes: tuple[int, ...]) -> Iterator[Tensor]:
    for number, size in enumerate(sizes):
        starts = torch.arange(0, size, BLOCK)
        yield torch.stack([torch.full_like(starts, number), starts, size - starts], dim=1)


def _written_by_kernel(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    """Gradients get their addresses during capture, when nothing may be copied from the host.

    Passed as launch arguments, the addresses become part of the graph.
    """
    padded = addresses + addresses[:1] * (-len(addresses) % _ADDRESSES_PER_LAUNCH)
    table = torch.empty(len(padded), dtype=torch.int64, device=device)
    with on_device(device):
        for start in range(0, len(padded), _ADDRESSES_PER_LAUNCH):
            part = padded[start : start + _ADDRESSES_PER_LAUNCH]
            kernels().write_addresses[(1,)](table[start:], part, _ADDRESSES_PER_LAUNCH, num_warps=1)
    return table


def _known(key: tuple, device: torch.device) -> Tensor | None:
    table = _recent.get(key)
    if table is None:
        return _captured.get(key)
    _recent.move_to_end(key)
    return _captured.setdefault(key, table) if capturing(device) else table


def _remember(key: tuple, table: Tensor, device: torch.device) -> Tensor:
    _recent[key] = table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table
    if len(_recent) > _RECENT_TABLES:
        _recent.popitem(last=False)
    return _recent[key]
