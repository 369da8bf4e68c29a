"""Answering `autograd.grad` and `backward(inputs=...)` about tensors that a replayed call hides from autograd."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from harness.graphs.delivery import nodes_behind


class Query:
    """A backward pass for chosen tensors only. Calls leave here what they add to the gradients of those."""

    def __init__(self, asked: Sequence[Any], accumulates: bool) -> None:
        self.accumulates = accumulates
        self.places = list(map(place_of, asked))
        self.added: dict[Any, Tensor] = {}

    def add(self, place: Any, gradient: Tensor) -> None:
        self.added[place] = self.added[place] + gradient if place in self.added else gradient


def place_of(asked: Any) -> Any:
    """A weight's id, or else a node with the number of its output. `asked` is a tensor or an edge of the graph."""
    if isinstance(asked, Tensor):
        return (asked.grad_fn, asked.output_nr) if asked.grad_fn else id(asked)
    return id(asked.node.variable) if hasattr(asked.node, "variable") else (asked.node, asked.output_nr)


def answer_queries(
    run: Callable[..., Any], outputs: Any, seeds: Any, retain: bool, twice: bool, asked: Any, *rest: Any, **named: Any
) -> Any:
    """Goes around autograd's engine. A call runs in such a pass only if its anchor is asked for too."""
    if not any(type(each) is nn.Parameter or not isinstance(each, Tensor) or each.grad_fn for each in asked):
        return run(outputs, seeds, retain, twice, asked, *rest, **named)
    query = Query(asked, named["accumulate_grad"])
    calls = [node.call for node in nodes_behind(outputs) if hasattr(node, "call") and node.call.hides(node, query)]
    if not calls:
        return run(outputs, seeds, retain, twice, asked, *rest, **named)
    for call in calls:
        call.query = query
    try:
        anchors = dict.fromkeys(call.anchor for call in calls)
        found = run(outputs, seeds, retain, twice, (*asked, *anchors), True, accumulate_grad=query.accumulates)
    finally:
        for call in calls:
            call.query = None
    if query.accumulates:
        return None
    for place, gradient in dict(zip(query.places, found, strict=False)).items():
        if gradient is not None:
            query.add(place, gradient)
    if not (named.get("allow_unreachable") or (rest and rest[0]) or query.added.keys() >= set(query.places)):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. "
            "Set allow_unused=True if this is the desired behavior."
        )
    return tuple(map(query.added.get, query.places))
