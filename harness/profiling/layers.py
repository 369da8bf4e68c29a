"""The device's time by layer, from eager steps. A layer's figure leaves out the layers inside it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import jit, nn
from torchmetrics import Metric

from harness.profiling.trace import LAYER, STEP, Event, Nest, Trace

OUTSIDE, UPDATE = "(loss, and code outside layers)", "(update)"
_BACKWARD, _SEQUENCE = "autograd::engine::evaluate_function", "Sequence number"


def layers_of(module: nn.Module) -> dict[str, nn.Module]:
    """A wrapped network's layers keep the names that they have in it."""
    network = getattr(module, "wrapped_network", None)
    named = {layer: name or "(network)" for name, layer in network.named_modules()} if network is not None else {}
    hookable = [
        (name, layer) for name, layer in module.named_modules() if not isinstance(layer, Metric | jit.ScriptModule)
    ]
    return {named.get(layer, name): layer for name, layer in hookable if layer is not module}


@contextmanager
def entering(layers: dict[str, nn.Module], enter: Any, leave: Any) -> Iterator[None]:
    """Calls `enter(name)` and `leave()` around each layer's forward."""
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(lambda name, *_: enter(name), name)))
            hooks.enter_context(layer.register_forward_hook(lambda *_: leave(), always_call=True))
        yield


def layer_figures(trace: Trace, layers: dict[str, nn.Module], cycle: int, on_gpu: bool) -> list[dict[str, Any]]:
    """Medians over the updates, each of `cycle` batches, so that one pause of the machine blames no layer."""
    forward, operators = Nest(trace.spans(LAYER)), trace.events("cpu_op")
    backward = Nest(each for each in operators if each.name.startswith(_BACKWARD))
    # A backward node has the number of the last forward operator to carry it.
    makers = {
        each.details[_SEQUENCE]: each for each in operators if _SEQUENCE in each.details and not backward.at(each.start)
    }
    steps_at, last_backward = Nest(trace.spans(STEP)), None
    updates = {step.start: at // cycle for at, step in enumerate(steps_at.spans)}
    samples: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((max(updates.values()) + 1, 2)))
    for event, launch in sorted(trace.work(on_gpu), key=lambda work: work.launch.start):
        step, layer, node = (nest.at(launch.start) for nest in (steps_at, forward, backward))
        if node:
            maker, last_backward = makers.get(node.details.get(_SEQUENCE)), step
            name = _name(layer or (maker and forward.at(maker.start))) or OUTSIDE
        else:
            last_backward = None if layer else last_backward
            name = _name(layer) or (UPDATE if step is last_backward else OUTSIDE)
        if step:
            samples[name][updates[step.start], int(bool(node))] += event.length / 1000 / cycle
    times = {name: np.median(each, axis=0).tolist() for name, each in samples.items()}
    total = sum(map(sum, times.values())) or 1
    return [
        {
            "name": name,
            **_about(layers.get(name)),
            "forward_ms": ahead,
            "backward_ms": back,
            "share": (ahead + back) / total,
        }
        for name, (ahead, back) in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]


def _name(span: Event | None) -> str | None:
    return span.name.removeprefix(LAYER) if span else None


def _about(layer: nn.Module | None) -> dict[str, Any]:
    if layer is None:
        return {"kind": None, "parameters": None}
    return {"kind": type(layer).__name__, "parameters": sum(each.numel() for each in layer.parameters(recurse=False))}
