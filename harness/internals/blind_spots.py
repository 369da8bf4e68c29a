"""Where TorchDynamo's trace would silently differ from Python. Each such thing is refused, or gets a guard of ours."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import is_
from types import ModuleType
from typing import Any, NoReturn

import torch

from harness.internals.late_reads import refuse_late_reads
from harness.internals.patching import undo_all, wrap_in_thread
from harness.user_code import file_of, is_in, owner_of

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Assumptions:
    """What traces rely on that Dynamo does not guard: methods, caches, missing globals and the environment."""

    def __init__(self) -> None:
        self._classes: dict[type, Any] = {}  # each with a live view of its attributes
        self._attributes: list[Any] = []
        self._methods: list[tuple] = []
        self._cached: list[tuple[Any, int, Callable[[], Any], Any]] = []
        self._missing: set[tuple[ModuleType, str]] = set()
        self._environment: dict[str, str] | None = None

    def hold(self) -> bool:
        attributes = list(chain.from_iterable(self._classes.values()))
        # Not by `id`, each call of which runs the audit hooks that libraries install.
        if len(attributes) != len(self._attributes) or not all(map(is_, attributes, self._attributes)):
            self._attributes = attributes
            if self._current_methods() != self._methods:
                return False
        # An emptied cache is not asked, as that would fill it ahead of the network.
        if not all(cache.cache_info().currsize >= size and ask() is kept for cache, size, ask, kept in self._cached):
            return False
        if any(name in vars(module) for module, name in self._missing):
            return False
        return self._environment is None or self._environment == _environment()

    def _current_methods(self) -> list[tuple]:
        attributes = ((kind, *pair) for kind in self._classes for pair in vars(kind).items())
        return [each for each in attributes if callable(each[2]) or hasattr(each[2], "__get__")]

    @contextmanager
    def gathering(self, compiling: bool) -> Iterator[None]:
        """Around a trace, which is for the compiler or else only for a replay."""
        from torch._dynamo.side_effects import SideEffects
        from torch._dynamo.variables import TorchInGraphFunctionVariable as TorchFunction
        from torch._dynamo.variables import builder, functions, misc  # slow to import

        undo = undo_all(
            wrap_in_thread(builder.VariableBuilder, "_wrap", self._read),
            wrap_in_thread(functions.WrapperUserFunctionVariable, "call_function", self._call_wrapped),
            wrap_in_thread(misc.PythonModuleVariable, "call_obj_hasattr", self._look_in_module),
            wrap_in_thread(misc.LoggingLoggerVariable, "call_method", _log_once),
            wrap_in_thread(misc.RandomVariable, "__init__", lambda *_, **__: _refuse("random")),
            wrap_in_thread(SideEffects, "should_allow_side_effects_in_hop", _allow_bookkeeping),
            refuse_late_reads(_refuse),
            *([] if compiling else [wrap_in_thread(TorchFunction, "call_function", _deny_compiling)]),
        )
        try:
            yield
        finally:
            undo()
            self._methods = self._current_methods()

    def _read(self, method: Callable[..., Any], builder: Any, value: Any) -> Any:
        if isinstance(value, deque) and value.maxlen is not None:  # Dynamo would let it grow
            _refuse("it reads a deque with a maxlen")
        if value is os.environ or value is os.getenv:
            self._environment = dict(_environment())
        variable = method(builder, value)
        if not variable.is_tensor():
            for kind in (value if isinstance(value, type) else type(value)).__mro__:
                if not kind.__flags__ & _IMMUTABLE:
                    self._classes.setdefault(kind, vars(kind).values())
        return variable

    def _look_in_module(self, method: Callable[..., Any], variable: Any, tx: Any, name: str) -> Any:
        if not hasattr(variable.value, name):
            self._missing.add((variable.value, name))
        return method(variable, tx, name)

    def _call_wrapped(self, method: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """Gives what a functools cache holds, where Dynamo would compute it anew on every call."""
        from torch._dynamo.source import GlobalSource
        from torch._dynamo.variables import VariableTracker

        cache = variable.wrapper_obj
        if not hasattr(cache, "cache_info") or is_in(file_of(cache), "torch"):
            return method(variable, tx, args, kwargs)
        ask = _with_constants(cache, [*variable.self_args(), *args], kwargs)
        if not (size := cache.cache_info().currsize):
            _refuse("it fills a functools cache")
        self._cached.append((cache, size, ask, kept := ask()))
        return VariableTracker.build(tx, kept, GlobalSource(tx.output.install_global_by_id("cached", kept)))


def _environment() -> Any:
    return vars(os.environ).get("_data", os.environ)  # the first is a hundred times quicker to compare


def _deny_compiling(method: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """The user's code takes its eager branch. Libraries ask in order to choose an equal path that can be traced."""
    from torch._dynamo.variables import ConstantVariable

    asks = getattr(variable.value, "__name__", None) in ("is_compiling", "is_dynamo_compiling")
    if asks and owner_of(tx.f_code.co_filename) == "user":
        return ConstantVariable.create(False)
    return method(variable, tx, args, kwargs)


def _allow_bookkeeping(method: Callable[..., Any], effects: Any) -> bool:
    """A library may write to its objects in a checkpointed block, as transformers does. Only forward repeats that."""
    graph = effects.output_graph_weakref()
    checkpointed = graph.current_tracer.source_target is torch.ops.higher_order.tag_activation_checkpoint
    return method(effects) or (checkpointed and owner_of(graph.current_tx.f_code.co_filename) == "library")


def _log_once(method: Callable[..., Any], variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A cached method, such as transformers' `warning_once`, does nothing on later calls, so it need not be traced."""
    from torch._dynamo.variables import ConstantVariable

    log = getattr(variable.value, name)
    if not hasattr(log, "cache_info"):
        return method(variable, tx, name, args, kwargs)
    return ConstantVariable.create(_with_constants(log, args, kwargs)())


def _with_constants(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
    named = {name: each.guard_as_python_constant() for name, each in kwargs.items()}
    return partial(function, *(each.guard_as_python_constant() for each in args), **named)


def _refuse(reason: str) -> NoReturn:
    from torch._dynamo.exc import Unsupported

    raise Unsupported(reason)
