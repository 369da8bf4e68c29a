"""A strided convolution of an image's few channels, as the equal unstrided one that tensor cores run faster.

Each stride × stride block of pixels becomes one pixel with that many times the channels, in the image and the kernel.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.nn.functional import pad, pixel_unshuffle

from harness.internals.dynamo import example

_FEW_CHANNELS = 4
# cuDNN's fast half-precision kernels need a multiple of this many channels.
_ALIGNMENT = 8
Size = int | Sequence[int]


def fold_stems(graph: fx.Graph) -> None:
    """For graphs that will be compiled, where the rearranging fuses with the cast to half precision."""
    for node in graph.find_nodes(op="call_function", target=torch.conv2d):
        output = example(node)
        if output.ndim == 4 and output.itemsize == 2:
            # The code after it may rely on the result's layout.
            layout = torch.channels_last if output.stride(1) == 1 else torch.contiguous_format
            node.target, node.kwargs = conv2d, {**node.kwargs, "layout": layout}


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    layout: torch.memory_format,
) -> Tensor:
    """Named as torch's is, since other passes know an operation by its name."""
    (block, across), kernel = _pair(stride), weight.shape[2:]
    is_stem = groups == 1 and weight.shape[1] <= _FEW_CHANNELS and 1 < block == across <= min(kernel)
    # The added taps are zeros, which spread a NaN pixel further. Where the kernel is trained, one spoils it anyway.
    trained = weight.requires_grad and torch.is_grad_enabled()
    if not (is_stem and trained) or input.ndim != 4 or isinstance(padding, str) or _pair(dilation) != (1, 1):
        return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
    images, kernels = _in_blocks(input, _pair(padding), kernel, block), _in_blocks(weight, (0, 0), kernel, block)
    return torch.conv2d(images.clone(memory_format=layout), kernels.clone(memory_format=layout), bias)


def _in_blocks(tensor: Tensor, padding: tuple[int, int], kernel: Sequence[int], block: int) -> Tensor:
    """What the kernel reads of the padded tensor, filled up with zeros to whole blocks and aligned channels."""
    margins: list[int] = []
    for axis, before, taps in zip((2, 3), padding, kernel, strict=True):
        read = (tensor.shape[axis] + 2 * before - taps) // block * block + taps
        tensor = tensor.narrow(axis, 0, min(tensor.shape[axis], read - before))
        margins = [before, read + -read % block - before - tensor.shape[axis], *margins]
    blocks = pixel_unshuffle(pad(tensor, margins), block)
    return pad(blocks, (0, 0, 0, 0, 0, -blocks.shape[1] % _ALIGNMENT))


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])
