"""A model's graph, with nothing in it of the data, the device or the folders that it was made with."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

aten = torch.ops.aten


def program_of(model: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    """For any batch size. torch would keep the example in it, and the path of each line of code."""
    program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("N")},))
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
    return program


def traced(model: nn.Module, example: Tensor) -> fx.GraphModule:
    """It changes no tensor in place, runs on its input's device, and holds only the tensors that it reads."""
    module = program_of(model, example).run_decompositions({}).module()
    graph = module.graph
    for node in reversed(graph.nodes):
        # These assert a tensor's device, or write a buffer back.
        if not node.users and (node.kwargs.get("device") or node.target is aten.copy_.default):
            graph.erase_node(node)
        elif node.target is aten.view.default:  # another device's kernels may give other strides
            node.target = aten.reshape.default
        elif node.kwargs.get("device"):
            _follow_input(node)
    graph.eliminate_dead_code()
    copies: dict[int, Any] = {}
    read = {node.target: attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
    return fx.GraphModule({name: copies.setdefault(id(each), _alone(each)) for name, each in read.items()}, graph)


def _alone(value: Any) -> Any:
    """A view would be saved with all of the tensor that it was cut from."""
    if not isinstance(value, Tensor):
        return value
    copy = value.detach().clone(memory_format=torch.contiguous_format)
    return nn.Parameter(copy, requires_grad=False) if isinstance(value, nn.Parameter) else copy


def _follow_input(node: fx.Node) -> None:
    """An operation that names a device uses its tensor's, or else has its result moved to the input's."""
    if any(isinstance(each.meta.get("val"), Tensor) for each in node.all_input_nodes):
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "device"}
        return
    graph, inputs = node.graph, node.graph.find_nodes(op="placeholder")[0]
    with graph.inserting_before(node.next):
        empty = graph.call_function(aten.new_empty.default, (inputs, [0]), {"dtype": node.meta["val"].dtype})
        moved = graph.call_function(aten.type_as.default, (node, empty))
    node.replace_all_uses_with(moved, lambda user: user is not moved)
