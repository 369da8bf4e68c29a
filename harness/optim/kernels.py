"""Triton kernels that each serve many tensors in one launch.

A program handles one chunk of one tensor. `chunks` holds a row per program: the tensor's number, the chunk's
offset and the elements left from there, all 64-bit. Every list of tensors arrives as a table of addresses.
Each kernel treats whole chunks apart from tails, because only a mask known to be full allows 16-byte loads.
"""

import triton
import triton.language as tl


@triton.jit
def write_addresses(table, addresses, COUNT: tl.constexpr):
    for index in tl.static_range(COUNT):
        tl.store(table + index, addresses[index])


@triton.jit
def _locate(chunks):
    row = chunks + 3 * tl.program_id(0).to(tl.int64)
    return tl.load(row), tl.load(row + 1), tl.load(row + 2)


@triton.jit
def _at(table, tensor, start, DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    base = tl.load(table + tensor).to(tl.pointer_type(DTYPE)) + start
    if ALIGNED:
        base = tl.multiple_of(base, 16)
    return base + tl.arange(0, BLOCK)


@triton.jit
def _squares(source, mask, inverse):
    value = tl.load(source, mask, other=0.0).to(tl.float32) * inverse
    return tl.sum(tl.where(tl.abs(value) == float("inf"), float("nan"), value * value))


@triton.jit
def sum_squares(chunks, tensors, sums, divisor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    tensor, start, left = _locate(chunks)
    source = _at(tensors, tensor, start, DTYPE, ALIGNED, BLOCK)
    inverse = 1.0 if divisor is None else 1.0 / tl.load(divisor)
    if left >= BLOCK:
        total = _squares(source, tl.arange(0, BLOCK) < BLOCK, inverse)
    else:
        total = _squares(source, tl.arange(0, BLOCK) < left, inverse)
    tl.store(sums + tl.program_id(0), total)


@triton.jit
def _followed(master, weight):
    """The master, unless someone has since put another value in the weight."""
    return tl.where(master.to(weight.dtype) == weight, master, weight.to(tl.float32))


@triton.jit
def _follow(weight_at, master_at, mask):
    tl.store(master_at, _followed(tl.load(master_at, mask), tl.load(weight_at, mask)), mask)


@triton.jit
def follow_weights(chunks, weights, masters, DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    tensor, start, left = _locate(chunks)
    weight_at = _at(weights, tensor, start, DTYPE, ALIGNED, BLOCK)
    master_at = _at(masters, tensor, start, tl.float32, ALIGNED, BLOCK)
    if left >= BLOCK:
        _follow(weight_at, master_at, tl.arange(0, BLOCK) < BLOCK)
    else:
        _follow(weight_at, master_at, tl.arange(0, BLOCK) < left)


@triton.jit
def _convert(target_at, source_at, mask, DTYPE: tl.constexpr, ADDS: tl.constexpr):
    values = tl.load(source_at, mask).to(DTYPE)
    if ADDS:
        values += tl.load(target_at, mask)
    tl.store(target_at, values, mask)


@triton.jit
def convert(
    chunks,
    targets,
    sources,
    DTYPE: tl.constexpr,
    SOURCE: tl.constexpr,
    ADDS: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tensor, start, left = _locate(chunks)
    target_at = _at(targets, tensor, start, DTYPE, ALIGNED, BLOCK)
    source_at = _at(sources, tensor, start, SOURCE, ALIGNED, BLOCK)
    if left >= BLOCK:
        _convert(target_at, source_at, tl.arange(0, BLOCK) < BLOCK, DTYPE, ADDS)
    else:
        _convert(target_at, source_at, tl.arange(0, BLOCK) < left, DTYPE, ADDS)


@triton.jit
def keep_finite(chunks, tensors, backups, DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    tensor, start, left = _locate(chunks)
    mask = tl.arange(0, BLOCK) < left
    value_at = _at(tensors, tensor, start, DTYPE, ALIGNED, BLOCK)
    backup_at = _at(backups, tensor, start, DTYPE, ALIGNED, BLOCK)
    value = tl.load(value_at, mask)
    value = tl.where(tl.abs(value.to(tl.float32)) < float("inf"), value, tl.load(backup_at, mask))
    tl.store(value_at, value, mask)
    tl.store(backup_at, value, mask)


@triton.jit
def advance_steps(steps, corrections, skip, LOG_BETA1: tl.float64, LOG_BETA2: tl.float64):
    """Counts a step for each tensor and works out its bias corrections, in fp64 since 1 - beta^t cancels."""
    tensor = tl.program_id(0)
    step_at = tl.load(steps + tensor).to(tl.pointer_type(tl.float32))
    step = tl.load(step_at) + (1.0 if skip is None else (tl.load(skip) == 0).to(tl.float32))
    tl.store(step_at, step)
    tl.store(corrections + 2 * tensor, (1.0 - tl.exp(step.to(tl.float64) * LOG_BETA1)).to(tl.float32))
    tl.store(corrections + 2 * tensor + 1, (1.0 - tl.exp(step.to(tl.float64) * LOG_BETA2)).to(tl.float32))


@triton.jit
def _decayed(weight, decay):
    """A weight that is infinite, as in a mask, stays so."""
    return tl.where(tl.abs(weight) == float("inf"), 0.0, decay * weight)


@triton.jit
def _adam(weight, grad, mean_at, variance_at, mask, lr, decay, numbers, corrections, DECOUPLED: tl.constexpr):
    beta1, rest1, beta2, rest2, eps = numbers
    if not DECOUPLED:
        grad += _decayed(weight, decay)
    mean = beta1 * tl.load(mean_at, mask) + rest1 * grad
    variance = beta2 * tl.load(variance_at, mask) + rest2 * grad * grad
    tl.store(mean_at, mean, mask)
    tl.store(variance_at, variance, mask)
    direction = mean * (1.0 / tl.load(corrections)) / (tl.sqrt(variance * (1.0 / tl.load(corrections + 1))) + eps)
    if DECOUPLED:
        direction += _decayed(weight, decay)
    return weight - lr * direction


@triton.jit
def _sgd(weight, grad, velocity_at, mask, lr, decay, momentum, MOMENTUM: tl.constexpr, NESTEROV: tl.constexpr):
    grad += _decayed(weight, decay)
    if MOMENTUM:
        velocity = momentum * tl.load(velocity_at, mask) + grad
        tl.store(velocity_at, velocity, mask)
        grad = grad + momentum * velocity if NESTEROV else velocity
    return weight - lr * grad


@triton.jit
def _update_chunk(
    at,
    mask,
    lr,
    decay,
    numbers,
    corrections,
    divisor,
    RULE: tl.constexpr,
    MASTERS: tl.constexpr,
    FOLLOW: tl.constexpr,
    WRITE_BACK: tl.constexpr,
):
    weight_at, grad_at, master_at, first_at, second_at = at
    grad = tl.load(grad_at, mask).to(tl.float32)
    if divisor is not None:
        grad *= 1.0 / tl.load(divisor)
        if WRITE_BACK:
            tl.store(grad_at, grad.to(grad_at.dtype.element_ty), mask)
    weight = tl.load(master_at if MASTERS else weight_at, mask).to(tl.float32)
    if FOLLOW:
        weight = _followed(weight, tl.load(weight_at, mask))
    if RULE == "adam" or RULE == "adamw":
        weight = _adam(weight, grad, first_at, second_at, mask, lr, decay, numbers, corrections, RULE == "adamw")
    else:
        weight = _sgd(weight, grad, first_at, mask, lr, decay, numbers[0], RULE != "sgd", RULE == "nesterov")
    if MASTERS:
        tl.store(master_at, weight, mask)
    tl.store(weight_at, weight.to(weight_at.dtype.element_ty), mask)


@triton.jit
def update(
    chunks,
    weights,
    grads,
    masters,
    firsts,
    seconds,
    corrections,
    lr_at,
    lr,
    decay,
    numbers,
    divisor,
    skip,
    RULE: tl.constexpr,
    DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    MASTERS: tl.constexpr,
    FOLLOW: tl.constexpr,
    WRITE_BACK: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Unscales, updates the fp32 moments and masters, and writes the weights. Tables that RULE lacks go unread."""
    tensor, start, left = _locate(chunks)
    if skip is not None:  # noqa: SIM102 - settled at compile time, unlike the inner test
        if tl.load(skip) != 0:
            return
    if lr_at is not None:
        lr = tl.load(lr_at).to(tl.float32)
    if corrections is not None:
        corrections += 2 * tensor
    at = (
        _at(weights, tensor, start, DTYPE, ALIGNED, BLOCK),
        _at(grads, tensor, start, GRAD_DTYPE, ALIGNED, BLOCK),
        _at(masters, tensor, start, tl.float32, ALIGNED, BLOCK),
        _at(firsts, tensor, start, tl.float32, ALIGNED, BLOCK),
        _at(seconds, tensor, start, tl.float32, ALIGNED, BLOCK),
    )
    if left >= BLOCK:
        _update_chunk(
            at, tl.arange(0, BLOCK) < BLOCK, lr, decay, numbers, corrections, divisor, RULE, MASTERS, FOLLOW, WRITE_BACK
        )
    else:
        _update_chunk(
            at, tl.arange(0, BLOCK) < left, lr, decay, numbers, corrections, divisor, RULE, MASTERS, FOLLOW, WRITE_BACK
        )
