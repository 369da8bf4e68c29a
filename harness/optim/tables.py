"""Describes lists of tensors to the multi-tensor kernels, without waiting for the device."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from harness.notices import notice

BLOCK = 2048
WARPS = 8
_ADDRESSES_PER_LAUNCH = 64
_RECENT_TABLES = 256
NOT_WARMED_UP = "Run one step eagerly before capturing it in a CUDA graph."
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_OTHER_LAYOUTS = (torch.channels_last, torch.channels_last_3d)

_DTYPE = attrgetter("dtype")
Row = Sequence[Tensor]
T = TypeVar("T")

_recent: dict[tuple, Tensor] = {}  # the latest used comes last
# A graph reads its tables on every replay, so those are never dropped.
_captured: dict[tuple, Tensor] = {}
_failures: dict[torch.device, str | None] = {}


def has_kernels(device: torch.device) -> bool:
    runnable = device.type == "cuda" or (device.type == "cpu" and _interpreted())
    return runnable and not why_no_kernels(device)


@cache
def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_no_kernels(device: torch.device) -> str | None:
    """A notice, if Triton cannot run there. The first call tries a kernel, and compiles it before any capture does."""
    if device not in _failures:
        _failures[device] = None
        try:
            kernels()
            if device.type == "cuda":
                # With a warm cache the first kernel would run, and a later one fail.
                if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang", "cl"])):
                    raise RuntimeError("there is no C compiler on the path")
                _written_by_kernel((2**32,), device)
        except Exception as error:  # Triton's compilers and its driver share no narrower class
            _give_up(device, error)
    return _failures[device]


def _give_up(device: torch.device, error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0][:160].rstrip(".") or type(error).__name__
    _failures[device] = f"Triton cannot run here ({cause}), so torch's own kernels are used, which may be slower."


def launch(kernel: str, programs: int, device: torch.device, *arguments: object, **constants: object) -> bool:
    """False if Triton has failed, now or before, and so nothing ran."""
    return bool(attempt(device, lambda: [getattr(kernels(), kernel)[(programs,)](*arguments, **constants)]))


def attempt(device: torch.device, work: Callable[..., T], *arguments: object) -> T | None:
    """The result of work that launches one kernel, or None if Triton has failed, now or before."""
    if why_no_kernels(device):
        return None
    try:
        with on_device(device):
            return work(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if capturing(device):
            raise RuntimeError(error) from error
        _give_up(device, error)
        notice(why_no_kernels(device))
        return None


@cache
def kernels() -> Any:
    return import_module("harness.optim.kernels")


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def same_layout(row: Row) -> bool:
    """Whether the tensors are dense, with their elements in the same order in memory."""
    if all(map(Tensor.is_contiguous, row)):
        return True
    return any(all(tensor.is_contiguous(memory_format=layout) for tensor in row) for layout in _OTHER_LAYOUTS)


def group_rows(rows: Sequence[Row]) -> tuple[list["Batch"], list[int]]:
    """Sorts rows into batches that one launch can serve, and the numbers of those left to torch operations."""
    alike = defaultdict(list)
    rest = []
    for number, row in enumerate(rows):
        kind = (row[0].device, *map(_DTYPE, row))
        if kind[1] in _DTYPES and has_kernels(kind[0]) and row[0].numel() and same_layout(row):
            alike[kind].append(number)
        else:
            rest.append(number)
    return [Batch(rows, members) for members in alike.values()], rest


class Batch:
    """Rows of equally shaped tensors, such as (weight, gradient, moment), with one dtype per column.

    It holds addresses only, so it keeps no tensor alive.
    """

    def __init__(self, rows: Sequence[Row], members: list[int]) -> None:
        self.members = members
        columns = list(zip(*map(rows.__getitem__, members), strict=True))
        self.device = columns[0][0].device
        self.dtypes = [getattr(kernels().tl, str(column[0].dtype).removeprefix("torch.")) for column in columns]
        self.addresses = [tuple(map(Tensor.data_ptr, column)) for column in columns]
        self.sizes = tuple(map(Tensor.numel, columns[0]))

    def tables(self) -> list[Tensor]:
        return [address_table(column, self.device) for column in self.addresses]

    def has_chunks(self) -> bool:
        """False in a capture, unless tensors of these sizes have been seen before it."""
        return _table(_chunk_rows, self.sizes, self.device) is not None

    def chunks(self) -> Tensor:
        if (table := _table(_chunk_rows, self.sizes, self.device)) is None:
            raise RuntimeError(NOT_WARMED_UP)
        return table

    def launch(self, kernel: str, *arguments: object, **constants: object) -> bool:
        chunks, aligned = self.chunks(), math.gcd(*chain(*self.addresses)) % 16 == 0
        constants |= {"DTYPE": self.dtypes[0], "ALIGNED": aligned, "BLOCK": BLOCK, "num_warps": WARPS}
        return launch(kernel, chunks.size(0), self.device, chunks, *arguments, **constants)


def on_device(device: torch.device) -> AbstractContextManager:
    """Triton launches on the current device, whichever its arguments are on."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else nullcontext()


def address_table(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    table = _table(torch.tensor, addresses, device)
    return _written_by_kernel(addresses, device) if table is None else table


def _chunk_rows(sizes: tuple[int, ...]) -> Tensor:
    rows = []
    for number, size in enumerate(sizes):
        starts = torch.arange(0, size, BLOCK)
        rows.append(torch.stack([torch.full_like(starts, number), starts, size - starts], dim=1))
    return torch.cat(rows)


def _table(build: Callable[[Any], Tensor], numbers: tuple[int, ...], device: torch.device) -> Tensor | None:
    """`build(numbers)` on the device. None if it is new to a capture, during which nothing may come from the host."""
    key = (build, numbers, device)
    if (table := _recent.pop(key, None)) is None:
        if key in _captured or capturing(device):
            return _captured.get(key)
        table = build(numbers).pin_memory().to(device, non_blocking=True) if device.type == "cuda" else build(numbers)
        if len(_recent) >= _RECENT_TABLES:
            del _recent[next(iter(_recent))]
    _recent[key] = table
    return _captured.setdefault(key, table) if capturing(device) else table


def _written_by_kernel(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    """Gradients get their addresses during capture. Passed as launch arguments, these become part of the graph."""
    padded = addresses + addresses[:1] * (-len(addresses) % _ADDRESSES_PER_LAUNCH)
    table = torch.empty(len(padded), dtype=torch.int64, device=device)
    with on_device(device):
        for start in range(0, len(padded), _ADDRESSES_PER_LAUNCH):
            part = padded[start : start + _ADDRESSES_PER_LAUNCH]
            kernels().write_addresses[(1,)](table[start:], part, _ADDRESSES_PER_LAUNCH, num_warps=1)
    return table
