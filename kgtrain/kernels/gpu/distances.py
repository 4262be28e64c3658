"""Triton kernels for the L1 and modulus comparators, on (C, rows, width) inputs.

The differences stay in registers. A loop adds them into a block with three axes, which is reduced once at the end: a
reduction passes values between threads, and inside the loop it would cost more than the arithmetic.
"""

import triton
import triton.language as tl

from kgtrain.kernels.types import TINY_SQUARE

_TINY = tl.constexpr(TINY_SQUARE)


@triton.jit
def own_square(size: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's square of the scores: its chunk, its queries among `size`, and its candidates among `count`."""
    program = tl.program_id(0).to(tl.int64)
    across, down = tl.cdiv(count, BLOCK), tl.cdiv(size, BLOCK)
    i = program // across % down * BLOCK + tl.arange(0, BLOCK)
    j = program % across * BLOCK + tl.arange(0, BLOCK)
    return program // (across * down), i, j


@triton.jit
def own_side(size: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's chunk, whether it has a block of queries and not of candidates, and that block's rows.

    A distance is symmetric, so the same code gives either side's gradient, and needs no atomic additions.
    """
    program, of_queries = tl.program_id(0).to(tl.int64), tl.cdiv(size, BLOCK)
    each = of_queries + tl.cdiv(count, BLOCK)
    block = program % each
    has_queries = block < of_queries
    return program // each, has_queries, tl.where(has_queries, block, block - of_queries) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _differences(
    left: tl.tensor,
    left_inside: tl.tensor,
    right: tl.tensor,
    right_inside: tl.tensor,
    columns: tl.tensor,
    span: tl.constexpr,
) -> tl.tensor:
    """(left rows, right rows, columns), from pointers to the rows' starts."""
    inside = columns[None, :] < span
    a = tl.load(left[:, None] + columns[None, :], mask=left_inside[:, None] & inside, other=0.0)
    b = tl.load(right[:, None] + columns[None, :], mask=right_inside[:, None] & inside, other=0.0)
    return a[:, None, :] - b[None, :, :]


@triton.jit
def forward(
    queries: tl.tensor,
    candidates: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    MODULUS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk, i, j = own_square(size, count, BLOCK)
    left, right = queries + (chunk * size + i) * WIDTH, candidates + (chunk * count + j) * WIDTH
    span: tl.constexpr = WIDTH // 2 if MODULUS else WIDTH
    terms = tl.zeros([BLOCK, BLOCK, COLUMNS], tl.float32)
    for start in range(0, span, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        x = _differences(left, i < size, right, j < count, columns, span)
        if MODULUS:
            y = _differences(left + span, i < size, right + span, j < count, columns, span)
            terms += tl.sqrt(x * x + y * y)
        else:
            terms += tl.abs(x)
    cells = (chunk * size + i[:, None]) * count + j[None, :]
    tl.store(out + cells, -tl.sum(terms, axis=2), mask=(i[:, None] < size) & (j[None, :] < count))


@triton.jit
def _gradient(
    side: tl.tensor,
    other: tl.tensor,
    grads: tl.tensor,
    d_own: tl.tensor,
    rows: tl.tensor,
    counts: tl.tuple,
    strides: tl.tuple,
    WIDTH: tl.constexpr,
    MODULUS: tl.constexpr,
    OTHERS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Of some rows of one side of a chunk. `counts` and the `strides` in the scores are its own, and the other's."""
    span: tl.constexpr = WIDTH // 2 if MODULUS else WIDTH
    i, j = rows[:, None, None], tl.arange(0, OTHERS)[None, :, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    cells, inside = i * WIDTH + columns, (i < counts[0]) & (columns < span)
    side_x = tl.load(side + cells, mask=inside, other=0.0)
    side_y = tl.load(side + cells + span, mask=inside, other=0.0) if MODULUS else side_x
    pulls_x = tl.zeros([rows.shape[0], OTHERS, COLUMNS], tl.float32)
    pulls_y = tl.zeros_like(pulls_x)
    start = tl.zeros([], tl.int64)
    while start < counts[1]:
        exists = j < (counts[1] - start).to(tl.int32)
        grad = tl.load(grads + i * strides[0] + (start + j) * strides[1], mask=exists & (i < counts[0]), other=0.0)
        others = other + (start + j) * WIDTH + columns
        other_x = tl.load(others, mask=exists & (columns < span), other=0.0)
        if MODULUS:
            x, y = other_x - side_x, tl.load(others + span, mask=exists & (columns < span), other=0.0) - side_y
            scale = grad * tl.rsqrt(x * x + (y * y + _TINY))
            pulls_x += scale * x
            pulls_y += scale * y
        else:
            pulls_x += grad * ((other_x > side_x).to(tl.float32) - (other_x < side_x).to(tl.float32))
        start += OTHERS
    tl.store(d_own + cells, tl.sum(pulls_x, axis=1, keep_dims=True), mask=inside)
    if MODULUS:
        tl.store(d_own + cells + span, tl.sum(pulls_y, axis=1, keep_dims=True), mask=inside)


@triton.jit
def backward(
    queries: tl.tensor,
    d_queries: tl.tensor,
    candidates: tl.tensor,
    d_candidates: tl.tensor,
    grads: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    MODULUS: tl.constexpr,
    BLOCK: tl.constexpr,
    OTHERS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The second axis of the grid has the blocks of columns. A turn of the loop takes OTHERS rows of the other side."""
    chunk, has_queries, rows = own_side(size, count, BLOCK)
    left, right = chunk * size * WIDTH, chunk * count * WIDTH
    grads += chunk * size * count
    if has_queries:
        operands = queries + left, candidates + right, grads, d_queries + left
        _gradient(*operands, rows, (size, count), (count, 1), WIDTH, MODULUS, OTHERS, COLUMNS)
    else:
        operands = candidates + right, queries + left, grads, d_candidates + right
        _gradient(*operands, rows, (count, size), (1, count), WIDTH, MODULUS, OTHERS, COLUMNS)
