"""numba kernels on table rows: gather, merge and Adagrad."""

import numpy as np
from numpy import float32, ndarray

from kgtrain.jit import helper, kernel
from kgtrain.kernels.cpu.llvm import prefetch
from kgtrain.kernels.types import ADAGRAD_EPSILON

# Rows of a large table miss the cache; asking this far ahead overlaps the misses.
ROWS_AHEAD = 2
_LINE_BYTES = 64
# Past this, the processor has noticed that the row is read in order.
_PREFETCHED_BYTES = 2048


@helper
def prefetch_row(table: ndarray, row: int) -> None:
    address = table[row].ctypes.data
    for offset in range(0, min(4 * table.shape[1], _PREFETCHED_BYTES), _LINE_BYTES):
        prefetch(address + np.uintp(offset))


@helper
def copy_row(source: ndarray, target: ndarray) -> None:
    for k in range(len(target)):
        target[k] = source[k]


@helper
def add_row(source: ndarray, target: ndarray) -> None:
    for k in range(len(target)):
        target[k] += source[k]


@helper
def _mean_square(row: ndarray) -> float32:
    total = float32(0)
    for k in range(len(row)):
        total += row[k] * row[k]
    return total / float32(len(row))


@kernel
def gather(table: ndarray, ids: ndarray, out: ndarray) -> None:
    for i in range(len(ids)):
        prefetch_row(table, ids[min(i + ROWS_AHEAD, len(ids) - 1)])
        copy_row(table[ids[i]], out[i])


@helper
def add_squares(grad: ndarray, squares: ndarray, is_first: bool) -> None:
    """To a row of `MergedGradients.squares`."""
    if len(squares) == 1:
        squares[0] = _mean_square(grad) + (float32(0) if is_first else squares[0])
    else:
        for k in range(len(squares)):
            squares[k] = grad[k] * grad[k] + (float32(0) if is_first else squares[k])


def hash_table_size(ids: int) -> int:
    return 2 << ids.bit_length()


@helper
def first_use(ids: ndarray, use: int, hashed: ndarray) -> int:
    """The first position of `ids[use]`. Call it for each use in turn, with a hash table that starts as all -1."""
    mask = len(hashed) - 1
    cell = (ids[use] * 0x9E3779B1 >> 15) & mask
    while hashed[cell] >= 0 and ids[hashed[cell]] != ids[use]:
        cell = (cell + 1) & mask
    if hashed[cell] < 0:
        hashed[cell] = use
    return hashed[cell]


@kernel
def merge(ids: ndarray, grads: ndarray, hashed: ndarray, distinct: ndarray, squares: ndarray) -> None:
    """Sum each id's gradients into its first entry, in place."""
    hashed[:] = -1
    for i in range(len(ids)):
        first = first_use(ids, i, hashed)
        distinct[i] = ids[i] if first == i else -1
        add_squares(grads[i], squares[first], first == i)
        if first != i:
            add_row(grads[i], grads[first])


@helper
def adagrad_row(row: ndarray, accumulator: ndarray, grad: ndarray, square: ndarray, rate: float32) -> None:
    """It divides by the total just computed, never by a reread that another process may have undone."""
    epsilon = float32(ADAGRAD_EPSILON)
    if len(accumulator) == 1:
        total = accumulator[0] + (square[0] if len(square) else _mean_square(grad))
        accumulator[0] = total
        scale = rate / (np.sqrt(total) + epsilon)
        for k in range(len(row)):
            row[k] -= scale * grad[k]
    else:
        for k in range(len(row)):
            total = accumulator[k] + (square[k] if len(square) else grad[k] * grad[k])
            accumulator[k] = total
            row[k] -= rate * grad[k] / (np.sqrt(total) + epsilon)


@kernel
def adagrad(weights: ndarray, accumulators: ndarray, ids: ndarray, sums: ndarray, squares: ndarray, lr: float) -> None:
    for i in range(len(ids)):
        if ids[i] < 0:
            continue
        following = i + 1
        while following < len(ids) and ids[following] < 0:
            following += 1
        if following < len(ids):
            prefetch_row(weights, ids[following])
            prefetch_row(accumulators, ids[following])
            prefetch_row(sums, following)
        adagrad_row(weights[ids[i]], accumulators[ids[i]], sums[i], squares[i], float32(lr))
