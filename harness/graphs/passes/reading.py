"""What a traced graph does, read from its operations."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from harness.graphs.obstacles import DRAWS, WAITS, NotReplayable, source_of
from harness.internals.dynamo import RECURRENT, example, is_argument, usual_value

# Autocast narrows every floating operand of these.
PRODUCTS = {"addmm", "linear", "matmul", "multi_head_attention_forward"}
CONVOLUTIONS = {f"conv{kind}{dimensions}d" for kind in ("", "_transpose") for dimensions in (1, 2, 3)}
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FROM_LISTS = {"tensor", "as_tensor", "new_tensor"}
# They read a status from the device in order to raise, which the network may catch.
_CHECKED = {"cholesky", "eig", "eigh", "eigvals", "eigvalsh", "inv", "inverse", "lu_factor", "pinv", "solve", "svd"}
_RANDOM = (
    "rand",
    "bernoulli",
    "normal",
    "uniform",
    "multinomial",
    "dropout",
    "exponential",
    "poisson",
    "sample",
    "gamma",
)


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    """Those of tensors."""
    return [node for node in graph.nodes if node.op == "placeholder" and not isinstance(example(node), torch.SymInt)]


def results(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def leaves(value: Any) -> list[Any]:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else None
    return [value] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in leaves(example(node)) if isinstance(leaf, Tensor)]


def state_inputs(graph: fx.Graph, inputs: list[Any]) -> list[int]:
    """Parameters, buffers and other tensors that outlive a call, and so can be read where they are."""
    pairs = enumerate(zip(placeholders(graph), inputs, strict=True))
    return [index for index, (node, value) in pairs if isinstance(value, nn.Parameter) or not is_argument(node)]


def narrowed_inputs(graph: fx.Graph, inputs: list[Any], dtype: torch.dtype) -> list[int]:
    """Those whose one use is to be narrowed by autocast. A half copy of those gives the same result."""

    def narrows(user: fx.Node) -> bool:
        return name_of(user) in PRODUCTS | CONVOLUTIONS and tensors_of(user)[0].dtype == dtype

    return [
        index
        for index, (node, value) in enumerate(zip(placeholders(graph), inputs, strict=True))
        if isinstance(value, Tensor) and value.dtype == torch.float32 and len(node.users) == 1
        if narrows(next(iter(node.users)))
    ]


def drop_passed_inputs(graph: fx.Graph) -> dict[int, int]:
    """Takes out the results that are inputs, as after `self.count += 1`. Maps their positions to the inputs'."""
    given = {id(example(node)): at for at, node in enumerate(placeholders(graph)) if not example(node).requires_grad}
    outputs = results(graph)
    passed = {at: given[id(example(node))] for at, node in enumerate(outputs) if id(example(node)) in given}
    graph.output_node().args = (tuple(node for at, node in enumerate(outputs) if at not in passed),)
    return passed


def check_replayable(module: fx.GraphModule, inputs: list[Any], device: torch.device) -> None:
    """Raises if a replay would freeze something that changes from call to call."""
    tensors = [each for each in inputs if not isinstance(each, torch.SymInt | int)]
    for node, value in zip(placeholders(module.graph), tensors, strict=True):
        plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested
        if not plain or value.device != device or "random_value" in str(node.target):
            source = next(filter(None, map(source_of, node.users)), None)
            other = "it takes a value from the host on each call, or a tensor that is not dense"
            raise NotReplayable(DRAWS if "random_value" in str(node.target) else other, source)
    for node in _every_node(module, module.graph):
        values = leaves(example(node))
        sizes = [size for tensor in tensors_of(node) for size in tensor.shape]
        if any(usual_value(each) is None for each in (*values, *sizes) if isinstance(each, _SYMBOLS)):
            raise NotReplayable(WAITS, source_of(node))
        if name_of(node).removeprefix("linalg_") in _CHECKED:
            raise NotReplayable(WAITS, source_of(node))
        if _on_host(node, device):
            if not all(_on_host(source, device) for source in node.all_input_nodes if tensors_of(source)):
                raise NotReplayable(WAITS, source_of(node))
            if any(word in name_of(node) for word in _RANDOM):
                raise NotReplayable("it draws random numbers on the CPU", source_of(node))
        if node.target in RECURRENT and device.type == "cuda" and node.args[5] and node.args[6] is True:
            raise NotReplayable(
                "cuDNN draws a recurrent layer's dropout where it cannot be drawn again", source_of(node)
            )


def _every_node(module: fx.GraphModule, graph: fx.Graph) -> Iterator[fx.Node]:
    """With those of the module's subgraphs."""
    parts = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule) and part is not module)
    return (node for each in (graph, *parts) for node in each.nodes)


def _on_host(node: fx.Node, device: torch.device) -> bool:
    return any(tensor.device != device for tensor in tensors_of(node))


def inner_results(graph: fx.Graph) -> list[int]:
    """The results from which others are computed. After a replay, autograd does not know that."""
    wanted = {node for node in results(graph) if any(tensor.requires_grad for tensor in tensors_of(node))}
    upstream: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in wanted or node in upstream:
            upstream.update(node.all_input_nodes)
    return [at for at, node in enumerate(results(graph)) if node in wanted and node in upstream]


def keep_uploads(module: fx.GraphModule, graph: fx.Graph, device: torch.device) -> bool:
    """Has each constant that the graph copies from the host be copied once, as a capture cannot. True if it has any."""
    found = False
    for node in _every_node(module, graph):
        sources = [source for source in node.all_input_nodes if tensors_of(source)]
        moves = name_of(node) in ("to", "cuda", "type_as") and _on_host(sources[0], device)
        if (moves or (name_of(node) in _FROM_LISTS and not sources)) and not _on_host(node, device):
            method = node.target if callable(node.target) else getattr(Tensor, node.target)
            node.op, node.target, found = "call_function", _once(method), True
    for part in module.children() if found else ():
        getattr(part, "recompile", lambda: None)()
    return found


def _once(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    kept: dict[Any, Tensor] = {}

    def upload(*args: Any, **kwargs: Any) -> Tensor:
        key = tuple(map(_content, leaves((args, kwargs))))  # it may follow from the sizes
        if key not in kept:
            kept[key] = function(*args, **kwargs)
        return kept[key].clone()

    return upload


def _content(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (
        (value.shape, value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        if value.is_cpu
        else None
    )
