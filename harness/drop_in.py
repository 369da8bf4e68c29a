"""The public `harness.Trainer`, which stands in for `lightning.Trainer` and `pytorch_lightning.Trainer` alike.

It is the Trainer of trainer.py until an argument or a module comes from `pytorch_lightning`. Then it becomes the one
that pytorch_lightning_twin.py builds on that package.
"""

import copy
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, wraps
from importlib import import_module
from typing import Any, Union, get_args, get_origin

import lightning.pytorch as pl

from harness import trainer
from harness.errors import require
from harness.trainer import OPTIONS, as_list

_OtherTrainer: Any = type("Absent", (), {})
with suppress(Exception):  # a broken copy must not stop those who never use it
    import pytorch_lightning

    if pytorch_lightning.Trainer is not pl.Trainer:  # the command line makes one an alias of the other
        _OtherTrainer = pytorch_lightning.Trainer
_HOLDING_OBJECTS = ("accelerator", "strategy", "logger", "callbacks", "profiler", "plugins")
_PLAIN = (bool, int, float, str, type(None))
_PACKAGES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def _comes_from_other(value: object) -> bool:
    return any(kind.__module__.partition(".")[0] in _PACKAGES.values() for kind in type(value).__mro__)


def _twin_of(kind: Any) -> Any:
    """The same class on the other side, if it has one."""
    name = import_module("harness.pytorch_lightning_twin").twin_name(kind.__module__)
    return getattr(import_module(name), kind.__qualname__, kind) if name else kind


def _adopt(objects: Iterable[object]) -> None:
    """LightningCLI builds a short name such as EarlyStopping from `lightning`, whichever package its user has."""
    for each in objects:
        if (twin := _twin_of(type(each))) is not type(each):
            each.__class__ = twin


class _EndOfInit:
    """Keeps one package's Trainer from going on to build the other's."""

    def __init__(self) -> None: ...


class _OtherFirst(type):
    def mro(cls) -> list[type]:
        order = super().mro()
        front = [_twin_of(trainer.Trainer), _OtherTrainer, _EndOfInit]
        order = [kind for kind in order if kind not in front]
        at = order.index(trainer.Trainer)
        return [*order[:at], *front, *order[at:]]


@cache
def _on_other(kind: type) -> type:
    theirs, ours = (each.__version__.split(".")[:2] for each in (pytorch_lightning, import_module("lightning")))
    require(
        theirs == ours, f"Both Lightning packages must be of one series. Install pytorch-lightning {'.'.join(ours)}."
    )

    def reduce(self: object, protocol: int) -> tuple:
        return _blank, (kind,), vars(self)

    meta = _OtherFirst if type(kind) is type else type("OtherFirst", (_OtherFirst, type(kind)), {})
    names = {"__module__": kind.__module__, "__reduce_ex__": reduce}
    return meta(kind.__name__, (kind, _twin_of(trainer.Trainer)), names)


def _blank(kind: type) -> object:
    return object.__new__(_on_other(kind))


def _following_module(name: str) -> Callable[..., Any]:
    @wraps(getattr(trainer.Trainer, name))
    def call(self: "Trainer", *args: Any, **kwargs: Any) -> Any:
        module: Any = args[0] if args else kwargs.get("model")
        inside = module.modules() if hasattr(module, "modules") else ()  # torch.compile wraps it
        first = next((each for each in inside if isinstance(each, pl.LightningModule) or _comes_from_other(each)), None)
        if _comes_from_other(first) and not isinstance(type(self), _OtherFirst):
            self._build_again()
        return getattr(super(Trainer, self), name)(*args, **kwargs)

    return call


class Trainer(trainer.Trainer, _EndOfInit, _OtherTrainer):
    __doc__ = trainer.Trainer.__doc__

    @wraps(trainer.Trainer.__init__)  # type: ignore[misc]
    def __init__(self, **given: Any) -> None:
        given |= {name: as_list(given[name]) for name in ("callbacks", "plugins") if name in given}
        if isinstance(given.get("logger"), Iterable):
            given["logger"] = list(given["logger"])
        objects = [each for name in _HOLDING_OBJECTS for each in as_list(given.get(name))]
        if any(map(_comes_from_other, objects)):
            self.__class__ = _on_other(type(self))  # type: ignore[arg-type]
            _adopt(objects)
        # Building changes a strategy.
        self._given = given | {"strategy": copy.copy(given.get("strategy"))} if "strategy" in given else given
        super().__init__(**given)

    def _build_again(self) -> None:
        """With what has been changed since, such as the callback that a Tuner adds."""
        callbacks = [each for each in self.callbacks if not any(each is own for own in self.own_callbacks)]
        loggers, checkpoint = self.loggers, self.ckpt_path
        settings = [dict(vars(owner)) for owner in (self, self.fit_loop, self.fit_loop.epoch_loop)]
        self.__class__ = _on_other(type(self))  # type: ignore[arg-type]
        _adopt([*callbacks, *loggers, *(each for name in _HOLDING_OBJECTS for each in as_list(self._given.get(name)))])
        super().__init__(**self._given)
        for owner, values in zip((self, self.fit_loop, self.fit_loop.epoch_loop), settings, strict=True):
            vars(owner).update({name: value for name, value in values.items() if type(value) in _PLAIN})
        twin = import_module(_twin_of(trainer.Trainer).__module__)
        self.callbacks, self.loggers = twin.with_tuners_first([*self.own_callbacks, *callbacks]), loggers
        if checkpoint:
            self.ckpt_path = checkpoint

    fit, validate, test, predict = map(_following_module, ("fit", "validate", "test", "predict"))


def _with_others_types(hint: Any) -> Any:
    """So that LightningCLI takes a class path from either package."""
    if isinstance(hint, type) and not get_args(hint):
        home = next((old for old in _PACKAGES if hint.__module__.startswith(old)), None)
        with suppress(ImportError, AttributeError):
            if home and _OtherTrainer.__name__ == "Trainer":
                return hint | getattr(import_module(hint.__module__.replace(home, _PACKAGES[home])), hint.__name__)
        return hint
    parts = tuple(map(_with_others_types, get_args(hint)))
    return get_origin(hint)[parts] if get_origin(hint) in (list, Iterable) else Union[parts] if parts else hint  # noqa: UP007


def _signature() -> inspect.Signature:
    declared = inspect.signature(trainer.Trainer.__init__)
    return declared.replace(
        parameters=[
            each.replace(annotation=_with_others_types(each.annotation))
            if name in _HOLDING_OBJECTS
            else OPTIONS.get(name, each)
            for name, each in declared.parameters.items()
        ]
    )


Trainer.__init__.__signature__ = _signature()
