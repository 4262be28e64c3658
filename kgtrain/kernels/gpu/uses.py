"""Triton kernels for `Lookup.take` and `Lookup.give`. One program has a block of columns of one use."""

import triton
import triton.language as tl

from kgtrain.kernels.gpu.halves import add_to_tally, load_halves, store_halves, take_use, use_gradient


@triton.jit(do_not_specialize=["first"])
def take(
    source: tl.tensor,
    positions: tl.tensor,
    key: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x, y = take_use(source, positions, key, first + row, columns, WIDTH, DROPOUT)
    store_halves(out, row, columns, x, y, WIDTH)


@triton.jit(do_not_specialize=["first"])
def give(
    source: tl.tensor,
    positions: tl.tensor,
    key: tl.tensor,
    penalties: tl.tensor,
    grads: tl.tensor,
    tally: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
    POWER: tl.constexpr,
    COMPLEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    use, columns = first + tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    dx, dy = load_halves(grads, use, columns, WIDTH)
    dx, dy, costs = use_gradient(
        source, positions, key, penalties, use, columns, dx, dy, WIDTH, DROPOUT, POWER, COMPLEX
    )
    tl.debug_barrier()  # In a narrow row, several threads read the same gradient, and only one of them writes it.
    store_halves(grads, use, columns, dx, dy, WIDTH)
    if POWER > 0:
        add_to_tally(tally, tl.sum(costs))
