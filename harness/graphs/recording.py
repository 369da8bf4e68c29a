"""What a step does on the host that a graph would lose: `self.log` calls and metric updates."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from harness.internals.trainer import call_in_hook, current_hook


def snapshot(values: Any) -> Any:
    return apply_to_collection(values, Tensor, lambda tensor: tensor.detach().clone())


@dataclass
class _Call:
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    hook: str | None
    result: Any = None


class Recording:
    """Calls made during capture, to be made again after each replay, when their tensors hold that step's values."""

    def __init__(self, module: LightningModule) -> None:
        self.module = module
        self.logs: list[_Call] = []
        self.updates: list[_Call] = []
        # What each metric's forward returned in an eager step, by id, since a metric's hash moves with its state.
        self.results: dict[int, Any] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Takes note of an eager step's calls, and lets them through."""

        def log(call: _Call) -> None:
            self.logs.append(call)
            call.function(*call.args, **call.kwargs)

        def forward(metric: object, call: _Call) -> Any:
            self.results[id(metric)] = call.function(*call.args, **call.kwargs)
            return self.results[id(metric)]

        with self._diverted(log, forward, ("forward",)):
            yield

    @contextmanager
    def holding(self, results: dict[int, Any]) -> Iterator[None]:
        """Holds the calls back. Metrics wait for the device and keep Python state, so they stay out of the graph."""

        def update(metric: object, call: _Call) -> Any:
            call.args, call.kwargs = snapshot((call.args, call.kwargs))
            if call.function.__name__ != "update":
                # NaN until the call is made, so the replay check notices arithmetic on it inside the step.
                blank = partial(torch.full_like, fill_value=torch.nan, dtype=torch.float32)
                call.result = apply_to_collection(results.get(id(metric)), Tensor, blank)
            self.updates.append(call)
            return call.result

        with self._diverted(self.logs.append, update, ("forward", "update")):
            yield

    @contextmanager
    def _diverted(self, log: Callable, update: Callable, methods: tuple[str, ...]) -> Iterator[None]:
        def note(handle: Callable[[_Call], Any], function: Callable, /, *args: Any, **kwargs: Any) -> Any:
            return handle(_Call(function, args, kwargs, current_hook(self.module)))

        diverted = partial(note, log, self.module.log)
        with ExitStack() as stack:
            for owner in (self.module, *self.module.trainer.callbacks):  # type: ignore[attr-defined]
                stack.enter_context(_replaced(owner, "log", diverted))
            for metric in self.module.modules():
                for name in methods if isinstance(metric, Metric | MetricCollection) else ():
                    stand_in = partial(note, partial(update, metric), getattr(metric, name))
                    stack.enter_context(_replaced(metric, name, stand_in))
            yield

    def logged_values(self) -> dict[str, Any]:
        """By name, without metrics and their results, which are worked out eagerly either way."""
        stand_ins: list[Tensor] = []
        apply_to_collection([call.result for call in self.updates], Tensor, stand_ins.append)
        values = {}
        for call in self.logs:
            named = dict(zip(("name", "value"), call.args, strict=False)) | call.kwargs
            eager = isinstance(named["value"], Metric) or any(named["value"] is tensor for tensor in stand_ins)
            values[named["name"]] = None if eager else snapshot(named["value"])
        return values

    def repeat(self) -> None:
        for call in self.updates:
            result = call.function(*snapshot(call.args), **snapshot(call.kwargs))
            for stand_in, value in zip(leaves(call.result), leaves(result), strict=False):
                if isinstance(stand_in, Tensor):
                    stand_in.copy_(value)
        for call in self.logs:
            call_in_hook(self.module, call.hook, partial(call.function, *call.args, **call.kwargs))


def leaves(value: Any) -> list[Any]:
    """The contents of nested lists, tuples, mappings and dataclasses."""
    if isinstance(value, Tensor):
        return [value]
    if hasattr(value, "__dataclass_fields__"):
        value = vars(value)
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in leaves(part)]
    return leaves(list(value.values())) if hasattr(value, "keys") and hasattr(value, "values") else [value]


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if own is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = own
