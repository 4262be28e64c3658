"""Triton kernels that sum the gradients of repeated ids and apply Adagrad. One program has one row, so none race.

One id can fill much of a batch, and its program alone would then take longer than all the others. So the sorted uses
are cut into windows, and a first launch sums each window that has only one id. The order of every sum is fixed.
"""

import triton
import triton.language as tl

from kgtrain.kernels.types import ADAGRAD_EPSILON

WINDOW = 32
_EPSILON, _WINDOW = tl.constexpr(ADAGRAD_EPSILON), tl.constexpr(WINDOW)


@triton.jit
def gather(table: tl.tensor, ids: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    entry, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(ids + entry)
    if row >= 0:
        values = tl.load(table + row * WIDTH + columns, mask=columns < WIDTH, other=0.0)
        tl.store(out + entry * WIDTH + columns, values, mask=columns < WIDTH)


@triton.jit
def _add_uses(
    total: tl.tensor,
    squares: tl.tensor,
    grads: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    gap_start: tl.tensor,
    gap: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`count` sorted uses from `start` on, passing over `gap` of them at `gap_start`. A tile's loads overlap."""
    done = tl.zeros_like(count)
    while done < count:
        numbers = done + tl.arange(0, TILE)
        entries = start + numbers + tl.where(start + numbers >= gap_start, gap, 0)
        uses = tl.load(order + entries, mask=numbers < count, other=0)
        inside = (numbers < count)[:, None] & (columns < WIDTH)[None, :]
        tile = tl.load(grads + uses[:, None] * WIDTH + columns[None, :], mask=inside, other=0.0)
        total += tl.sum(tile, axis=0)
        squares += tl.sum(tile * tile, axis=0)
        done += TILE
    return total, squares


@triton.jit
def sum_windows(
    order: tl.tensor,
    run_of_use: tl.tensor,
    grads: tl.tensor,
    window_sums: tl.tensor,
    window_squares: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`window_squares` is None unless each use's square counts."""
    window, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    uses = tl.load(order + window * _WINDOW + tl.arange(0, _WINDOW))
    runs = tl.load(run_of_use + uses)
    if tl.min(runs) == tl.max(runs):
        tile = tl.load(grads + uses[:, None] * WIDTH + columns[None, :], mask=(columns < WIDTH)[None, :], other=0.0)
        tl.store(window_sums + window * WIDTH + columns, tl.sum(tile, axis=0), mask=columns < WIDTH)
        if window_squares is not None:
            tl.store(window_squares + window * WIDTH + columns, tl.sum(tile * tile, axis=0), mask=columns < WIDTH)


@triton.jit
def _sum_run(
    order: tl.tensor,
    starts: tl.tensor,
    grads: tl.tensor,
    window_sums: tl.tensor,
    window_squares: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The gradient of this program's run, and by how much it makes each coordinate's accumulator grow."""
    start, stop = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    window, last_window = tl.cdiv(start, _WINDOW), stop // _WINDOW
    covered = tl.maximum(last_window - window, 0) * _WINDOW
    zeros = tl.zeros_like(columns).to(tl.float32)
    total, squares = _add_uses(
        zeros, zeros, grads, order, start, window * _WINDOW, covered, stop - start - covered, columns, WIDTH, TILE
    )
    while window < last_window:
        windows = window + tl.arange(0, TILE)
        cells = windows[:, None] * WIDTH + columns[None, :]
        inside = (windows < last_window)[:, None] & (columns < WIDTH)[None, :]
        total += tl.sum(tl.load(window_sums + cells, mask=inside, other=0.0), axis=0)
        if window_squares is not None:
            squares += tl.sum(tl.load(window_squares + cells, mask=inside, other=0.0), axis=0)
        window += TILE
    if window_squares is None:
        squares = total * total
    return total, squares


@triton.jit
def merge(
    order: tl.tensor,
    starts: tl.tensor,
    grads: tl.tensor,
    window_sums: tl.tensor,
    window_squares: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    PER_COORDINATE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Unless `PER_COORDINATE`, `squares` has a column for each block: its share of the row's mean square."""
    run, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, growth = _sum_run(order, starts, grads, window_sums, window_squares, columns, WIDTH, TILE)
    tl.store(sums + run * WIDTH + columns, total, mask=columns < WIDTH)
    if window_squares is not None:
        if PER_COORDINATE:
            tl.store(squares + run * WIDTH + columns, growth, mask=columns < WIDTH)
        else:
            tl.store(squares + run * tl.num_programs(1) + tl.program_id(1), tl.sum(growth) / WIDTH)


@triton.jit
def update(
    order: tl.tensor,
    starts: tl.tensor,
    grads: tl.tensor,
    window_sums: tl.tensor,
    window_squares: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    accumulators: tl.tensor,
    lr: tl.tensor,
    PER_COORDINATE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`merge` and `adagrad` in one. Unless `PER_COORDINATE`, a row must be one block."""
    row, columns = tl.load(ids + tl.program_id(0)), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row >= 0:
        cells, inside = row * WIDTH + columns, columns < WIDTH
        values = tl.load(weights + cells, mask=inside, other=0.0)
        before = (
            tl.load(accumulators + cells, mask=inside, other=0.0) if PER_COORDINATE else tl.load(accumulators + row)
        )
        grad, growth = _sum_run(order, starts, grads, window_sums, window_squares, columns, WIDTH, TILE)
        total = before + (growth if PER_COORDINATE else tl.sum(growth) / WIDTH)
        tl.debug_barrier()  # Where threads share a value, all read the old one before any writes the new.
        if PER_COORDINATE:
            tl.store(accumulators + cells, total, mask=inside)
        else:
            tl.store(accumulators + row, total)
        tl.store(weights + cells, values - tl.load(lr) * grad / (tl.sqrt_rn(total) + _EPSILON), mask=inside)


@triton.jit
def _mean_square(row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, mask=columns < WIDTH, other=0.0)
        total += values * values
    return tl.sum(total) / WIDTH


@triton.jit
def _adagrad_entry(
    entry: tl.tensor,
    weights: tl.tensor,
    accumulators: tl.tensor,
    ids: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    lr: tl.tensor,
    WIDTH: tl.constexpr,
    PER_COORDINATE: tl.constexpr,
    SQUARED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Unless `SQUARED`, `squares` is empty and the accumulators grow by the squares of the sums."""
    row = tl.load(ids + entry)
    if row >= 0:
        rate = tl.load(lr)
        if not PER_COORDINATE:
            growth = tl.load(squares + entry) if SQUARED else _mean_square(sums + entry * WIDTH, WIDTH, BLOCK)
            row_total = tl.load(accumulators + row) + growth
            # Every warp reads the old value before one of them writes the new.
            tl.debug_barrier()
            tl.store(accumulators + row, row_total)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < WIDTH
            source, target = entry * WIDTH + columns, row * WIDTH + columns
            grad = tl.load(sums + source, mask=inside, other=0.0)
            if PER_COORDINATE:
                total = tl.load(accumulators + target, mask=inside, other=0.0)
                total += tl.load(squares + source, mask=inside, other=0.0) if SQUARED else grad * grad
                tl.debug_barrier()
                tl.store(accumulators + target, total, mask=inside)
                root = tl.sqrt_rn(total)
            else:
                root = tl.sqrt_rn(row_total)
            change = rate * grad / (root + _EPSILON)
            tl.store(weights + target, tl.load(weights + target, mask=inside, other=0.0) - change, mask=inside)


@triton.jit
def adagrad(
    weights: tl.tensor,
    accumulators: tl.tensor,
    ids: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    lr: tl.tensor,
    WIDTH: tl.constexpr,
    PER_COORDINATE: tl.constexpr,
    SQUARED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry = tl.program_id(0).to(tl.int64)
    _adagrad_entry(entry, weights, accumulators, ids, sums, squares, lr, WIDTH, PER_COORDINATE, SQUARED, BLOCK)


# Each owner's span lies at another address, which would otherwise need a kernel for each alignment.
@triton.jit(do_not_specialize=["span"])
def adagrad_span(
    weights: tl.tensor,
    accumulators: tl.tensor,
    ids: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    span: tl.tensor,
    lr: tl.tensor,
    WIDTH: tl.constexpr,
    PER_COORDINATE: tl.constexpr,
    SQUARED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry, stop = tl.load(span) + tl.program_id(0), tl.load(span + 1)
    while entry < stop:
        _adagrad_entry(entry, weights, accumulators, ids, sums, squares, lr, WIDTH, PER_COORDINATE, SQUARED, BLOCK)
        entry += tl.num_programs(0)
