"""A trace for changing shapes takes sizes, and may give some. Those are set apart, so that the rest sees tensors."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from harness.graphs.passes.reading import results
from harness.internals.dynamo import example, formula

Sizes = tuple[int, ...]
_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def take_sizes_first(graph: fx.Graph) -> list[int]:
    """Returns where among the inputs they were."""
    given = list(graph.find_nodes(op="placeholder"))
    places = [at for at, node in enumerate(given) if isinstance(example(node), torch.SymInt)]
    first_tensor = next((node for node in given if isinstance(example(node), Tensor)), None)
    for at in places if first_tensor else ():
        first_tensor.prepend(given[at])  # type: ignore[union-attr]
    return places


def split_off_sizes(graph: fx.Graph) -> Callable[[Sizes], dict[int, Any]] | None:
    """Takes the results that are numbers out. Returns what computes them, by their positions."""
    outputs = results(graph)
    numbers = {at: example(node) for at, node in enumerate(outputs) if type(example(node)) in _PLAIN}
    if not numbers:
        return None
    graph.output_node().args = (tuple(node for at, node in enumerate(outputs) if at not in numbers),)
    given = (example(node) for node in graph.nodes if node.op == "placeholder")
    symbols = [formula(each) for each in given if isinstance(each, torch.SymInt)]
    formulas = {at: (_PLAIN[type(each)], formula(each)) for at, each in numbers.items()}

    @cache
    def compute(sizes: Sizes) -> dict[int, Any]:
        known = {symbol: size for symbol, size in zip(symbols, sizes, strict=True) if symbol.is_Symbol}
        return {at: kind(each.subs(known)) for at, (kind, each) in formulas.items()}

    return compute
