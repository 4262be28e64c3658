"""Triton kernels that multiply all the entity rows of a chunk by its (WIDTH, PROJECTED) matrix.

A chunk has SIZE anchors, SIZE answers and COUNT candidates, which are its *places*. The first axis of a grid has the
chunks from `first` on, each with several blocks of rows. The second has the blocks of columns.
"""

import triton
import triton.language as tl

from kgtrain.kernels.gpu.tiles import add_product, give_tile, load_tile, store_tile, take_tile


@triton.jit
def _uses(chunk: tl.tensor, places: tl.tensor, batch: tl.tensor, SIZE: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The uses at these places, and which of them exist."""
    of_examples = chunk * SIZE + tl.where(places < SIZE, 0, batch - SIZE)
    uses = places + tl.where(places < 2 * SIZE, of_examples, 2 * batch + chunk * COUNT - 2 * SIZE)
    return uses, places < 2 * SIZE + COUNT


@triton.jit(do_not_specialize=["first", "batch"])
def forward(
    entities: tl.tensor,
    positions: tl.tensor,
    key: tl.tensor,
    matrices: tl.tensor,
    matrix_positions: tl.tensor,
    first: tl.tensor,
    batch: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PROJECTED: tl.constexpr,
    DROPOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(2 * SIZE + COUNT, ROWS)
    chunk, columns = first + program // down, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    uses, inside = _uses(chunk, program % down * ROWS + tl.arange(0, ROWS), batch, SIZE, COUNT)
    matrix = matrices + tl.load(matrix_positions + chunk) * WIDTH * PROJECTED
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        depths = start + tl.arange(0, DEPTH)
        rows = take_tile((entities, positions, key), uses, inside, depths, WIDTH, DROPOUT)
        total = add_product(total, rows, load_tile(matrix, depths, depths < WIDTH, columns, PROJECTED))
    store_tile(out, uses, inside, columns, total, PROJECTED)


@triton.jit(do_not_specialize=["first", "batch", "penalised_uses"])
def backward(
    entities: tl.tensor,
    positions: tl.tensor,
    key: tl.tensor,
    matrices: tl.tensor,
    matrix_positions: tl.tensor,
    first: tl.tensor,
    batch: tl.tensor,
    d_out: tl.tensor,
    d_matrices: tl.tensor,
    penalties: tl.tensor,
    penalised_uses: tl.tensor,
    d_entities: tl.tensor,
    tally: tl.tensor,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PROJECTED: tl.constexpr,
    DROPOUT: tl.constexpr,
    POWER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Of a chunk's programs, the first have blocks of its places, and the others blocks of its matrix's rows.

    The grid has columns for the wider of the two, so some programs may have nothing to do.
    """
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(2 * SIZE + COUNT, ROWS)
    each, left = down + tl.cdiv(WIDTH, ROWS), tl.program_id(1) * COLUMNS
    chunk, block, columns = first + program // each, program % each, left + tl.arange(0, COLUMNS)
    lookup, total = (entities, positions, key), tl.zeros([ROWS, COLUMNS], tl.float32)
    if block < down and left < WIDTH:
        uses, inside = _uses(chunk, block * ROWS + tl.arange(0, ROWS), batch, SIZE, COUNT)
        matrix = matrices + tl.load(matrix_positions + chunk) * WIDTH * PROJECTED
        for start in range(0, PROJECTED, DEPTH):
            depths = start + tl.arange(0, DEPTH)
            transposed = tl.trans(load_tile(matrix, columns, columns < WIDTH, depths, PROJECTED))
            total = add_product(total, load_tile(d_out, uses, inside, depths, PROJECTED), transposed)
        giving = lookup, penalties, penalised_uses, d_entities, tally
        give_tile(*giving, uses, inside, columns, total, WIDTH, DROPOUT, POWER)
    elif block >= down and left < PROJECTED:
        lines = (block - down) * ROWS + tl.arange(0, ROWS)
        for start in range(0, 2 * SIZE + COUNT, DEPTH):
            summed, exists = _uses(chunk, start + tl.arange(0, DEPTH), batch, SIZE, COUNT)
            rows = take_tile(lookup, summed, exists, lines, WIDTH, DROPOUT)
            total = add_product(total, tl.trans(rows), load_tile(d_out, summed, exists, columns, PROJECTED))
        store_tile(d_matrices + chunk * WIDTH * PROJECTED, lines, lines < WIDTH, columns, total, PROJECTED)
