"""Triton kernels for the L2 comparator, on (C, rows, width) inputs: a matrix product, with the norms on the way.

Around a library's product, the norms would cost more launches than the product itself.
"""

import triton
import triton.language as tl

from kgtrain.kernels.gpu.distances import own_side, own_square
from kgtrain.kernels.gpu.tiles import add_product, load_tile, store_tile
from kgtrain.kernels.types import TINY_SQUARE

_TINY = tl.constexpr(TINY_SQUARE)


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
        left = load_tile(queries, chunk * size + i, i < size, columns, WIDTH)
        right = load_tile(candidates, chunk * count + j, j < count, columns, WIDTH)
        products = add_product(products, left, tl.trans(right))
        left_squares += left * left
        right_squares += right * right
    squares = tl.sum(left_squares, axis=1)[:, None] + tl.sum(right_squares, axis=1)[None, :] - 2 * products
    cells = (chunk * size + i[:, None]) * count + j[None, :]
    distances = tl.sqrt_rn(tl.where(squares < _TINY, _TINY, squares))
    tl.store(out + cells, -distances, mask=(i[:, None] < size) & (j[None, :] < count))


@triton.jit
def _gradient(
    side: tl.tensor,
    other: tl.tensor,
    scores: tl.tensor,
    grads: tl.tensor,
    d_own: tl.tensor,
    i: tl.tensor,
    counts: tl.tuple,
    strides: tl.tuple,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """As `distances._gradient`. With w = gradient / distance, a row's gradient is the sum of w x (other - side)."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pulls, totals = tl.zeros([BLOCK, COLUMNS], tl.float32), tl.zeros([BLOCK, BLOCK], tl.float32)
    start = tl.zeros([], tl.int64)
    while start < counts[1]:
        j = start + tl.arange(0, BLOCK)
        start += BLOCK
        cells = i[:, None] * strides[0] + j[None, :] * strides[1]
        inside = (i[:, None] < counts[0]) & (j[None, :] < counts[1])
        distances = -tl.load(scores + cells, mask=inside, other=-1.0)
        ratios = tl.load(grads + cells, mask=inside, other=0.0) / distances
        ratios = tl.where(distances * distances > 2 * _TINY, ratios, 0.0)
        pulls = add_product(pulls, ratios, load_tile(other, j, j < counts[1], columns, WIDTH))
        totals += ratios
    pulls -= tl.sum(totals, axis=1)[:, None] * load_tile(side, i, i < counts[0], columns, WIDTH)
    store_tile(d_own, i, i < counts[0], columns, pulls, WIDTH)


@triton.jit
def backward(
    queries: tl.tensor,
    d_queries: tl.tensor,
    candidates: tl.tensor,
    d_candidates: tl.tensor,
    scores: tl.tensor,
    grads: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The second axis of the grid has the blocks of columns."""
    chunk, has_queries, rows = own_side(size, count, BLOCK)
    left, right = chunk * size * WIDTH, chunk * count * WIDTH
    scores += chunk * size * count
    grads += chunk * size * count
    if has_queries:
        operands = queries + left, candidates + right, scores, grads, d_queries + left
        _gradient(*operands, rows, (size, count), (count, 1), WIDTH, BLOCK, COLUMNS)
    else:
        operands = candidates + right, queries + left, scores, grads, d_candidates + right
        _gradient(*operands, rows, (count, size), (1, count), WIDTH, BLOCK, COLUMNS)
