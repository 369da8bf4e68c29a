"""Putting a traced call in front of each network in a module."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn
from torchmetrics import Metric

from harness.graphs.queries import answer_queries
from harness.graphs.settings import Settings
from harness.graphs.traced import Gate, TracedCall
from harness.internals.autograd import around_backward
from harness.internals.dynamo import CALL_SEAM, is_compiled, plain_call
from harness.internals.patching import Undo, override
from harness.user_code import file_of, is_in

# A single layer, or a norm inside a network, is quicker to launch than to replay. It counts if there is little else.
_FEW_LAYERS = 3


class Networks:
    """Until `close`, the module's networks and the given methods of it may be replayed, inside `replaying` only."""

    def __init__(self, module: nn.Module, methods: list[str], settings: Settings, with_parts: bool = True) -> None:
        self.module, self.gate = module, Gate()
        self._methods = [TracedCall(name, module, name, _method(module, name), settings, self.gate) for name in methods]
        self._on_instance = {name: vars(module).get(name) for name in methods}
        parts = dict(_networks(module, "")) if with_parts else {}
        self._parts = [
            TracedCall(name, part, CALL_SEAM, plain_call(part), settings, self.gate) for part, name in parts.items()
        ]
        self._undos: list[Undo] = [override(call.owner, CALL_SEAM, call) for call in self._parts]
        self.calls = self.gate.calls = [*self._methods, *self._parts]
        self._undos.append(around_backward(answer_queries))
        if settings.budget:
            settings.budget.holders.append(self.release)

    @contextmanager
    def replaying(self, training: bool) -> Iterator[None]:
        # Methods are replaced for the step only, since a copy of the module would take them along.
        # One that the user rebinds, before the step or in it, stays as they left it.
        own = vars(self.module)
        undos = {
            call: override(self.module, call.attribute, call)
            for call in self._methods
            if (training or call.attribute == "forward")
            and own.get(call.attribute) is self._on_instance[call.attribute]
        }
        outer, self.gate.thread, self.gate.training = self.gate.thread, threading.get_ident(), training
        try:
            yield
        finally:
            self.gate.thread = outer
            for call, undo in undos.items():
                if own.get(call.attribute) is call:
                    undo()

    def release(self) -> None:
        for call in self.calls:
            call.release()

    def explain_the_rest(self) -> None:
        """Reports the outermost networks that were never traced."""
        covered: set[nn.Module] = set()
        for call in self.calls:
            obstacle = None if call.owner in covered else call.unexplained()
            if obstacle:
                call.settings.on_trouble(call.name, obstacle)
            if obstacle or (call.segments and not call.obstacle):
                covered.update(set(call.owner.modules()) - {call.owner})

    def step_aside(self) -> None:
        for call in self.calls:
            call.step_aside()

    def close(self) -> None:
        for undo in self._undos:
            undo()
        for call in self.calls:
            call.close()
        for param in self.module.parameters():
            if not nn.parameter.is_lazy(param) and param.grad_dtype is None:
                param.grad = None if param.grad is None else param.grad.to(param.dtype)
                param.grad_dtype = param.dtype


def holds_compiled(module: nn.Module) -> bool:
    """What the user compiled is left as it is, and so cannot be part of a trace."""
    return any(map(is_compiled, module.modules()))


def _method(module: nn.Module, name: str) -> Callable:
    """Looked up on every call, since the class may be patched."""
    if name in vars(module) or not inspect.isfunction(inspect.getattr_static(module, name)):
        return getattr(module, name)
    return lambda *args, **kwargs: getattr(type(module), name)(module, *args, **kwargs)


def _networks(module: nn.Module, path: str) -> Iterator[tuple[nn.Module, str]]:
    few = (
        not path
        and sum(next(part.parameters(recurse=False), None) is not None for part in module.modules()) <= _FEW_LAYERS
    )
    for name, child in module.named_children():
        if isinstance(child, Metric) or is_compiled(child) or next(child.parameters(), None) is None:
            continue
        single = next(child.children(), None) is None and is_in(file_of(type(child)), "torch")
        single |= all(param.ndim < 2 for param in child.parameters() if not nn.parameter.is_lazy(param)) and bool(path)
        if (few or not single) and not holds_compiled(child):
            yield child, path + name
        yield from _networks(child, f"{path}{name}.")
