"""A folded stem computes what the strided convolution does."""

import lightning as L
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import harness
from harness.graphs import segment
from harness.graphs.passes import stems
from harness.internals.dynamo import Traces
from tests.graphs import habits
from tests.graphs.test_habits import train
from tests.helpers import flat, relative_error


class Kernels(TorchFunctionMode):
    """The shapes of those that are really convolved."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.conv2d:
            self.shapes.append(tuple(args[1].shape))
        return func(*args, **kwargs or {})


def convolve(*args, **options):
    return stems.conv2d(*args, **options, layout=torch.contiguous_format)


def pairs(most):
    return st.tuples(st.integers(0, most), st.integers(0, most))


@given(channels=st.integers(1, 4), stride=st.integers(2, 4), overlap=pairs(5), padding=pairs(4), room=pairs(9))
@example(channels=3, stride=2, overlap=(5, 5), padding=(3, 3), room=(9, 9))
def test_the_result_and_gradients_are_torchs(channels, stride, overlap, padding, room):
    kernel = [stride + each for each in overlap]
    size = [max(1, taps + more - 2 * edge) for taps, more, edge in zip(kernel, room, padding, strict=True)]
    shapes = (2, channels, *size), (5, channels, *kernel), (5,)
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    with Kernels() as kernels:
        ours = convolve(*operands, stride, padding)
    theirs = F.conv2d(*operands, stride, padding)
    seed = torch.randn_like(theirs)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, operands, seed)) for each in (ours, theirs)))
    assert kernels.shapes[0][1] % 8 == 0


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((4, 8, 3, 3), {"stride": 2}),
        ((4, 3, 3, 3), {"padding": "same"}),
        ((4, 3, 3, 3), {"stride": 2, "padding": "valid"}),
        ((4, 3, 3, 3), {"stride": (2, 3)}),
        ((4, 3, 1, 3), {"stride": 2}),
        ((4, 3, 3, 3), {"stride": [2], "dilation": 2}),
        ((4, 1, 3, 3), {"stride": 2, "groups": 4}),
    ],
)
def test_other_convolutions_are_left_as_they_are(kernel, options):
    images, weight = torch.randn(2, kernel[1] * options.get("groups", 1), 9, 9), nn.Parameter(torch.randn(kernel))
    with Kernels() as kernels:
        result = convolve(images, weight, **options)
    assert kernels.shapes == [kernel] and torch.equal(result, F.conv2d(images, weight, **options))


@pytest.mark.parametrize(("trained", "pixel"), [(False, 3), (True, 9)], ids=["frozen", "never read"])
def test_a_missing_pixel_spreads_no_further(trained, pixel):
    images, weight = torch.randn(1, 3, 10, 10), torch.randn(4, 3, 3, 3, requires_grad=trained)
    images[..., pixel, pixel] = torch.nan
    torch.testing.assert_close(convolve(images, weight, stride=2), F.conv2d(images, weight, stride=2), equal_nan=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("dtype", "kernel"), [(torch.bfloat16, (8, 16, 4, 4)), (torch.float32, (8, 3, 7, 7))], ids=str)
def test_a_trace_is_folded_in_half_precision_and_keeps_its_layout(graphs, layout, dtype, kernel):
    stem, images = nn.Conv2d(3, 8, 7, 2, 3).to(graphs, dtype, memory_format=layout), torch.randn(2, 3, 12, 12)
    images, kernels = images.to(graphs, dtype), Kernels()

    def backend(module, inputs):
        stems.fold_stems(module.graph)
        module.recompile()

        def run(*tensors):
            with kernels:
                return module(*tensors)

        return run

    ours, theirs = Traces(stem, backend).trace((images,), {}, compiling=True), stem(images)
    assert kernels.shapes == [kernel] and ours.stride() == theirs.stride()
    assert relative_error(flat([ours]), flat([theirs])) < 1e-2


@pytest.mark.gpu
def test_a_compiled_network_with_a_stem_trains_as_stock_lightning_does(monkeypatch):
    class Strided(habits.Plain):
        @staticmethod
        def network():
            image = nn.Linear(8, 3 * 9 * 9), nn.Unflatten(1, (3, 9, 9))
            return nn.Sequential(*image, nn.Conv2d(3, 8, 7, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 5 * 5, 2))

    folded = []
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)  # so that the kernels are tuned, as by default
    monkeypatch.setattr(segment, "fold_stems", lambda graph: folded.append(graph) or stems.fold_stems(graph))
    ours = train(harness.Trainer, Strided, "cuda", precision="16-master", loss_scale=256, compile=True)
    moves = (flat(each.state_dict()) - flat(each.start) for each in (ours, train(L.Trainer, Strided, "cuda")))
    assert relative_error(*moves) < 1e-2
    assert folded[0].find_nodes(op="call_function", target=stems.conv2d)
    assert ours.trainer.summary["replay"]["compiled"] == ["training_step"]
