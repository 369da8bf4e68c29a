"""Compiling a traced graph so that a block which it repeats is compiled once."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from harness.graphs.passes.reading import CONVOLUTIONS, PRODUCTS, name_of, placeholders, results, tensors_of
from harness.graphs.passes.recomputation import is_region
from harness.internals.dynamo import RECURRENT, compile_graph

_LEAST_REPEATS = 4
Compiled = dict[str, Callable[..., Any]]
# A function, and the nodes whose values it takes and gives.
Step = tuple[Callable[..., Any], list[fx.Node], list[fx.Node]]


def compile_blocks(module: fx.GraphModule, known: Compiled) -> Callable[..., Any]:
    """`known` holds the regions compiled so far, by their code."""
    graph = module.graph
    checkpoints = {node: node.args[0] for node in graph.nodes if is_region(node)}
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    nodes = [node for node in nodes if node not in checkpoints.values()]
    # Other subgraphs and changes of mode cannot be cut through.
    if any(node.op == "get_attr" or name_of(node).startswith(("_enter", "_set_")) for node in nodes):
        return module.forward if checkpoints else compile_graph(module)
    cuts, regions = _cuts(graph), list[list[fx.Node]]([[]])
    for node in nodes:
        alone = node in checkpoints or node.target in RECURRENT  # Inductor would unroll what cuDNN does at once
        regions += [[]] if alone else []
        regions[-1].append(node)
        regions += [[]] if alone or node in cuts else []
    steps = [
        _compile_checkpoint(module, each[0], known) if each[0] in checkpoints else _compile_region(each, known)
        for each in regions
        if each
    ]
    first, last = placeholders(graph), results(graph)

    def run(*inputs: Any) -> tuple:
        values = dict(zip(first, inputs, strict=True))
        for function, takes, gives in steps:
            values.update(zip(gives, function(*map(values.__getitem__, takes)), strict=True))
        return tuple(map(values.__getitem__, last))

    return run


def _cuts(graph: fx.Graph) -> set[fx.Node]:
    """Each repeated block's last product. What follows it fuses with the next block, so it goes with that."""
    calls: dict[tuple, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        for key, (_, kind) in node.meta.get("nn_module_stack", {}).items() if node.op != "placeholder" else ():
            calls[key, kind].append(node)
    alike: dict[tuple, list[fx.Node]] = defaultdict(list)
    for nodes in calls.values():
        names = Counter(map(name_of, nodes))
        # Inductor chooses convolutions' layout for a whole graph, and would convert at each cut.
        if sum(names[name] for name in PRODUCTS) >= 2 and not names.keys() & CONVOLUTIONS:
            outline = tuple((name_of(node), *(tensor.shape for tensor in tensors_of(node))) for node in nodes)
            alike[outline].append(next(node for node in reversed(nodes) if name_of(node) in PRODUCTS))
    repeated = [outline for outline, ends in alike.items() if len(ends) >= _LEAST_REPEATS]
    return set(alike[max(repeated, key=len)]) if repeated else set()


def _compile_checkpoint(module: fx.GraphModule, node: Any, known: Compiled) -> Step:
    body = compile_blocks(getattr(module, node.args[0].target), known)
    return lambda *inputs: [node.target(body, *inputs)], list(node.args[1:]), [node]


def _compile_region(nodes: list[fx.Node], known: Compiled) -> Step:
    inside = set(nodes)
    takes = list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside))
    gives = [node for node in nodes if not node.users.keys() <= inside]
    graph = fx.Graph()
    copies = {source: graph.placeholder(f"input_{number}") for number, source in enumerate(takes)}
    for number, node in enumerate(nodes):
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"value_{number}")
    graph.output(tuple(copies[node] for node in gives))
    region = fx.GraphModule(nn.Module(), graph)
    key = f"{region.code}{[id(node.target) for node in nodes if callable(node.target)]}"
    if key not in known:
        plain = all(node.target in (operator.getitem, *RECURRENT) for node in nodes)
        known[key] = region.forward if plain else compile_graph(region)
    return known[key], takes, gives
