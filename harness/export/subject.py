"""What is exported, and the answers that the file must repeat."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from harness.data.batches.augment import Augmentation, BatchMaker, Normalisation
from harness.data.samples import Split
from harness.export.formats import Signature
from harness.modules.scores import are_probabilities, find_scores

_SAMPLES = 5


@dataclass(frozen=True)
class Subject:
    """
    Attributes:
        inputs: A batch to trace and to check with.
        reference: Gives the checkpoint's answers by the way that `predict` takes.
        notes: What a user of the file needs to know. They are saved beside it.
    """

    model: nn.Module
    signature: Signature
    inputs: Tensor
    reference: Callable[[Tensor], Any]
    notes: dict[str, Any]


class OnImages(nn.Module):
    """Takes uint8 [N, channels, height, width]. `finish` gets the network's output."""

    factor: Tensor
    offset: Tensor

    def __init__(self, network: nn.Module, affine: Tensor, finish: Callable[[Any], Any]) -> None:
        super().__init__()
        self.network, self.finish = network, finish
        self.register_buffer("factor", affine[0, :, None, None].clone())
        self.register_buffer("offset", affine[1, :, None, None].clone())

    def forward(self, images: Tensor) -> Any:
        return self.finish(self.network(images.float() * self.factor + self.offset))


def on_images(
    module: nn.Module, classes: list[str], shape: tuple[int, int, int], normalisation: Normalisation
) -> Subject:
    """`module` takes normalised images. If it gives a score for each class, the output is their probabilities."""
    affine, pictures = normalisation.affine(shape[0]), _pictures(shape)
    maker = BatchMaker(Augmentation(), affine, torch.float32, False, torch.device("cpu"))

    def outputs(images: Tensor) -> Any:
        split = Split.whole(images.permute(0, 2, 3, 1), torch.zeros(len(images), dtype=torch.int64))
        return module(maker(split.pixels, maker.augmentation.plan(split, None), 0, len(images))[0])

    with torch.no_grad():
        scores = find_scores(outputs(pictures), len(classes))
    needs_softmax = scores is not None and not are_probabilities(scores)

    def finish(output: Any) -> Any:
        if (scores := find_scores(output, len(classes))) is None:
            return output
        return (scores.softmax(dim=1) if needs_softmax else scores)[:, : len(classes)]

    signature = Signature("images", "outputs" if scores is None else "probabilities")
    notes = {
        "classes": classes,
        "input": {"name": signature.input, "dtype": "uint8", "shape": ["N", *shape]},
        "output": {"name": signature.output},
        "preparation": "Upright RGB, scaled bilinearly to cover the input's size, and cropped centrally.",
    }
    model = OnImages(module, affine, finish).eval()
    return Subject(model, signature, pictures, lambda images: finish(outputs(images)), notes)


def plain(module: nn.Module, inputs: Tensor) -> Subject:
    """The module's `forward` as it is."""
    inputs = inputs.float() if inputs.is_floating_point() else inputs
    inputs = inputs[torch.arange(_SAMPLES) % len(inputs)]
    notes = {"input": {"name": "inputs", "dtype": str(inputs.dtype)[6:], "shape": ["N", *inputs.shape[1:]]}}
    notes["output"] = {"name": "outputs"}
    return Subject(module, Signature("inputs", "outputs"), inputs, module, notes)


def _pictures(shape: tuple[int, int, int]) -> Tensor:
    """Blotches under noise. To a network, pure noise all looks alike, which would make a weak check."""
    generator = torch.Generator().manual_seed(0)
    blotches = interpolate(torch.rand(_SAMPLES, shape[0], 4, 4, generator=generator), shape[1:], mode="bilinear")
    return (224 * blotches + 32 * torch.rand(blotches.shape, generator=generator)).to(torch.uint8)
