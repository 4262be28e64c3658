"""Triton kernels for the L1 and modulus comparators, on (C, rows, width) inputs. The differences stay in registers."""

import triton
import triton.language as tl

from kgtrain.kernels.gpu.halves import sign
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
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, span, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        x = _differences(left, i < size, right, j < count, columns, span)
        if MODULUS:
            y = _differences(left + span, i < size, right + span, j < count, columns, span)
            total += tl.sum(tl.sqrt(x * x + y * y), axis=2)
        else:
            total += tl.sum(tl.abs(x), axis=2)
    cells = (chunk * size + i[:, None]) * count + j[None, :]
    tl.store(out + cells, -total, mask=(i[:, None] < size) & (j[None, :] < count))


@triton.jit
def backward(
    own: tl.tensor,
    other: tl.tensor,
    grads: tl.tensor,
    d_own: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    own_stride: tl.tensor,
    other_stride: tl.tensor,
    WIDTH: tl.constexpr,
    MODULUS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The gradient of `size` own rows a chunk, from their scores against `count` other rows."""
    program = tl.program_id(0).to(tl.int64)
    down = tl.cdiv(size, BLOCK)
    chunk = program // down
    i = program % down * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    span: tl.constexpr = WIDTH // 2 if MODULUS else WIDTH
    own_rows = (chunk * size + i) * WIDTH
    real, imaginary = tl.zeros([BLOCK, COLUMNS], tl.float32), tl.zeros([BLOCK, COLUMNS], tl.float32)
    start = tl.zeros([], tl.int64)
    while start < count:
        j = start + tl.arange(0, BLOCK)
        start += BLOCK
        right = other + (chunk * count + j) * WIDTH
        cells = chunk * size * count + i[:, None] * own_stride + j[None, :] * other_stride
        grad = tl.load(grads + cells, mask=(i[:, None] < size) & (j[None, :] < count), other=0.0)[:, :, None]
        x = _differences(own + own_rows, i < size, right, j < count, columns, span)
        if MODULUS:
            y = _differences(own + own_rows + span, i < size, right + span, j < count, columns, span)
            scale = grad * tl.rsqrt(x * x + y * y + _TINY)
            real -= tl.sum(scale * x, axis=1)
            imaginary -= tl.sum(scale * y, axis=1)
        else:
            real -= tl.sum(grad * sign(x), axis=1)
    targets = d_own + own_rows[:, None] + columns[None, :]
    inside = (i[:, None] < size) & (columns[None, :] < span)
    tl.store(targets, real, mask=inside)
    if MODULUS:
        tl.store(targets + span, imaginary, mask=inside)
