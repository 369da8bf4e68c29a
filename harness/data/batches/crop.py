"""Random resized crops, as torchvision's RandomResizedCrop makes them, on the images' device."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from harness.data.batches.augment import kernels
from harness.data.batches.device import to_device

_RATIOS = (3 / 4, 4 / 3)
_TRIES = 10
_BLOCK = 512


def draw_boxes(sizes: np.ndarray, least_share: float, random: np.random.Generator) -> np.ndarray:
    """The top, left, height and width of a crop for each image's height and width."""
    count = len(sizes)
    areas = sizes.prod(axis=1, keepdims=True) * random.uniform(least_share, 1, (count, _TRIES))
    ratios = np.exp(random.uniform(math.log(_RATIOS[0]), math.log(_RATIOS[1]), (count, _TRIES)))
    tries = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2))).astype(np.int64)
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    # Where no try fits: the largest central crop whose proportions are allowed.
    largest = np.minimum(sizes, np.rint(sizes[:, ::-1] * _RATIOS[1]).astype(np.int64))
    sides = np.where(found, tries[np.arange(count), fits.argmax(axis=1)], largest)
    corners = np.where(found, random.integers(0, sizes - sides + 1), (sizes - sides) // 2)
    return np.concatenate([corners, sides], axis=1)


def crop_table(rows: np.ndarray, sizes: np.ndarray, boxes: np.ndarray) -> Tensor:
    """A line per sample: its row of pixels, the width of the image that lies there, and its box."""
    return torch.from_numpy(np.column_stack([rows, sizes[:, 1], boxes]).astype(np.int64))


def crop_with_kernel(pixels: Tensor, table: Tensor, size: tuple[int, int]) -> Tensor:
    """uint8 (count, height, width, channels). `table` is on the host."""
    channels = pixels.shape[3]
    crops = pixels.new_empty(len(table), *size, channels)
    grid = (len(table), -(-math.prod(size) * channels // _BLOCK))
    table = to_device(table, pixels.device)
    kernels().resize_crops[grid](pixels, table, crops, pixels[0].numel(), *size, channels, _BLOCK)
    return crops


def crop_with_torch(pixels: Tensor, table: Tensor, size: tuple[int, int]) -> Tensor:
    channels, pixels = pixels.shape[3], pixels.contiguous()
    first, pitch, crops = int(pixels.storage_offset()), pixels[0].numel(), []
    for row, stride, top, left, height, width in table.tolist():
        # One view, since indexing would take as long as scaling a small image.
        start, line = first + row * pitch + (top * stride + left) * channels, stride * channels
        box = pixels.as_strided((1, channels, height, width), (height * line, 1, line, channels), start)
        # Only a CPU can scale uint8, and it is several times quicker at that.
        scaled = interpolate(box if box.is_cpu else box.float(), size, mode="bilinear", antialias=True)
        crops.append(scaled if box.is_cpu else scaled.round_().to(pixels.dtype))
    return torch.cat(crops).permute(0, 2, 3, 1).contiguous()
