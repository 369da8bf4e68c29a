"""Triton kernels: one gathers, augments and normalises a batch in one launch, and one makes resized crops."""

import triton
import triton.language as tl


@triton.jit
def _mirrored(position, SIDE: tl.constexpr):
    position = tl.abs(position)
    return tl.where(position >= SIDE, 2 * SIDE - 2 - position, position)


@triton.jit(do_not_specialize=["first"])
def prepare_batch(
    pixels,
    plan,
    first,
    affine,
    images,
    labels,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CUTOUT: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Makes the samples of plan[first:]. `Augmentation.plan` lists a row's columns."""
    sample = tl.program_id(0).to(tl.int64)
    row = plan + 7 * (first + sample)
    if tl.program_id(1) == 0:
        tl.store(labels + sample, tl.load(row + 1))
    size: tl.constexpr = HEIGHT * WIDTH * CHANNELS
    element = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if CHANNELS_LAST:
        channel, place = element % CHANNELS, element // CHANNELS
    else:
        channel, place = element // (HEIGHT * WIDTH), element % (HEIGHT * WIDTH)
    y, x = place // WIDTH, place % WIDTH
    source_y = _mirrored(y + tl.load(row + 2).to(tl.int32), HEIGHT)
    source_x = _mirrored(tl.where(tl.load(row + 4) != 0, WIDTH - 1 - x, x) + tl.load(row + 3).to(tl.int32), WIDTH)
    inside = element < size
    value = tl.load(pixels + tl.load(row) * size + (source_y * WIDTH + source_x) * CHANNELS + channel, inside)
    value = value.to(tl.float32) * tl.load(affine + channel, inside) + tl.load(affine + CHANNELS + channel, inside)
    if CUTOUT:
        down, across = y - tl.load(row + 5), x - tl.load(row + 6)
        value = tl.where((down >= 0) & (down < CUTOUT) & (across >= 0) & (across < CUTOUT), 0.0, value)
    tl.store(images + sample * size + element, value.to(images.dtype.element_ty), inside)


@triton.jit
def _tent(source, centre, reach, side):
    """A source pixel's weight. The tent widens as the crop shrinks, which prevents aliasing."""
    weight = tl.maximum(1.0 - tl.abs(source.to(tl.float32) + 0.5 - centre) / reach, 0.0)
    return tl.where((source >= 0) & (source < side), weight, 0.0)


@triton.jit
def resize_crops(
    pixels,
    table,
    crops,
    ROW_BYTES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Scales a box of each image bilinearly. `crop_table` lists the table's columns."""
    sample = tl.program_id(0).to(tl.int64)
    line = table + 6 * sample
    stride = tl.load(line + 1).to(tl.int32) * CHANNELS
    box = pixels + tl.load(line) * ROW_BYTES + tl.load(line + 2) * stride + tl.load(line + 3) * CHANNELS
    height, width = tl.load(line + 4).to(tl.int32), tl.load(line + 5).to(tl.int32)
    size: tl.constexpr = HEIGHT * WIDTH * CHANNELS
    element = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    channel, place, inside = element % CHANNELS, element // CHANNELS, element < size
    scale_y, scale_x = height.to(tl.float32) / HEIGHT, width.to(tl.float32) / WIDTH
    reach_y, reach_x = tl.maximum(scale_y, 1.0), tl.maximum(scale_x, 1.0)
    centre_y = ((place // WIDTH).to(tl.float32) + 0.5) * scale_y
    centre_x = ((place % WIDTH).to(tl.float32) + 0.5) * scale_x
    first_y, first_x = tl.floor(centre_y - reach_y + 0.5).to(tl.int32), tl.floor(centre_x - reach_x + 0.5).to(tl.int32)
    taps_y, taps_x = tl.ceil(2 * reach_y).to(tl.int32), tl.ceil(2 * reach_x).to(tl.int32)
    total, weights = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for down in range(taps_y):
        y = first_y + down
        weight_y = _tent(y, centre_y, reach_y, height)
        for across in range(taps_x):
            x = first_x + across
            weight = weight_y * _tent(x, centre_x, reach_x, width)
            value = tl.load(box + (y * stride + x * CHANNELS + channel), inside & (weight > 0), other=0)
            total += weight * value.to(tl.float32)
            weights += weight
    tl.store(crops + sample * size + element, (total / tl.maximum(weights, 1e-9) + 0.5).to(tl.uint8), inside)
