"""numba kernels on table rows: gather, merge, Adagrad, dropout and penalties."""

import numpy as np
from numpy import float32, ndarray, uint32

from kgtrain.jit import helper, kernel, prefetch
from kgtrain.kernels.hashing import WORD, WORD_MULTIPLIER
from kgtrain.kernels.types import ADAGRAD_EPSILON

# Rows of a large table miss the cache; asking this far ahead overlaps the misses.
_ROWS_AHEAD = 4
_FLOATS_PER_LINE = 16


@helper
def _prefetch_row(table: ndarray, ids: ndarray, position: int) -> None:
    if position + _ROWS_AHEAD < len(ids) and ids[position + _ROWS_AHEAD] >= 0:
        address = table[ids[position + _ROWS_AHEAD]].ctypes.data
        for offset in range(0, min(table.shape[1], 8 * _FLOATS_PER_LINE), _FLOATS_PER_LINE):
            prefetch(address + np.uintp(4 * offset))


@helper
def _mean_square(row: ndarray) -> float32:
    total = float32(0)
    for k in range(len(row)):
        total += row[k] * row[k]
    return total / float32(len(row))


@kernel
def gather(table: ndarray, ids: ndarray, out: ndarray) -> None:
    for i in range(len(ids)):
        _prefetch_row(table, ids, i)
        source, target = table[ids[i]], out[i]
        for k in range(len(target)):
            target[k] = source[k]


@helper
def _square_into(squares: ndarray, grad: ndarray, add: bool) -> None:
    if len(squares) == 1:
        squares[0] = _mean_square(grad) + (squares[0] if add else float32(0))
    else:
        for k in range(len(grad)):
            squares[k] = grad[k] * grad[k] + (squares[k] if add else float32(0))


@kernel
def merge(ids: ndarray, grads: ndarray, slots: ndarray, distinct: ndarray, squares: ndarray) -> None:
    """Sum each id's gradients into its first entry, in place. `slots` is scratch for a hash table of 2^k entries."""
    slots[:] = -1
    mask = len(slots) - 1
    for i in range(len(ids)):
        slot = (ids[i] * 0x9E3779B1 >> 15) & mask
        while slots[slot] >= 0 and ids[slots[slot]] != ids[i]:
            slot = (slot + 1) & mask
        is_repeat = slots[slot] >= 0
        if not is_repeat:
            slots[slot] = i
        distinct[i] = -1 if is_repeat else ids[i]
        grad, total = grads[i], grads[slots[slot]]
        if squares.shape[1]:
            _square_into(squares[slots[slot]], grad, is_repeat)
        if is_repeat:
            for k in range(len(grad)):
                total[k] += grad[k]


@kernel
def adagrad(weights: ndarray, accumulators: ndarray, ids: ndarray, sums: ndarray, squares: ndarray, lr: float) -> None:
    """Each step divides by the total just computed, never by a reread that another process may have undone."""
    rate, epsilon = float32(lr), float32(ADAGRAD_EPSILON)
    for i in range(len(ids)):
        _prefetch_row(weights, ids, i)
        _prefetch_row(accumulators, ids, i)
        if ids[i] < 0:
            continue
        row, accumulator, grad, square = weights[ids[i]], accumulators[ids[i]], sums[i], squares[i]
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


@helper
def _kept_scale(index: int, key: int, threshold: uint32, scale: float32) -> float32:
    x = uint32(uint32(index) + uint32(key & WORD))
    x = uint32(uint32(uint32(x >> uint32(16)) ^ x) * uint32(WORD_MULTIPLIER) + uint32((key >> 32) & WORD))
    x = uint32(uint32(uint32(x >> uint32(16)) ^ x) * uint32(WORD_MULTIPLIER))
    return scale if uint32(uint32(x >> uint32(16)) ^ x) >= threshold else float32(0)


@kernel
def dropout(values: ndarray, rate: float, key: int, out: ndarray) -> None:
    """On flat arrays, with the mask of `hashing.random_words`."""
    threshold, scale = uint32(rate * 2.0**32), float32(1 / (1 - rate))
    for k in range(len(values)):
        out[k] = values[k] * _kept_scale(k, key, threshold, scale)


@kernel
def penalise(rows: ndarray, grads: ndarray, weights: ndarray, power: float) -> float:
    total = 0.0
    for i in range(len(rows)):
        row, grad, slope, subtotal = rows[i], grads[i], float32(power) * weights[i], float32(0)
        if power == 3:
            for k in range(len(row)):
                direction = row[k] * abs(row[k])
                subtotal += direction * row[k]
                grad[k] += slope * direction
        elif power == 2:
            for k in range(len(row)):
                subtotal += row[k] * row[k]
                grad[k] += slope * row[k]
        else:
            for k in range(len(row)):
                direction = np.sign(row[k]) * abs(row[k]) ** float32(power - 1)
                subtotal += direction * row[k]
                grad[k] += slope * direction
        total += subtotal * weights[i]
    return total


@kernel
def penalise_cubed_moduli(rows: ndarray, grads: ndarray, weights: ndarray) -> float:
    total, half = 0.0, rows.shape[1] // 2
    for i in range(len(rows)):
        real, imaginary, real_grad, imaginary_grad = rows[i, :half], rows[i, half:], grads[i, :half], grads[i, half:]
        slope, subtotal = float32(3) * weights[i], float32(0)
        for k in range(half):
            x, y = real[k], imaginary[k]
            square = x * x + y * y
            modulus = np.sqrt(square)
            subtotal += square * modulus
            real_grad[k] += slope * modulus * x
            imaginary_grad[k] += slope * modulus * y
        total += subtotal * weights[i]
    return total
