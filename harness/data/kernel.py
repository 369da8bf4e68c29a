"""A Triton kernel that gathers, augments and normalises a batch in one launch."""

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
