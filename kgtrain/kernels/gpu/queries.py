"""Triton kernels that go from table rows to queries, and from the queries' gradients back to those of the rows.

One program has one example. A row is a pair of halves, as in `halves`: the anchor (ax, ay), the answer (bx, by), the
relation (rx, ry) and the query (qx, qy). A leading d marks a gradient.
"""

import triton
import triton.language as tl

from kgtrain.kernels.gpu.halves import add_to_tally, dropped, load_halves, sign, store_halves, take_use, use_gradient
from kgtrain.kernels.types import TINY_SQUARE, Comparator, QueryForm

_SUM, _PRODUCT = tl.constexpr(QueryForm.SUM.value), tl.constexpr(QueryForm.PRODUCT.value)
_CROSSED, _ROTATION = tl.constexpr(QueryForm.CROSSED_PRODUCT.value), tl.constexpr(QueryForm.ROTATION.value)
_DOT, _L1, _L2 = (tl.constexpr(comparator.value) for comparator in (Comparator.DOT, Comparator.L1, Comparator.L2))
_TINY = tl.constexpr(TINY_SQUARE)


@triton.jit
def _combine(
    ax: tl.tensor, ay: tl.tensor, rx: tl.tensor, ry: tl.tensor, direction: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """The query for a tail if `direction` is 1, and for a head if it is -1."""
    if FORM == _SUM:
        qx, qy = ax + direction * rx, ay + direction * ry
    elif FORM == _PRODUCT:
        qx, qy = ax * rx, ay * ry
    elif FORM == _CROSSED:
        qx, qy = ay * tl.where(direction < 0, rx, ry) / 2, ax * tl.where(direction < 0, ry, rx) / 2
    else:
        qx, qy = ax * rx - direction * ay * ry, ay * rx + direction * ax * ry
    return qx, qy


@triton.jit
def _combine_backward(
    ax: tl.tensor,
    ay: tl.tensor,
    rx: tl.tensor,
    ry: tl.tensor,
    direction: tl.tensor,
    dqx: tl.tensor,
    dqy: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    if FORM == _SUM:
        dax, day, drx, dry = dqx, dqy, direction * dqx, direction * dqy
    else:
        # A product is linear in the anchor, and its transpose is the query for the other side.
        dax, day = _combine(dqx, dqy, rx, ry, -direction, FORM)
        if FORM == _PRODUCT:
            drx, dry = dqx * ax, dqy * ay
        elif FORM == _CROSSED:
            first, second = dqx * ay / 2, dqy * ax / 2
            drx, dry = tl.where(direction < 0, first, second), tl.where(direction < 0, second, first)
        else:
            drx, dry = dqx * ax + dqy * ay, direction * (dqy * ax - dqx * ay)
    return dax, day, drx, dry


@triton.jit
def _take_relation(
    source: tl.tensor,
    positions: tl.tensor,
    key: tl.tensor,
    use: tl.tensor,
    columns: tl.tensor,
    phase_scale: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
) -> tl.tensor:
    if FORM == _ROTATION:
        cells = source + tl.load(positions + use) * (WIDTH // 2) + columns
        phases = tl.load(cells, mask=columns < WIDTH // 2, other=0.0)
        phases = dropped(phases, key, use * (WIDTH // 2) + columns, DROPOUT) * phase_scale
        rx, ry = tl.cos(phases), tl.sin(phases)
    else:
        rx, ry = take_use(source, positions, key, use, columns, WIDTH, DROPOUT)
    return rx, ry


@triton.jit
def _direction(head_side: tl.tensor, example: tl.tensor, RECIPROCAL: tl.constexpr) -> tl.tensor:
    return tl.full([], 1.0, tl.float32) if RECIPROCAL else tl.where(tl.load(head_side + example), -1.0, 1.0)


@triton.jit
def _swapped(ax: tl.tensor, ay: tl.tensor, bx: tl.tensor, by: tl.tensor, direction: tl.tensor) -> tl.tensor:
    """From the anchor and the answer to the head and the tail, or back."""
    swap = direction < 0
    return tl.where(swap, bx, ax), tl.where(swap, by, ay), tl.where(swap, ax, bx), tl.where(swap, ay, by)


@triton.jit(do_not_specialize=["first", "batch"])
def forward(
    entities: tl.tensor,
    entity_positions: tl.tensor,
    entity_key: tl.tensor,
    relations: tl.tensor,
    relation_positions: tl.tensor,
    relation_key: tl.tensor,
    head_side: tl.tensor,
    first: tl.tensor,
    batch: tl.tensor,
    phase_scale: tl.tensor,
    queries: tl.tensor,
    answer_scores: tl.tensor,
    relation_queries: tl.tensor,
    FORM: tl.constexpr,
    COMPARATOR: tl.constexpr,
    RECIPROCAL: tl.constexpr,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
    RELATION_DROPOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`relation_queries` is None without relation prediction."""
    row = tl.program_id(0).to(tl.int64)
    example = first + row
    direction = _direction(head_side, example, RECIPROCAL)
    terms = tl.zeros([BLOCK], tl.float32)
    for start in range(0, (WIDTH + 1) // 2, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        ax, ay = take_use(entities, entity_positions, entity_key, example, columns, WIDTH, DROPOUT)
        bx, by = take_use(entities, entity_positions, entity_key, batch + example, columns, WIDTH, DROPOUT)
        rx, ry = _take_relation(
            relations, relation_positions, relation_key, example, columns, phase_scale, FORM, WIDTH, RELATION_DROPOUT
        )
        qx, qy = _combine(ax, ay, rx, ry, direction, FORM)
        store_halves(queries, row, columns, qx, qy, WIDTH)
        if COMPARATOR == _DOT:
            terms += qx * bx + qy * by
        elif COMPARATOR == _L1:
            terms -= tl.abs(qx - bx) + tl.abs(qy - by)
        else:
            squares = (qx - bx) * (qx - bx) + (qy - by) * (qy - by)
            terms += squares if COMPARATOR == _L2 else -tl.sqrt(squares)
        if relation_queries is not None:
            # In each form, a relation query is the head query with the head in the relation's place.
            hx, hy, tx, ty = _swapped(ax, ay, bx, by, direction)
            px, py = _combine(tx, ty, hx, hy, tl.full([], -1.0, tl.float32), FORM)
            store_halves(relation_queries, row, columns, px, py, WIDTH)
    score = tl.sum(terms)
    if COMPARATOR == _L2:
        score = -tl.sqrt(tl.where(score < _TINY, _TINY, score))
    tl.store(answer_scores + row, score)


@triton.jit(do_not_specialize=["first", "batch"])
def backward(
    entities: tl.tensor,
    entity_positions: tl.tensor,
    entity_key: tl.tensor,
    relations: tl.tensor,
    relation_positions: tl.tensor,
    relation_key: tl.tensor,
    head_side: tl.tensor,
    first: tl.tensor,
    batch: tl.tensor,
    phase_scale: tl.tensor,
    d_queries: tl.tensor,
    d_answer_scores: tl.tensor,
    d_relation_queries: tl.tensor,
    answer_scores: tl.tensor,
    entity_penalties: tl.tensor,
    relation_penalties: tl.tensor,
    d_entities: tl.tensor,
    d_relations: tl.tensor,
    tally: tl.tensor,
    FORM: tl.constexpr,
    COMPARATOR: tl.constexpr,
    RECIPROCAL: tl.constexpr,
    WIDTH: tl.constexpr,
    DROPOUT: tl.constexpr,
    RELATION_DROPOUT: tl.constexpr,
    POWER: tl.constexpr,
    RELATION_POWER: tl.constexpr,
    COMPLEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The second axis of the grid has the blocks of columns. `d_entities` and `d_relations` have a row for each use."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    example, answer = first + row, batch + first + row
    direction = _direction(head_side, example, RECIPROCAL)
    ax, ay = take_use(entities, entity_positions, entity_key, example, columns, WIDTH, DROPOUT)
    bx, by = take_use(entities, entity_positions, entity_key, answer, columns, WIDTH, DROPOUT)
    rx, ry = _take_relation(
        relations, relation_positions, relation_key, example, columns, phase_scale, FORM, WIDTH, RELATION_DROPOUT
    )
    qx, qy = _combine(ax, ay, rx, ry, direction, FORM)
    dqx, dqy = load_halves(d_queries, row, columns, WIDTH)
    grad = tl.load(d_answer_scores + row)
    if COMPARATOR == _DOT:
        dbx, dby = grad * qx, grad * qy
        dqx, dqy = dqx + grad * bx, dqy + grad * by
    else:
        x, y = qx - bx, qy - by
        if COMPARATOR == _L1:
            dbx, dby = grad * sign(x), grad * sign(y)
        else:
            scale = grad / (-tl.load(answer_scores + row) if COMPARATOR == _L2 else tl.sqrt(x * x + y * y + _TINY))
            dbx, dby = scale * x, scale * y
        dqx, dqy = dqx - dbx, dqy - dby
    dax, day, drx, dry = _combine_backward(ax, ay, rx, ry, direction, dqx, dqy, FORM)
    if d_relation_queries is not None:
        hx, hy, tx, ty = _swapped(ax, ay, bx, by, direction)
        dpx, dpy = load_halves(d_relation_queries, row, columns, WIDTH)
        dtx, dty, dhx, dhy = _combine_backward(tx, ty, hx, hy, tl.full([], -1.0, tl.float32), dpx, dpy, FORM)
        more_ax, more_ay, more_bx, more_by = _swapped(dhx, dhy, dtx, dty, direction)
        dax, day, dbx, dby = dax + more_ax, day + more_ay, dbx + more_bx, dby + more_by

    of_entities = entities, entity_positions, entity_key, entity_penalties
    dax, day, costs = use_gradient(*of_entities, example, columns, dax, day, WIDTH, DROPOUT, POWER, COMPLEX)
    dbx, dby, answer_costs = use_gradient(*of_entities, answer, columns, dbx, dby, WIDTH, DROPOUT, POWER, COMPLEX)
    if FORM == _ROTATION:
        cells = example * (WIDTH // 2) + columns
        d_phases = dropped(phase_scale * (dry * rx - drx * ry), relation_key, cells, RELATION_DROPOUT)
        tl.store(d_relations + cells, d_phases, mask=columns < WIDTH // 2)
    else:
        of_relations = relations, relation_positions, relation_key, relation_penalties
        drx, dry, more = use_gradient(
            *of_relations, example, columns, drx, dry, WIDTH, RELATION_DROPOUT, RELATION_POWER, COMPLEX
        )
        store_halves(d_relations, example, columns, drx, dry, WIDTH)
        costs += more
    store_halves(d_entities, example, columns, dax, day, WIDTH)
    store_halves(d_entities, answer, columns, dbx, dby, WIDTH)
    if POWER + RELATION_POWER > 0:
        add_to_tally(tally, tl.sum(costs + answer_costs))
