"""Finding, by operation and source line, where finite numbers turn into infinities or NaNs."""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.internals.autograd import running_node, storage_id
from harness.internals.patching import override
from harness.internals.pytorch import TorchDispatchMode, is_mutating
from harness.numerics.tap import around_layers, floats, layers
from harness.optim.casting import named_root
from harness.user_code import innermost_line, is_in

# Autocast narrows these whatever they are given, so fp32 operands do not help.
_NARROWING = re.compile(r"mm$|convolution|attention|^cast$")


@dataclass(frozen=True)
class Site:
    """
    Attributes:
        layer: The innermost submodule that was running, if any.
        remedies: Sets of submodules that might mend it if kept in fp32, the smallest change first.
    """

    operation: str
    backward: bool
    source: str | None
    layer: str
    remedies: tuple[tuple[str, ...], ...]

    @property
    def place(self) -> tuple:
        return self.operation, self.backward, self.source, self.layer

    def __str__(self) -> str:
        what = "the cast of a product or its operand" if self.operation == "cast" else f"`{self.operation}`"
        where = (f" in '{self.layer}'" if self.layer else "") + (f", at {self.source}" if self.source else "")
        return f"the gradient of {what}{where}" if self.backward else what + where


class Sites(TorchDispatchMode):
    """Collects them in the order that they arise."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.found: list[Site] = []
        self._backward, self._running = False, ""
        self._module, self._layers = module, layers(module)
        self._sources: dict[int, tuple[str, ...]] = {}  # the layers that a half tensor comes from

    @contextmanager
    def in_forward(self, usual: Callable[[], AbstractContextManager]) -> Iterator[None]:
        """Wraps the precision plugin's `forward_context`."""
        parts = dict(named_root(self._module).named_modules())
        with usual(), self, around_layers(parts, partial(override, self, "_running")):
            yield

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Around the forward pass too, which has to note each operation's line."""
        with torch.autograd.set_detect_anomaly(True, check_nan=False), override(self, "_backward", True), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, node = kwargs or {}, running_node()
        inputs = floats((args, kwargs))
        if (node is not None) != self._backward or not inputs or "empty" in func.__name__ or func.is_view:
            return func(*args, **kwargs)
        clean = _finite(inputs) if is_mutating(func) else None
        outputs = floats(result := func(*args, **kwargs))
        spoilt = not _finite(outputs[:1]) and (_finite(inputs) if clean is None else clean)
        self._see(func, inputs, outputs, spoilt, node)
        return result

    def _see(self, operation: Any, inputs: list[Tensor], outputs: list[Tensor], spoilt: bool, node: Any) -> None:
        name, layer = operation.overloadpacket.__name__.strip("_").replace("to_copy", "cast"), self._running
        halves = (each for each in inputs if each.itemsize == 2)
        feeders = tuple(dict.fromkeys(source for each in halves for source in self._sources.get(storage_id(each), ())))
        is_leaf = layer in self._layers and next(self._layers[layer].children(), None) is None
        own = is_leaf and _NARROWING.search(name)
        self._sources.update({storage_id(each): (layer,) if own else feeders for each in outputs})
        if spoilt and node:
            lines = "".join(node.metadata.get("traceback_", ()))
            frames = re.findall(r'File "(.+?)", line (\d+), in .*\n\s*(.*)', lines)
            name = re.sub(r"Backward\d*$", "", node.name()).lower().replace("tocopy", "cast")
            self.found.append(Site(name, True, _users_line(frames), "", ()))
        elif spoilt:
            remedies = (() if _NARROWING.search(name) else feeders, (layer,) if layer else ())
            source = _users_line((each.filename, each.lineno, each.line) for each in traceback.extract_stack())
            self.found.append(Site(name, False, source, layer, tuple(filter(None, remedies))))


def _finite(tensors: list[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _users_line(frames: Iterable[tuple]) -> str | None:
    """The innermost, of those inside the step."""
    frames = list(frames)
    start = max((at for at, frame in enumerate(frames) if is_in(frame[0], "lightning")), default=0)
    return innermost_line(frames[start:])
