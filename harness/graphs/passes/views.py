"""Results that are views of one tensor. A replay hands out copies, so those views are taken after it."""

from collections import Counter

from torch import Tensor, fx, nn

from harness.graphs.obstacles import NotReplayable
from harness.graphs.passes.reading import inner_results, name_of, results, tensors_of
from harness.internals.autograd import storage_id
from harness.internals.dynamo import example


def split_off_views(graph: fx.Graph) -> fx.GraphModule | None:
    """Has the graph give the viewed tensors instead. Returns what makes the former results from the new ones."""
    outputs = results(graph)
    sharing = Counter(_base(node) for node in outputs)
    if len(sharing) == len(outputs):
        return None
    kept = list(dict.fromkeys(_base(node) if sharing[_base(node)] > 1 else node for node in outputs))
    if any(outputs[at] not in kept and _computes_from(outputs[at]) for at in inner_results(graph)):
        raise NotReplayable("it hands out two views of an activation that it goes on to use")
    after = fx.Graph()
    made = {node: after.placeholder(f"result_{at}") for at, node in enumerate(kept)}

    def make(node: fx.Node) -> fx.Node:
        if node not in made:
            made[node] = after.node_copy(node, make)
            made[node].meta = {}
        return made[node]

    after.output([make(node) for node in outputs])
    graph.output_node().args = (tuple(kept),)
    return fx.GraphModule(nn.Module(), after)


def _computes_from(view: fx.Node) -> bool:
    """If so, a hook on the view that is taken afterwards would miss part of its gradient."""
    return any(user.op != "output" and (not _is_view(user) or _computes_from(user)) for user in view.users)


def _base(node: fx.Node) -> fx.Node:
    """The earliest tensor from which views alone lead to it."""
    base = node
    while _is_view(node):
        (node,) = node.all_input_nodes
        base = node if isinstance(example(node), Tensor) else base
    return base


def _is_view(node: fx.Node) -> bool:
    if len(node.all_input_nodes) != 1 or not (views := tensors_of(node)):
        return False
    (source,) = node.all_input_nodes
    viewed = {storage_id(each): each for each in tensors_of(source)}
    if example(node) is example(source) or not all(storage_id(each) in viewed for each in views):
        return False  # the first is an operation in place
    under_no_grad = any(viewed[storage_id(each)].requires_grad and each.grad_fn is None for each in views)
    return name_of(node) == "detach" or not under_no_grad
