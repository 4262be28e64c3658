"""Triton kernels that merge repeated ids and apply Adagrad. One program has one distinct row, so none race."""

import triton
import triton.language as tl

from kgtrain.kernels.types import ADAGRAD_EPSILON

_EPSILON = tl.constexpr(ADAGRAD_EPSILON)


@triton.jit
def merge(
    ordered_ids: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    grads: tl.tensor,
    distinct: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    width: tl.tensor,
    PER_COORDINATE: tl.constexpr,
    PER_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run r of equal ids is `starts[r]:starts[r + 1]` in sorted order. Runs past the last id are empty."""
    run = tl.program_id(0).to(tl.int64)
    first, last = tl.load(starts + run), tl.load(starts + run + 1)
    tl.store(distinct + run, tl.load(ordered_ids + first, mask=first < last, other=-1))
    row_square = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        total, square = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for entry in range(first, last):
            grad = tl.load(grads + tl.load(order + entry) * width + columns, mask=inside, other=0.0)
            total += grad
            square += grad * grad
        tl.store(sums + run * width + columns, total, mask=inside)
        if PER_COORDINATE:
            tl.store(squares + run * width + columns, square, mask=inside)
        row_square += square
    if PER_ROW:
        tl.store(squares + run, tl.sum(row_square) / width)


@triton.jit
def _mean_square(row: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, mask=columns < width, other=0.0)
        total += values * values
    return tl.sum(total) / width


@triton.jit
def adagrad(
    weights: tl.tensor,
    accumulators: tl.tensor,
    ids: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    lr: tl.tensor,
    width: tl.tensor,
    PER_COORDINATE: tl.constexpr,
    SQUARED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Unless `SQUARED`, `squares` is empty and the accumulators grow by the squares of the sums."""
    entry = tl.program_id(0).to(tl.int64)
    row = tl.load(ids + entry)
    if row >= 0:
        rate = tl.load(lr)
        if not PER_COORDINATE:
            growth = tl.load(squares + entry) if SQUARED else _mean_square(sums + entry * width, width, BLOCK)
            row_total = tl.load(accumulators + row) + growth
            # Every warp reads the old value before one of them writes the new.
            tl.debug_barrier()
            tl.store(accumulators + row, row_total)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < width
            source, target = entry * width + columns, row * width + columns
            grad = tl.load(sums + source, mask=inside, other=0.0)
            if PER_COORDINATE:
                total = tl.load(accumulators + target, mask=inside, other=0.0)
                total += tl.load(squares + source, mask=inside, other=0.0) if SQUARED else grad * grad
                tl.store(accumulators + target, total, mask=inside)
                root = tl.sqrt_rn(total)
            else:
                root = tl.sqrt_rn(row_total)
            change = rate * grad / (root + _EPSILON)
            tl.store(weights + target, tl.load(weights + target, mask=inside, other=0.0) - change, mask=inside)
