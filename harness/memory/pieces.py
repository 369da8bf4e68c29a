"""Cutting a batch into pieces by its samples, and joining what a step returns for each."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ARRAYS = (Tensor, np.ndarray)


def count_samples(batch: Any) -> int | None:
    """None if its parts do not agree on a number, or one is of a kind that cannot be cut."""
    parts = _parts(batch)
    is_record = parts is not None and not (parts and all(isinstance(part, Mapping) for part in parts))
    counts = _common_counts(parts) if is_record else _counts(batch)  # type: ignore[arg-type]
    return counts[0] if counts else None


def _counts(data: Any) -> list[int] | None:
    """How many samples it may hold, the likeliest first. None for a value that all samples share."""
    if isinstance(data, _ARRAYS):
        return [len(data)] if data.ndim else None
    if data is None or isinstance(data, str | bytes | Number):
        return None
    if (parts := _parts(data)) is None:
        return []
    inner = _common_counts(parts)
    if not _is_list(data) or not parts:
        return inner
    return [len(data), *(inner or ())] if _is_picture(data[0]) else [*(inner or ()), len(data)]


def _common_counts(parts: list[Any]) -> list[int] | None:
    each = [counts for counts in map(_counts, parts) if counts is not None]
    return [count for count in each[0] if all(count in other for other in each)] if each else None


def _is_picture(item: Any) -> bool:
    """A detector takes a list of these, whose channels must not be taken for samples."""
    if isinstance(item, Mapping):
        return any(map(_is_picture, item.values()))
    return isinstance(item, _ARRAYS) and item.ndim == 3 and len(item) <= 4


def _lists_samples(data: Any, samples: int) -> bool:
    """Rather than parts, such as views, each of which holds all the samples."""
    if not _is_list(data) or len(data) != samples:
        return False
    return _is_picture(data[0]) or isinstance(data[0], Mapping) or samples not in (_common_counts(data) or ())


def cut(batch: Any, samples: int, chosen: slice, outermost: bool = True) -> Any:
    if isinstance(batch, _ARRAYS):
        return batch[chosen] if batch.ndim else batch
    if _lists_samples(batch, samples) and (not outermost or isinstance(batch[0], Mapping)):
        return batch[chosen]
    parts = _parts(batch)
    return batch if parts is None else _rebuilt(batch, [cut(part, samples, chosen, False) for part in parts])


def even_slices(samples: int, count: int) -> list[slice]:
    """The larger come first. A short last piece would give BatchNorm poor statistics."""
    size, larger = divmod(samples, count)
    ends = [number * size + min(number, larger) for number in range(count + 1)]
    return list(map(slice, ends, ends[1:]))


def joined(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Rows are put end to end, numbers are averaged and counts are added. Anything else comes as a list."""
    first = outputs[0]
    if all(isinstance(each, Number) or (isinstance(each, Tensor) and not each.ndim) for each in outputs):
        if isinstance(first, int) or (isinstance(first, Tensor) and not first.is_floating_point()):
            return sum(outputs)
        return sum(each * (size / sum(sizes)) for each, size in zip(outputs, sizes, strict=True))
    if all(isinstance(each, _ARRAYS) for each in outputs):
        with suppress(RuntimeError, ValueError):
            return torch.cat(list(outputs)) if isinstance(first, Tensor) else np.concatenate(outputs)
    if all(map(_lists_samples, outputs, sizes)):
        return type(first)(chain(*outputs))
    parts: list[Any] = list(map(_parts, outputs))
    if None not in parts and len(set(map(len, parts))) == 1:
        return _rebuilt(first, [joined(column, sizes) for column in zip(*parts, strict=True)])
    shared = all(each is first or (isinstance(each, str) and each == first) for each in outputs)
    return first if shared else list(outputs)


def outline(data: Any) -> str:
    if isinstance(data, _ARRAYS):
        return "×".join(map(str, data.shape)) or "a number"
    parts = _parts(data)
    return type(data).__name__ if parts is None else f"({', '.join(map(outline, parts[:5]))}{', …' * (len(parts) > 5)})"


def _is_list(data: Any) -> bool:
    return isinstance(data, list | tuple) and not hasattr(data, "_fields")


def _parts(data: Any) -> list[Any] | None:
    if isinstance(data, Mapping):
        return list(data.values())
    if dataclasses.is_dataclass(data):
        return [getattr(data, field.name) for field in dataclasses.fields(data)]
    return list(data) if isinstance(data, list | tuple) else None


def _rebuilt(data: Any, parts: list[Any]) -> Any:
    if isinstance(data, list | tuple):
        return type(data)(parts) if _is_list(data) else type(data)(*parts)
    if isinstance(data, Mapping):
        other = copy.copy(data) if isinstance(data, MutableMapping) else {}
        for key, part in zip(data, parts, strict=True):
            other[key] = part
        return other
    other = copy.copy(data)
    for field, part in zip(dataclasses.fields(data), parts, strict=True):
        object.__setattr__(other, field.name, part)
    return other
