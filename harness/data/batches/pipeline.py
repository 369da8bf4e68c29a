"""Training batches with more than flips, shifts and cutout.

The order is crop, flip and shift, colour jitter, the user's transform, normalisation, cutout, and mixing.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from harness.data.batches.augment import BatchMaker, cut_out
from harness.data.batches.device import to_device
from harness.data.batches.transforms import (
    Mix,
    Transform,
    blend_weights,
    crop_table,
    crop_with_kernel,
    crop_with_torch,
    draw_boxes,
    draw_jitter,
    jitter,
)
from harness.optim.tables import attempt


class Pipeline:
    """Adds to what `maker` does. Its choices are drawn on the host, so they are the same on every device."""

    def __init__(self, maker: BatchMaker, size: tuple[int, int], classes: int) -> None:
        self.maker, self.size, self.classes = maker, size, classes
        self.options = options = maker.augmentation
        self.transform = None if options.transform is None else Transform(options.transform)
        self._unit_maker = None
        if options.color_jitter or self.transform:  # these take pixels in 0..1
            unit = torch.tensor([[1 / 255], [0.0]]).repeat(1, maker.affine.shape[1])
            self._unit_maker = BatchMaker(replace(options, cutout=0), unit, torch.float32, False, maker.affine.device)
            self._unit_maker.targets = maker.targets
        self._outputs: dict[tuple, tuple[Tensor, Tensor]] = {}

    def crop(self, pixels: Tensor, rows: np.ndarray, sizes: np.ndarray, random: np.random.Generator) -> Tensor:
        table = crop_table(rows, sizes, draw_boxes(sizes, self.options.random_crop, random))
        crops = attempt(pixels.device, crop_with_kernel, pixels, table, self.size) if self.maker.has_kernel else None
        return crop_with_torch(pixels, table, self.size) if crops is None else crops

    def __call__(
        self, pixels: Tensor, plan: Tensor, first: int, count: int, random: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        options, maker = self.options, self.maker
        images, labels = (self._unit_maker or maker)(pixels, plan, first, count)
        if options.color_jitter:
            weights = blend_weights(*draw_jitter(count, options.color_jitter, random))
            images = jitter(images, to_device(weights, images.device))
        if self.transform:
            images, labels = self.transform(images, labels, int(random.integers(2**32)))
        if self._unit_maker:
            factor, offset = maker.affine[:, :, None, None]
            normalised = torch.empty_like(images, dtype=maker.dtype, memory_format=maker.layout)
            images = torch.addcmul(offset, images, 255 * factor, out=normalised)
            cut_out(images.permute(0, 2, 3, 1), plan[first : first + count], options.cutout)
        if options.mixes:
            images, labels = Mix.draw(options.mixup, options.cutmix, self.size, random)(images, labels, self.classes)
        return self._in_place(images, labels) if maker.in_place else (images, labels)

    def _in_place(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self._outputs.setdefault((labels.shape, labels.dtype), (images, labels))
        for output, value in zip(outputs, (images, labels), strict=True):
            if output is not value:
                output.copy_(value)
        return outputs
