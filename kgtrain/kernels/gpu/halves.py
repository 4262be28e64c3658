"""Triton helpers for looked-up rows. Any row is handled as two halves, since those of complex numbers go together.

`columns` counts from the start of a half. Of an odd width, the second half is the shorter.
"""

import triton
import triton.language as tl

from kgtrain.kernels.hashing import WORD_MULTIPLIER

# Programs add their losses to this many cells, so that few wait for one another.
TALLY_CELLS = 1024
_TALLY_CELLS, _MULTIPLIER = tl.constexpr(TALLY_CELLS), tl.constexpr(WORD_MULTIPLIER)


@triton.jit
def add_to_tally(tally: tl.tensor, value: tl.tensor) -> None:
    """The order of these additions varies, but no gradient depends on them."""
    tl.atomic_add(tally + tl.program_id(0) % _TALLY_CELLS, value.to(tl.float64), sem="relaxed")


@triton.jit
def load_halves(rows: tl.tensor, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    HALF: tl.constexpr = (WIDTH + 1) // 2
    cells = rows + row.to(tl.int64) * WIDTH + columns
    return tl.load(cells, mask=columns < HALF, other=0.0), tl.load(cells + HALF, mask=columns < WIDTH - HALF, other=0.0)


@triton.jit
def store_halves(
    rows: tl.tensor, row: tl.tensor, columns: tl.tensor, x: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr
) -> None:
    HALF: tl.constexpr = (WIDTH + 1) // 2
    cells = rows + row.to(tl.int64) * WIDTH + columns
    tl.store(cells, x, mask=columns < HALF)
    tl.store(cells + HALF, y, mask=columns < WIDTH - HALF)


@triton.jit
def dropped(values: tl.tensor, key: tl.tensor, positions: tl.tensor, DROPOUT: tl.constexpr) -> tl.tensor:
    """With the mask of `hashing.dropout_scales`. `DROPOUT` is that function's threshold."""
    if DROPOUT > 0:
        bits = tl.load(key)
        x = (positions + bits).to(tl.uint32)
        x = ((x >> 16) ^ x) * _MULTIPLIER + (bits >> 32).to(tl.uint32)
        x = ((x >> 16) ^ x) * _MULTIPLIER
        values *= tl.where(((x >> 16) ^ x).to(tl.int64) >= DROPOUT, 4294967296 / (4294967296 - DROPOUT), 0.0)
    return values


@triton.jit
def dropped_halves(
    x: tl.tensor,
    y: tl.tensor,
    key: tl.tensor,
    use: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
) -> tl.tensor:
    positions = use.to(tl.int64) * WIDTH + columns
    return dropped(x, key, positions, DROPOUT), dropped(y, key, positions + (WIDTH + 1) // 2, DROPOUT)


@triton.jit
def sign(values: tl.tensor) -> tl.tensor:
    return (values > 0).to(tl.float32) - (values < 0).to(tl.float32)


@triton.jit
def slope_of_power(values: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    """Of abs(x) ** POWER / POWER."""
    if POWER == 3:
        slope = values * tl.abs(values)
    elif POWER == 2:
        slope = values
    else:
        slope = sign(values) * tl.exp((POWER - 1) * tl.log(tl.where(values == 0, 1.0, tl.abs(values))))
    return slope


@triton.jit
def take_use(
    source: tl.tensor,
    positions: tl.tensor,
    key: tl.tensor,
    use: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
) -> tl.tensor:
    x, y = load_halves(source, tl.load(positions + use), columns, WIDTH)
    return dropped_halves(x, y, key, use, columns, WIDTH, DROPOUT)


@triton.jit
def use_gradient(
    source: tl.tensor,
    positions: tl.tensor,
    key: tl.tensor,
    penalties: tl.tensor,
    use: tl.tensor,
    columns: tl.tensor,
    dx: tl.tensor,
    dy: tl.tensor,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
    POWER: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> tl.tensor:
    """From the gradient of what `take_use` gave: that of the stored row with its penalty, and each column's penalty."""
    dx, dy = dropped_halves(dx, dy, key, use, columns, WIDTH, DROPOUT)
    costs = tl.zeros_like(dx)
    if POWER > 0:
        x, y = load_halves(source, tl.load(positions + use), columns, WIDTH)
        weight = tl.load(penalties + use)
        if COMPLEX:
            modulus = tl.sqrt(x * x + y * y)
            slope_x, slope_y = modulus * x, modulus * y
        else:
            slope_x, slope_y = slope_of_power(x, POWER), slope_of_power(y, POWER)
        dx += POWER * weight * slope_x
        dy += POWER * weight * slope_y
        costs = weight * (slope_x * x + slope_y * y)
    return dx, dy, costs
