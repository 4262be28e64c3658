"""Triton helpers for tiles of several rows, which is what `tl.dot` multiplies. Cells outside a tile's bounds are 0.

A tile's rows are given by their numbers, and by `inside`, which marks those that exist.
"""

import triton
import triton.language as tl

from kgtrain.kernels.gpu.halves import add_to_tally, dropped, slope_of_power


@triton.jit
def load_tile(
    source: tl.tensor, rows: tl.tensor, inside: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    cells = source + rows[:, None] * WIDTH + columns[None, :]
    return tl.load(cells, mask=inside[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def store_tile(
    target: tl.tensor, rows: tl.tensor, inside: tl.tensor, columns: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr
) -> None:
    cells = target + rows[:, None] * WIDTH + columns[None, :]
    tl.store(cells, tile, mask=inside[:, None] & (columns < WIDTH)[None, :])


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """In fp32. By default, Triton would round the factors to TF32."""
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def take_tile(
    lookup: tl.tuple, uses: tl.tensor, inside: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, DROPOUT: tl.constexpr
) -> tl.tensor:
    """`halves.take_use` for a tile. `lookup` is the source, the positions and the dropout key."""
    source, positions, key = lookup
    tile = load_tile(source, tl.load(positions + uses, mask=inside, other=0), inside, columns, WIDTH)
    return dropped(tile, key, uses[:, None] * WIDTH + columns[None, :], DROPOUT)


@triton.jit
def give_tile(
    lookup: tl.tuple,
    penalties: tl.tensor,
    penalised_uses: tl.tensor,
    grads: tl.tensor,
    tally: tl.tensor,
    uses: tl.tensor,
    inside: tl.tensor,
    columns: tl.tensor,
    grad: tl.tensor,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
    POWER: tl.constexpr,
) -> None:
    """The backward pass of `take_tile`, with a penalty on the real values of the first `penalised_uses` uses."""
    grad = dropped(grad, lookup[2], uses[:, None] * WIDTH + columns[None, :], DROPOUT)
    if POWER > 0:
        penalised = inside & (uses < penalised_uses)
        stored = take_tile(lookup, uses, penalised, columns, WIDTH, 0)
        slopes = tl.load(penalties + uses, mask=penalised, other=0.0)[:, None] * slope_of_power(stored, POWER)
        grad += POWER * slopes
        add_to_tally(tally, tl.sum(slopes * stored))
    store_tile(grads, uses, inside, columns, grad, WIDTH)
