"""The attribute and global names that a user's code mentions, in any branch."""

import dis
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType

_LIBRARIES = {"abc", "builtins", "harness", "lightning", "numpy", "torch", "torchmetrics", "torchvision", "typing"}
_DEPTH = 3


def names_in(*owners: object) -> set[str]:
    """In their classes' methods, functions that they hold, and the functions and classes that those refer to."""
    pending: list[object] = [*{type(owner) for owner in owners}]
    pending += [value for owner in owners for value in vars(owner).values() if isinstance(value, FunctionType)]
    names: set[str] = set()
    seen: set[object] = set()
    for _ in range(_DEPTH):
        functions = {function for each in pending for function in _functions_of(each)} - seen
        seen |= functions
        pending = []
        for function in functions:
            own = set(_names(function.__code__))
            names |= own
            found = [function.__globals__.get(name) for name in own]
            pending += found + [vars(each).get(name) for each in found if isinstance(each, ModuleType) for name in own]
    return names


def _functions_of(value: object) -> Iterator[FunctionType]:
    members = (
        [member for kind in value.__mro__ for member in vars(kind).values()] if isinstance(value, type) else [value]
    )
    for member in members:
        if isinstance(member, property | staticmethod | classmethod):
            member = member.fget if isinstance(member, property) else member.__func__
        if isinstance(member, FunctionType) and (member.__module__ or "").partition(".")[0] not in _LIBRARIES:
            yield from filter(inspect.isfunction, {member, inspect.unwrap(member)})


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def uses_argument(function: Callable, name: str) -> bool:
    """Whether it takes the argument and does anything with it, or passes its arguments on."""
    code = inspect.unwrap(function).__code__
    if name not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return bool(code.co_flags & inspect.CO_VARKEYWORDS)
    used = (each.argval if isinstance(each.argval, tuple) else (each.argval,) for each in dis.get_instructions(code))
    return any(name in values for values in used)
