"""Running a traced graph's convolutions channels-last, without the code around it being able to tell."""

import torch
from torch import Tensor, fx

from harness.graphs.passes.reading import name_of, placeholders, results, tensors_of
from harness.internals.autograd import storage_id
from harness.internals.dynamo import usual_value

_CONVOLUTIONS = ("conv2d", "conv_transpose2d")
# These convert back, or depend on the layout in ways that cannot be mended.
_UNSUITED = {"as_strided", "group_norm", "instance_norm", "view_as_complex"}
# In another layout these may copy, where they gave a view.
_RESHAPES = {"contiguous", "flatten", "ravel", "reshape", "reshape_as", "unflatten", "view", "view_as"}
# Their random numbers fall in memory order.
_IN_MEMORY_ORDER = ("dropout", "alpha_dropout", "bernoulli", "rrelu", "gumbel_softmax", "_like")
_WRITING = {"iadd", "imul", "isub", "itruediv", "ipow", "setitem"}


def use_channels_last(graph: fx.Graph) -> bool:
    """Returns whether it applied."""
    nodes = list(graph.nodes)
    convolutions = [node for node in nodes if name_of(node) in _CONVOLUTIONS and _is_half_batch(node)]
    unsuited = any(name_of(node) in _UNSUITED or node.op == "get_attr" for node in nodes)
    if len(convolutions) < 2 or unsuited or _writes_through_reshape(nodes):
        return False
    for node in nodes:
        if node in convolutions:
            with graph.inserting_before(node):
                dtype = tensors_of(node)[0].dtype
                converted = [graph.call_function(_channels_last, (operand, dtype)) for operand in node.args[:2]]
            node.args = (*converted, *node.args[2:])
        elif name_of(node) in ("view", "view_as") and not any(isinstance(each, torch.dtype) for each in node.args):
            node.target = name_of(node).replace("view", "reshape")
        elif name_of(node).endswith(_IN_MEMORY_ORDER) and node.all_input_nodes:
            _restore(graph, node.all_input_nodes[0], node)
    for result in results(graph):
        _restore(graph, result, graph.output_node())
    return True


def reordered_inputs(graph: fx.Graph, inputs: list[Tensor]) -> set[int]:
    """Those that go straight to a convolution, which has to copy them into its layout."""
    return {
        at
        for at, (node, value) in enumerate(zip(placeholders(graph), inputs, strict=True))
        if any(user.target is _channels_last for user in node.users)
        and not value.is_contiguous(memory_format=torch.channels_last)
    }


def _is_half_batch(node: fx.Node) -> bool:
    (output,) = tensors_of(node)
    return output.ndim == 4 and output.itemsize == 2 and len(node.args) >= 2


def _writes_through_reshape(nodes: list[fx.Node]) -> bool:
    reshaped: set[int] = set()
    for node in nodes:
        name = name_of(node)
        sources = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
        if not sources:
            continue
        in_place = name in _WRITING or (name.endswith("_") and not name.endswith("__")) or "out" in node.kwargs
        # Functions with an `inplace` argument give back the very tensor that they were given.
        in_place |= (
            name not in _RESHAPES
            and _has_true_flag(node)
            and storage_id(sources[0]) in map(storage_id, tensors_of(node))
        )
        if in_place and (storage_id(sources[0]) in reshaped or name.endswith(_IN_MEMORY_ORDER) or "out" in node.kwargs):
            return True
        if name in _RESHAPES:
            reshaped.add(storage_id(sources[0]))
    return False


def _has_true_flag(node: fx.Node) -> bool:
    return node.kwargs.get("inplace") is True or node.args[-1] is True


def _restore(graph: fx.Graph, source: fx.Node, user: fx.Node) -> None:
    for tensor in tensors_of(source)[:1]:
        if tensor.ndim > 2:
            order = sorted(range(tensor.ndim), key=lambda at: usual_value(tensor.stride(at)), reverse=True)
            with graph.inserting_before(user):
                user.replace_input_with(source, graph.call_function(_in_order, (source, order)))


def _channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy is narrowed in the same pass, as autocast would do next."""
    if tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor
    return tensor.to(dtype, memory_format=torch.channels_last, copy=True)


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """Dense, with its dimensions in this order in memory."""
    permuted = tensor.permute(order)
    return (
        tensor
        if permuted.is_contiguous()
        else permuted.contiguous().permute([order.index(at) for at in range(len(order))])
    )
