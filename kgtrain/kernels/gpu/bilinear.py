"""Triton kernels for the score h M t, where the SIZE examples of a chunk share a (WIDTH, WIDTH) matrix.

A query is its anchor times M, or times M's transpose if it asks for a head. `head_side` is None with reciprocal rows,
where none does. Chunks and `rows` count from the example `first`, and uses from the start of the batch.
"""

import triton
import triton.language as tl

from kgtrain.kernels.gpu.tiles import add_product, give_tile, load_tile, store_tile, take_tile


@triton.jit
def _add_transformed(
    total: tl.tensor,
    tile: tl.tensor,
    is_head: tl.tensor,
    matrix: tl.tensor,
    depths: tl.tensor,
    columns: tl.tensor,
    BACKWARD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Add a tile's share of these columns of its rows times the matrix. A head and `BACKWARD` each transpose that."""
    plain = load_tile(matrix, depths, depths < WIDTH, columns, WIDTH)
    transposed = tl.trans(load_tile(matrix, columns, columns < WIDTH, depths, WIDTH))
    if is_head is not None:
        total = add_product(total, tl.where(is_head, tile, 0.0), plain if BACKWARD else transposed)
        tile = tl.where(is_head, 0.0, tile)
    return add_product(total, tile, transposed if BACKWARD else plain)


@triton.jit(do_not_specialize=["first", "batch"])
def forward(
    entities: tl.tensor,
    positions: tl.tensor,
    key: tl.tensor,
    head_side: tl.tensor,
    first: tl.tensor,
    batch: tl.tensor,
    matrices: tl.tensor,
    queries: tl.tensor,
    answer_scores: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program has whole rows, so that it can score their answers too."""
    program, down, lookup = tl.program_id(0).to(tl.int64), tl.cdiv(SIZE, ROWS), (entities, positions, key)
    chunk, places = program // down, program % down * ROWS + tl.arange(0, ROWS)
    rows, inside, matrix = chunk * SIZE + places, places < SIZE, matrices + chunk * WIDTH * WIDTH
    is_head = None if head_side is None else tl.load(head_side + first + rows, mask=inside, other=0)[:, None]
    scores = tl.zeros([ROWS], tl.float32)
    for left in range(0, WIDTH, COLUMNS):
        columns, total = left + tl.arange(0, COLUMNS), tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, WIDTH, DEPTH):
            depths = start + tl.arange(0, DEPTH)
            anchors = take_tile(lookup, first + rows, inside, depths, WIDTH, DROPOUT)
            total = _add_transformed(total, anchors, is_head, matrix, depths, columns, False, WIDTH)
        store_tile(queries, rows, inside, columns, total, WIDTH)
        scores += tl.sum(total * take_tile(lookup, batch + first + rows, inside, columns, WIDTH, DROPOUT), axis=1)
    tl.store(answer_scores + rows, scores, mask=inside)


@triton.jit
def _query_gradient(
    lookup: tl.tuple,
    gradients: tl.tuple,
    first_answer: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
) -> tl.tensor:
    """What the candidates gave, and what the answer's score adds to that."""
    d_queries, d_answer_scores = gradients
    answers = take_tile(lookup, first_answer + rows, inside, columns, WIDTH, DROPOUT)
    d_scores = tl.load(d_answer_scores + rows, mask=inside, other=0.0)[:, None]
    return load_tile(d_queries, rows, inside, columns, WIDTH) + d_scores * answers


@triton.jit(do_not_specialize=["first", "batch", "penalised_uses"])
def backward(
    entities: tl.tensor,
    positions: tl.tensor,
    key: tl.tensor,
    head_side: tl.tensor,
    first: tl.tensor,
    batch: tl.tensor,
    matrices: tl.tensor,
    d_matrices: tl.tensor,
    queries: tl.tensor,
    d_queries: tl.tensor,
    d_answer_scores: tl.tensor,
    penalties: tl.tensor,
    penalised_uses: tl.tensor,
    d_entities: tl.tensor,
    tally: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
    POWER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Of a chunk's programs, the first have blocks of its examples, and the others blocks of its matrix's rows.

    The second axis of the grid has the blocks of columns.
    """
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(SIZE, ROWS)
    each = down + tl.cdiv(WIDTH, ROWS)
    chunk, block, columns = program // each, program % each, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    lookup, gradients = (entities, positions, key), (d_queries, d_answer_scores)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    if block < down:
        places = block * ROWS + tl.arange(0, ROWS)
        rows, inside, matrix = chunk * SIZE + places, places < SIZE, matrices + chunk * WIDTH * WIDTH
        is_head = None if head_side is None else tl.load(head_side + first + rows, mask=inside, other=0)[:, None]
        for start in range(0, WIDTH, DEPTH):
            depths = start + tl.arange(0, DEPTH)
            grad = _query_gradient(lookup, gradients, batch + first, rows, inside, depths, WIDTH, DROPOUT)
            total = _add_transformed(total, grad, is_head, matrix, depths, columns, True, WIDTH)
        giving = lookup, penalties, penalised_uses, d_entities, tally
        give_tile(*giving, first + rows, inside, columns, total, WIDTH, DROPOUT, POWER)
        d_scores = tl.load(d_answer_scores + rows, mask=inside, other=0.0)[:, None]
        d_answers = d_scores * load_tile(queries, rows, inside, columns, WIDTH).to(tl.float32)
        give_tile(*giving, batch + first + rows, inside, columns, d_answers, WIDTH, DROPOUT, POWER)
    else:
        lines = (block - down) * ROWS + tl.arange(0, ROWS)
        for start in range(0, SIZE, DEPTH):
            summed = start + tl.arange(0, DEPTH)
            examples, exists = chunk * SIZE + summed, summed < SIZE
            left = take_tile(lookup, first + examples, exists, lines, WIDTH, DROPOUT)
            right = _query_gradient(lookup, gradients, batch + first, examples, exists, columns, WIDTH, DROPOUT)
            if head_side is not None:  # The matrix was transposed for these, so the two factors change places.
                swap = tl.load(head_side + first + examples, mask=exists, other=0) != 0
                d_heads = _query_gradient(lookup, gradients, batch + first, examples, swap, lines, WIDTH, DROPOUT)
                left = tl.where(swap[:, None], d_heads, left)
                right = tl.where(
                    swap[:, None], take_tile(lookup, first + examples, swap, columns, WIDTH, DROPOUT), right
                )
            total = add_product(total, tl.trans(left), right)
        store_tile(d_matrices + chunk * WIDTH * WIDTH, lines, lines < WIDTH, columns, total, WIDTH)
