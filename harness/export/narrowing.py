"""A model in half precision or in int8."""

from collections.abc import Iterable, Sequence
from operator import attrgetter, getitem
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn

aten = torch.ops.aten
# A tensor's largest value. Above, other inputs might overflow fp16; below, most of its values would lose digits.
_FP16_RANGE = (2.0**-10, 2.0**14)
# The layers with weights, and those between them that would otherwise send an image back to fp32.
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_BETWEEN = ("Add", "AveragePool", "Clip", "Concat", "GlobalAveragePool", "MaxPool", "Relu")


def halve(module: fx.GraphModule, dtype: torch.dtype, batches: Sequence[Tensor]) -> list[str]:
    """Converts a traced model in place. Returns the layers that stay in fp32, as these batches do not fit fp16 there.

    What comes before the first weights or after the last stays in fp32 too, so the inputs and outputs do not change.
    """
    ranges = _Ranges(module)
    for batch in batches if dtype == torch.float16 else ():
        ranges.run(batch)
    inner = _between_weights(module)
    wide = [node for node in inner if not all(map(ranges.fits, (node, *node.all_input_nodes)))]
    narrow = set(inner) - set(wide)
    for node in module.graph.find_nodes(op="get_attr"):
        tensor = attrgetter(node.target)(module)
        if getattr(tensor, "dtype", None) == torch.float32 and narrow.issuperset(node.users):
            owner, _, name = node.target.rpartition(".")
            half = tensor.to(dtype)
            half = nn.Parameter(half, requires_grad=False) if isinstance(tensor, nn.Parameter) else half
            setattr(module.get_submodule(owner), name, half)
    _Casts(module, narrow, dtype).run(batches[0][:2])
    module.recompile()
    layers = (list(node.meta.get("nn_module_stack", {}).values()) for node in wide)
    return list(dict.fromkeys(stack[-1][0] for stack in layers if stack))


def _between_weights(module: fx.GraphModule) -> list[fx.Node]:
    nodes = list(module.graph.nodes)
    weights = {
        node for node in nodes if node.op == "get_attr" and isinstance(attrgetter(node.target)(module), nn.Parameter)
    }
    after, before = set(weights), {user for node in weights for user in node.users}
    for node in nodes:
        after.update(node.users if node in after else ())
    for node in reversed(nodes):
        before.update(node.all_input_nodes if node in before else ())
    return [node for node in nodes if node.op == "call_function" and node in after and node in before]


class _Ranges(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.peaks: dict[fx.Node, float] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        values = list(result) if isinstance(result, tuple | list) else [result]
        if node.target is aten.scaled_dot_product_attention.default:  # ONNX spells out its scores
            (query, key, *_), _ = self.fetch_args_kwargs_from_env(node)
            values.append(query.norm(dim=-1).max() * key.norm(dim=-1).max())
        for value in values:
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
                peak = value.abs().nan_to_num(0, 0).max().item()  # a mask's infinities stay what they are
                self.peaks[node] = max(peak, self.peaks.get(node, 0))
        return result

    def fits(self, node: fx.Node) -> bool:
        """A tiny weight, such as an idle bias, does no harm unless its layer's result is tiny too."""
        peak = self.peaks.get(node, 0)
        return peak <= _FP16_RANGE[1] and (node.op == "get_attr" or not 0 < peak < _FP16_RANGE[0])


class _Casts(fx.Interpreter):
    """Runs the graph once, and adds a cast wherever an operation would get a tensor of the other width."""

    def __init__(self, module: fx.GraphModule, narrow: set[fx.Node], dtype: torch.dtype) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.narrow, self.half = narrow, dtype

    def run_node(self, node: fx.Node) -> Any:
        wanted, other = (self.half, torch.float32) if node in self.narrow else (torch.float32, self.half)
        for source in () if node.target in (getitem, aten.sym_size.int) else node.all_input_nodes:
            if getattr(self.env[source], "dtype", None) == other:
                with node.graph.inserting_before(node):
                    cast = node.graph.call_function(aten.to.dtype, (source, wanted))
                self.env[cast] = self.env[source].to(wanted)
                node.replace_input_with(source, cast)
        return super().run_node(node)


def quantize(source: Path, target: Path, batches: Iterable[Tensor]) -> None:
    """onnxruntime's static quantization. Of the batches, only each tensor's range is kept."""
    import onnx
    from onnxruntime import quantization

    graph = onnx.load(source, load_external_data=False).graph
    weighted = [at for at, node in enumerate(graph.node) if node.op_type in _WEIGHTED]
    if not weighted:
        raise ValueError("it has no convolution or matrix product to quantize")
    feeds = ({graph.input[0].name: batch.numpy()} for batch in batches)
    quantization.quantize_static(
        source,
        target,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=[*_WEIGHTED, *_BETWEEN],
        nodes_to_exclude=[node.name for node in (*graph.node[: weighted[0]], *graph.node[weighted[-1] + 1 :])],
        per_channel=True,
        weight_type=quantization.QuantType.QUInt8,  # products with signed weights saturate on processors without VNNI
        activation_type=quantization.QuantType.QUInt8,
        # The mean of the batches' ranges: one odd image would otherwise coarsen the steps for all.
        extra_options={"CalibMovingAverage": True, "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
    )
