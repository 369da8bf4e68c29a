"""Checking that JSON has the shape that its readers rely on, and saying where it has not.

A shape is a type, a set of allowed values, `[item]`, `(first, second)`, `Maybe(shape)` for what may be null, or a
dictionary. There, a key that ends in ? may be missing, and * stands for every key. `float` is any finite number.
"""

from dataclasses import dataclass
from typing import Any

_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


@dataclass(frozen=True)
class Maybe:
    shape: Any


def mismatch(value: Any, shape: Any, place: str) -> str | None:
    """The first fault, such as "cells[2].figures is missing"."""
    if isinstance(shape, Maybe):
        return None if value is None else mismatch(value, shape.shape, place)
    if isinstance(shape, set):
        return None if isinstance(value, str) and value in shape else f"{place} is not one of {sorted(shape)}"
    if isinstance(shape, type):
        return None if _is(value, shape) else f"{place} is not {_NAMES[shape]}"
    if isinstance(shape, dict):
        if not isinstance(value, dict):
            return f"{place} is not a mapping"
        named = dict.fromkeys(value, shape["*"]) if "*" in shape else {key.rstrip("?"): shape[key] for key in shape}
        if missing := [key for key in named if key in shape and key not in value]:
            return f"{place}.{missing[0]} is missing".lstrip(".")
        parts = [(value[key], named[key], f"{place}.{key}".lstrip(".")) for key in named if key in value]
    else:
        if not isinstance(value, list) or (isinstance(shape, tuple) and len(value) != len(shape)):
            return f"{place} is not a {'pair' if isinstance(shape, tuple) else 'list'}"
        parts = [(item, shape[at % len(shape)], f"{place}[{at}]") for at, item in enumerate(value)]
    return next(filter(None, (mismatch(*part) for part in parts)), None)


def _is(value: Any, kind: type) -> bool:
    if kind in (int, float):
        return type(value) in (int, kind) and abs(value) < 1e100
    return isinstance(value, kind)
