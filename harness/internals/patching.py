"""Replacing an attribute for a while."""

from collections.abc import Callable
from functools import partial
from typing import Any

Undo = Callable[[], object]
_ABSENT = object()


def override(owner: object, name: str, value: object) -> Undo:
    """Sets an instance's own attribute, past any `__setattr__`."""
    own = vars(owner)
    previous, own[name] = own.get(name, _ABSENT), value
    return partial(own.pop, name, None) if previous is _ABSENT else partial(own.__setitem__, name, previous)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Routes calls of an instance's method through `wrapper(method, *args, **kwargs)`."""
    return override(owner, name, partial(wrapper, getattr(owner, name)))


def replace_in_class(kind: type, name: str, value: object) -> Undo:
    previous = vars(kind).get(name, _ABSENT)
    setattr(kind, name, value)
    return partial(delattr, kind, name) if previous is _ABSENT else partial(setattr, kind, name, previous)


def undo_all(*undos: Undo) -> Undo:
    return lambda: [undo() for undo in reversed(undos)]
