"""Time and memory by layer, from eager steps. A layer's figure leaves out the layers inside it."""

import time
from collections import defaultdict
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import jit, nn
from torch.profiler import record_function
from torchmetrics import Metric

from harness.internals.patching import override
from harness.numerics.tap import around_layers
from harness.profiling import memory
from harness.profiling.steps import Script, Scripted, synchronized_clock
from harness.profiling.trace import LAYER, STEP, Event, NestedSpans, Trace, read_trace, recording, step_span
from harness.profiling.waits import Waits

_LEAST_BATCHES, _MOST_UPDATES, _SECONDS = 3, 9, 1
OUTSIDE, UPDATE = "(loss, and code outside layers)", "(update)"
_BACKWARD, _SEQUENCE = "autograd::engine::evaluate_function", "Sequence number"


class EagerSteps(Scripted):
    def __init__(self) -> None:
        super().__init__()
        self.observers = [self]
        self.figures: dict[str, Any] = {}
        self._tracker: memory.MemoryTracker | None = None

    def script(self, trainer: Trainer, module: LightningModule) -> Script:
        device, cycle = trainer.strategy.root_device, trainer.accumulate_grad_batches
        on_gpu, self._layers = device.type == "cuda", layers_of(module)
        yield from repeat(None, 2 * cycle)
        began = synchronized_clock(device)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        with recording(device) as profiler, around_layers(self._layers, lambda name: record_function(LAYER + name)):
            for done in range(_MOST_UPDATES):
                if done * cycle < _LEAST_BATCHES or time.perf_counter() - began < _SECONDS:
                    yield from repeat(step_span, cycle)
            synchronized_clock(device)
        self.figures["layers"] = layer_figures(read_trace(profiler)[1], self._layers, cycle, on_gpu)
        self.allocated_mib = torch.cuda.max_memory_allocated(device) / 2**20 if on_gpu else None
        tracker = memory.MemoryTracker(device)
        tracker.name_lasting(self._layers, module, trainer.optimizers)
        with override(self, "_tracker", tracker), around_layers(self._layers, partial(override, tracker, "layer")):
            yield from repeat(tracker.for_step, 2 * cycle)
        self.holders, self.held_over_time = tracker.at_peak(), tracker.over_time()
        if not on_gpu:
            with (waits := Waits()).on_cpu():
                yield from repeat(None, 2 * cycle)
            self.figures["waits"] = waits.figures(2 * cycle, None)

    def on_before_backward(self, *_: Any) -> None:
        if self._tracker:
            self._tracker.phase = memory.BACKWARD

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._tracker:
            self._tracker.name_lasting(self._layers, pl_module, trainer.optimizers)
            self._tracker.phase = memory.UPDATE


def layers_of(module: nn.Module) -> dict[str, nn.Module]:
    """A wrapped network's layers keep the names that they have in it."""
    network = getattr(module, "wrapped_network", None)
    named = {layer: name or "(network)" for name, layer in network.named_modules()} if network is not None else {}
    hookable = [
        (name, layer) for name, layer in module.named_modules() if not isinstance(layer, Metric | jit.ScriptModule)
    ]
    return {named.get(layer, name): layer for name, layer in hookable if layer is not module}


def layer_figures(trace: Trace, layers: dict[str, nn.Module], cycle: int, on_gpu: bool) -> list[dict[str, Any]]:
    """Medians over the updates, each of `cycle` batches, so that one pause of the machine blames no layer."""
    forward, operators = NestedSpans(trace.spans(LAYER)), trace.events("cpu_op")
    backward = NestedSpans(each for each in operators if each.name.startswith(_BACKWARD))
    # A backward node has the number of the last forward operator to carry it.
    makers = {
        each.details[_SEQUENCE]: each for each in operators if _SEQUENCE in each.details and not backward.at(each.start)
    }
    steps_at, last_backward = NestedSpans(trace.spans(STEP)), None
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
    parameters = sum(each.numel() for each in layer.parameters(recurse=False))
    return {"kind": type(layer).__name__, "parameters": parameters, "convolves": isinstance(layer, nn.Conv2d)}
