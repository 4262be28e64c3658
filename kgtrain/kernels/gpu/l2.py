"""Triton kernels for the L2 comparator, on (C, rows, width) inputs: a matrix product, with the norms on the way.

Around a library's product, the norms would cost more launches than the product itself.
"""

import triton
import triton.language as tl

from kgtrain.kernels.gpu.distances import own_square
from kgtrain.kernels.types import TINY_SQUARE

_TINY = tl.constexpr(TINY_SQUARE)


@triton.jit
def _tile(rows: tl.tensor, starts: tl.tensor, inside: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    cells = rows + starts[:, None] * WIDTH + columns[None, :]
    return tl.load(cells, mask=inside[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def forward(
    queries: tl.tensor,
    candidates: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk, i, j = own_square(size, count, BLOCK)
    products = tl.zeros([BLOCK, BLOCK], tl.float32)
    left_squares, right_squares = tl.zeros([BLOCK, COLUMNS], tl.float32), tl.zeros([BLOCK, COLUMNS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        left = _tile(queries, chunk * size + i, i < size, columns, WIDTH)
        right = _tile(candidates, chunk * count + j, j < count, columns, WIDTH)
        products = tl.dot(left, tl.trans(right), products, input_precision="ieee")
        left_squares += left * left
        right_squares += right * right
    squares = tl.sum(left_squares, axis=1)[:, None] + tl.sum(right_squares, axis=1)[None, :] - 2 * products
    cells = (chunk * size + i[:, None]) * count + j[None, :]
    distances = tl.sqrt_rn(tl.where(squares < _TINY, _TINY, squares))
    tl.store(out + cells, -distances, mask=(i[:, None] < size) & (j[None, :] < count))


@triton.jit
def backward(
    own: tl.tensor,
    other: tl.tensor,
    scores: tl.tensor,
    grads: tl.tensor,
    d_own: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    own_stride: tl.tensor,
    other_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """As `distances.backward`. With w = gradient / distance, a row's gradient is the sum of w x (other - own)."""
    program = tl.program_id(0).to(tl.int64)
    down = tl.cdiv(size, BLOCK)
    chunk = program // down
    i = program % down * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pulls, totals = tl.zeros([BLOCK, COLUMNS], tl.float32), tl.zeros([BLOCK, BLOCK], tl.float32)
    start = tl.zeros([], tl.int64)
    while start < count:
        j = start + tl.arange(0, BLOCK)
        start += BLOCK
        cells = chunk * size * count + i[:, None] * own_stride + j[None, :] * other_stride
        inside = (i[:, None] < size) & (j[None, :] < count)
        distances = -tl.load(scores + cells, mask=inside, other=-1.0)
        ratios = tl.load(grads + cells, mask=inside, other=0.0) / distances
        ratios = tl.where(distances * distances > 2 * _TINY, ratios, 0.0)
        pulls = tl.dot(
            ratios, _tile(other, chunk * count + j, j < count, columns, WIDTH), pulls, input_precision="ieee"
        )
        totals += ratios
    pulls -= tl.sum(totals, axis=1)[:, None] * _tile(own, chunk * size + i, i < size, columns, WIDTH)
    targets = d_own + (chunk * size + i)[:, None] * WIDTH + columns[None, :]
    tl.store(targets, pulls, mask=(i < size)[:, None] & (columns < WIDTH)[None, :])
