"""Activation checkpointing in a trace. A region runs again inside the backward graph, with its first random numbers."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from harness.graphs.delivery import copies_of
from harness.graphs.obstacles import NotReplayable, source_of
from harness.graphs.passes.reading import tensors_of
from harness.graphs.recorder import Recorder, Rewinder
from harness.internals.dynamo import checkpointed_regions, context_function, example, is_argument


def sparing_buffers() -> tuple[nullcontext, nullcontext]:
    """As the `context_fn` of a traced checkpoint: its second run gets copies of the buffers that the first one had."""
    return nullcontext(), nullcontext()


def is_region(node: fx.Node) -> bool:
    return "region" in node.meta


class Regions:
    """Runs a graph's regions as stock does. Dynamo's own way forgets their random numbers.

    Attributes:
        starts: Since `begin`, how far the generator had come at each region that draws random numbers.
        rewinder: Set during a capture.
    """

    def __init__(self, module: fx.GraphModule, graph: fx.Graph, recorder: Recorder | None) -> None:
        self.recorder, self.starts, self._first = recorder, dict[int, int](), 0
        self.rewinder: Rewinder | None = None
        for number, node in enumerate(checkpointed_regions(graph)):
            body, reentrant = getattr(module, node.args[0].target), node.kwargs.get("use_reentrant") is not False
            if context_function(body) not in (None, sparing_buffers) or checkpointed_regions(body.graph):
                raise NotReplayable("its checkpointing is selective or nested", source_of(node))
            # Stock then gives the region's weights no gradients.
            if (
                reentrant
                and torch.is_grad_enabled()
                and not any(each.requires_grad for each in tensors_of(node.args[1]))
            ):
                raise NotReplayable("a reentrant checkpoint's first input needs no gradient", source_of(node))
            stops_early = not reentrant and node.kwargs.get("early_stop", True)
            buffers = [at for at, each in enumerate(node.args[1:]) if context_function(body) and _is_buffer(each)]
            node.target = self._region(number, bool(node.kwargs.get("preserve_rng_state", True)), stops_early, buffers)
            node.kwargs, node.meta["region"] = {}, number

    def begin(self) -> None:
        self.starts, self._first = {}, self.recorder.random_offset() if self.recorder else 0

    def _region(self, number: int, same_draws: bool, stops_early: bool, buffers: list[int]) -> Callable[..., Any]:
        def checkpointed(body: Callable[..., Any], *inputs: Tensor) -> Any:
            body = _on_copies_later(body, {at: inputs[at] for at in buffers}) if buffers else body
            # Saved as arguments, buffers would be checked for writes, and BatchNorm writes its own.
            learnt = [each for each in inputs if getattr(each, "requires_grad", False)]
            run = partial(checkpoint, use_reentrant=False, early_stop=stops_early)
            if self.recorder and self.recorder.is_capturing():
                again = self._drawing_alike(number, body) if number in self.starts else body
                return run(lambda *_: again(*inputs), *learnt, preserve_rng_state=False)
            before = self.recorder.random_offset() if self.recorder else 0
            outputs = run(lambda *_: body(*inputs), *learnt, preserve_rng_state=same_draws)
            if same_draws and self.recorder and self.recorder.random_offset() != before:
                self.starts[number] = before - self._first
            return outputs

        return checkpointed

    def _drawing_alike(self, number: int, body: Callable[..., Any]) -> Callable[..., Any]:
        rewinder, runs = self.rewinder, list[None]()
        assert rewinder is not None

        def run(*inputs: Tensor) -> Any:
            runs.append(None)
            with rewinder.rewound(number) if runs[1:] else rewinder.marked(number):
                return body(*inputs)

        return run


def _is_buffer(node: fx.Node) -> bool:
    value = example(node)
    held = node.op == "placeholder" and not is_argument(node)
    return held and isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and not value.requires_grad


def _on_copies_later(body: Callable[..., Any], buffers: dict[int, Tensor]) -> Callable[..., Any]:
    before, runs = copies_of(list(buffers.values())), list[None]()

    def run(*inputs: Tensor) -> Any:
        copies = dict(zip(buffers, copies_of(before), strict=True)) if runs else {}
        runs.append(None)
        return body(*(copies.get(at, each) for at, each in enumerate(inputs)))

    return run
