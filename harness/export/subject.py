"""What is exported, and the answers that the file must repeat."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from harness.data.batches.augment import Augmentation, BatchMaker, Normalisation
from harness.data.samples import Split
from harness.modules.classifier import Classifier
from harness.modules.scores import are_answers, final_answers, find_scores

_SAMPLES = 5


@dataclass(frozen=True)
class Subject:
    """
    Attributes:
        module: The run's own, which `model` is or wraps.
        inputs: A batch to trace and to check with.
        reference: Gives the checkpoint's answers by the way that `predict` takes.
        notes: What a user of the file needs to know. They are saved in it and beside it.
        catalogued: No code of the user's is in it.
    """

    module: nn.Module
    model: nn.Module
    inputs: Tensor
    reference: Callable[[Tensor], Any]
    notes: dict[str, Any]
    catalogued: bool = False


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


def on_images(module: nn.Module, described: dict[str, Any]) -> Subject:
    """`module` takes normalised images. If it gives a score for each class, the output is the task's answer."""
    classes, shape, task = described["classes"], tuple(described["image_shape"]), described["task"]
    affine, pictures = Normalisation(described["mean"], described["std"]).affine(shape[0]), _pictures(shape)
    maker = BatchMaker(Augmentation(), affine, torch.float32, False, torch.device("cpu"))

    def outputs(images: Tensor) -> Any:
        split = Split.whole(images.permute(0, 2, 3, 1), torch.zeros(len(images), dtype=torch.int64))
        return module(maker(split.pixels, maker.augmentation.plan(split, None), 0, len(images))[0])

    with torch.no_grad():
        scores = find_scores(outputs(pictures), len(classes))
    is_final = scores is not None and not isinstance(module, Classifier) and are_answers(scores, task)

    def finish(output: Any) -> Any:
        if (scores := find_scores(output, len(classes))) is None:
            return output
        return (scores if is_final else final_answers(scores, task))[:, : len(classes)]

    output = "outputs" if scores is None else "values" if task == "regression" else "probabilities"
    notes = {key: described[key] for key in ("task", "classes", "interpolation", "mean", "std")} | {
        "input": {"name": "images", "dtype": "uint8", "shape": ["N", *shape]},
        "output": {"name": output},
        "preparation": f"Upright sRGB, scaled ({described['interpolation']}) to cover the input's size, and cropped "
        "centrally. The model then applies mean and std itself.",
    }
    notes |= {"target_scale": described["target_scale"]} if described.get("target_scale") else {}
    model = OnImages(module, affine, finish).eval()
    return Subject(module, model, pictures, lambda images: finish(outputs(images)), notes)


def plain(module: nn.Module, inputs: Tensor) -> Subject:
    """The module's `forward` as it is."""
    inputs = inputs.float() if inputs.is_floating_point() else inputs
    inputs = inputs[torch.arange(_SAMPLES) % len(inputs)]
    notes: dict[str, Any] = {
        "input": {"name": "inputs", "dtype": str(inputs.dtype)[6:], "shape": ["N", *inputs.shape[1:]]}
    }
    notes |= {"output": {"name": "outputs"}} | ({"task": module.task} if isinstance(module, Classifier) else {})
    return Subject(module, module, inputs, module, notes)


def _pictures(shape: tuple[int, ...]) -> Tensor:
    """Blotches under noise. To a network, pure noise all looks alike, which would make a weak check."""
    generator = torch.Generator().manual_seed(0)
    blotches = interpolate(torch.rand(_SAMPLES, shape[0], 4, 4, generator=generator), shape[1:], mode="bilinear")
    return (224 * blotches + 32 * torch.rand(blotches.shape, generator=generator)).to(torch.uint8)
