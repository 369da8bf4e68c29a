"""Changing other people's objects for a while. Each change returns its undo, and fits may overlap in threads."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from typing import Any

Undo = Callable[[], object]
_ABSENT = object()
_LOCK = threading.RLock()
# For each shared thing that is changed, how it was, and the changes that are in force.
_changes: dict[object, tuple[Any, list[Any]]] = {}


class undo_all:
    """Runs these, the last first: when it is called, or at the end of a `with` block."""

    def __init__(self, *undos: Undo) -> None:
        self._undos = undos

    def __enter__(self) -> None: ...

    def __call__(self, *_: object) -> None:
        for undo in reversed(self._undos):
            undo()

    __exit__ = __call__


def override(owner: object, name: str, value: object) -> undo_all:
    """Sets an instance's own attribute, past any `__setattr__`."""
    own = vars(owner)
    previous, own[name] = own.get(name, _ABSENT), value
    return undo_all(partial(own.pop, name, None) if previous is _ABSENT else partial(own.__setitem__, name, previous))


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> undo_all:
    """Routes calls of an instance's method through `wrapper(method, *args, **kwargs)`."""
    return override(owner, name, partial(wrapper, getattr(owner, name)))


def mix_in(instance: object, mixin: type) -> Undo:
    """Puts the mixin's overrides in front of an instance's class, whatever that is. The instance still pickles."""

    def change(edit: Callable[[tuple[type, ...]], tuple[type, ...]]) -> None:
        *mixins, base = vars(type(instance)).get("mixed_from", (type(instance),))
        instance.__class__ = _mixed(*edit(tuple(each for each in mixins if each is not mixin)), base)

    change(lambda others: (mixin, *others))
    return partial(change, tuple)


@cache
def _mixed(*kinds: type) -> type:
    base = kinds[-1]

    def reduce(self: Any, protocol: int) -> tuple:
        return _blank, kinds, *base.__reduce_ex__(self, protocol)[2:]  # type: ignore[call-arg]

    names = {"mixed_from": kinds, "__reduce_ex__": reduce, "__module__": base.__module__}
    # LightningCLI would otherwise find two classes for a short name such as DDPStrategy.
    names["__qualname__"] = f"{base.__qualname__}.<locals>.{base.__name__}"
    return type(base)(base.__name__, kinds, names) if len(kinds) > 1 else base


def _blank(*kinds: type) -> object:
    kind: Any = _mixed(*kinds)
    return kind.__new__(kind)


def set_shared(key: object, read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> undo_all:
    """For a setting of the whole process. The latest change holds, and the last undo puts back what was there."""
    with _LOCK:
        changes = (_changes.get(key) or _changes.setdefault(key, (read(), [])))[1]
        changes.append(own := [value])
        write(value)

    def undo() -> None:
        with _LOCK:
            if any(each is own for each in changes):
                changes[:] = [each for each in changes if each is not own]
                write(changes[-1][0] if changes else _changes.pop(key)[0])

    return undo_all(undo)


def collection_paused() -> undo_all:
    return set_shared(gc, gc.isenabled, lambda on: gc.enable() if on else gc.disable(), False)


def set_attribute(owner: object, name: str, value: object) -> undo_all:
    """`set_shared`, for an attribute of a class, a module or one of torch's backends."""
    inherited = isinstance(owner, type)

    def write(value: Any) -> None:
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)

    return set_shared(
        (id(owner), name), lambda: vars(owner).get(name, _ABSENT) if inherited else getattr(owner, name), write, value
    )


def wrap_in_thread(owner: object, name: str, wrapper: Callable[..., Any]) -> undo_all:
    """As `wrap`, for a function of a class or a module. Other threads go on getting the function itself."""
    with _LOCK:
        relay: Any = getattr(owner, name)
        if not hasattr(relay, "wrappers"):
            relay = _relay(relay)
        wrappers = relay.wrappers.setdefault(threading.get_ident(), [])
        wrappers.append(wrapper)
        return undo_all(set_attribute(owner, name, relay), partial(wrappers.remove, wrapper))


def _relay(function: Callable[..., Any]) -> Callable[..., Any]:
    by_thread: dict[int, list[Callable[..., Any]]] = {}

    @wraps(function)
    def relay(*args: Any, **kwargs: Any) -> Any:
        call = function
        for wrapper in by_thread.get(threading.get_ident(), ()):
            call = partial(wrapper, call)
        return call(*args, **kwargs)

    vars(relay)["wrappers"] = by_thread
    return relay


@contextmanager
def ignoring(message: str = "", module: str = "") -> Iterator[None]:
    """Those warnings. `catch_warnings` would leave its filter behind, or drop another's, when threads overlap."""
    with _LOCK:
        # The comment keeps this filter apart from an equal one of another thread, or of the user.
        warnings.filterwarnings("ignore", f"{message}(?#{id(own := object())})", module=module)
        filters, added = warnings.filters, warnings.filters[0]
    try:
        yield
    finally:
        del own
        for each in (filters, warnings.filters):
            with suppress(ValueError):
                each.remove(added)  # type: ignore[attr-defined]
