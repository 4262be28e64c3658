"""numba kernels on the uses of looked-up rows: dropout on the way in; the penalty and the update on the way back.

Passes over memory are what a step costs besides its products. So a gradient is dealt with while its row is in the
cache: it is applied at once if the row has no other use in the step, and is otherwise added to the row's sum.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray, uint32

from kgtrain.jit import helper, kernel, viewer
from kgtrain.kernels.cpu.rows import ROWS_AHEAD, adagrad_row, add_row, add_squares, copy_row, first_use, prefetch_row
from kgtrain.kernels.hashing import WORD, WORD_MULTIPLIER

_AT_ONCE = -1


class Trace(NamedTuple):
    """A lookup of n uses, as the kernels see it. An array that does not apply is empty."""

    source: ndarray  # (rows, width)
    positions: ndarray  # (n,)
    dropout_threshold: int
    dropout_key: int
    penalties: ndarray  # (n,)
    power: float
    is_complex: bool
    accumulators: ndarray  # those of `source`, where that is a table to update in place
    lr: float
    slots: ndarray  # (n,) the entry of `sums` and `squares` that each use adds to
    is_filled: ndarray  # (entries,)
    sums: ndarray
    squares: ndarray


@kernel
def assign_slots(ids: ndarray, in_place: bool, hashed: ndarray, slots: ndarray, distinct: ndarray) -> int:
    """Fill in `Trace.slots`, and the id of each entry, in the order of first use. Gives the number of entries."""
    hashed[:] = -1
    # Until the entries are numbered, a first use says whether it needs one, and any other points to the first.
    for use in range(len(ids)):
        first = first_use(ids, use, hashed)
        slots[use] = first
        slots[first] = _AT_ONCE if in_place and first == use else first
    count = 0
    for use in range(len(ids)):
        if slots[use] == use:
            slots[use], distinct[count] = count, ids[use]
            count += 1
        elif slots[use] != _AT_ONCE:
            slots[use] = slots[slots[use]]
    return count


@helper
def _drop_out(trace: Trace, use: int, values: ndarray) -> None:
    """In place, with the mask of `hashing.dropout_scales`."""
    threshold, scale = uint32(trace.dropout_threshold), float32(2.0**32 / (2.0**32 - trace.dropout_threshold))
    start, high = uint32(use * len(values) + (trace.dropout_key & WORD)), uint32((trace.dropout_key >> 32) & WORD)
    for k in range(len(values)):
        x = uint32(uint32(k) + start)
        x = uint32(uint32(uint32(x >> uint32(16)) ^ x) * uint32(WORD_MULTIPLIER) + high)
        x = uint32(uint32(uint32(x >> uint32(16)) ^ x) * uint32(WORD_MULTIPLIER))
        values[k] *= scale if uint32(uint32(x >> uint32(16)) ^ x) >= threshold else float32(0)


@viewer
def row_of_use(trace: Trace, use: int, spare: ndarray) -> ndarray:
    """The row after dropout, only to be read. That is the stored row itself, or else a copy in `spare`."""
    prefetch_row(trace.source, trace.positions[min(use + ROWS_AHEAD, len(trace.positions) - 1)])
    row = trace.source[trace.positions[use]]
    if not trace.dropout_threshold:
        return row
    copy_row(row, spare)
    _drop_out(trace, use, spare)
    return spare


@helper
def _penalise(row: ndarray, power: float, weight: float32, grad: ndarray) -> float32:
    slope, total = float32(power) * weight, float32(0)
    if power == 3:
        for k in range(len(row)):
            direction = row[k] * abs(row[k])
            total += direction * row[k]
            grad[k] += slope * direction
    elif power == 2:
        for k in range(len(row)):
            total += row[k] * row[k]
            grad[k] += slope * row[k]
    else:
        for k in range(len(row)):
            direction = np.sign(row[k]) * abs(row[k]) ** float32(power - 1)
            total += direction * row[k]
            grad[k] += slope * direction
    return total * weight


@helper
def _penalise_cubed_moduli(row: ndarray, weight: float32, grad: ndarray) -> float32:
    half, slope, total = len(row) // 2, float32(3) * weight, float32(0)
    imaginary, imaginary_grad = row[half:], grad[half:]
    for k in range(half):
        x, y = row[k], imaginary[k]
        square = x * x + y * y
        modulus = np.sqrt(square)
        total += square * modulus
        grad[k] += slope * modulus * x
        imaginary_grad[k] += slope * modulus * y
    return total * weight


@helper
def give_use(trace: Trace, use: int, grad: ndarray, penalised: bool) -> float32:
    """Gives the use's penalty, and overwrites `grad`."""
    position, slot, penalty = trace.positions[use], trace.slots[use], float32(0)
    ahead = min(use + ROWS_AHEAD, len(trace.slots) - 1)
    if trace.slots[ahead] == _AT_ONCE:
        prefetch_row(trace.accumulators, trace.positions[ahead])
    row = trace.source[position]
    if trace.dropout_threshold:
        _drop_out(trace, use, grad)
    if penalised and len(trace.penalties):
        weight = trace.penalties[use]
        if trace.is_complex:
            penalty = _penalise_cubed_moduli(row, weight, grad)
        else:
            penalty = _penalise(row, trace.power, weight, grad)
    if slot == _AT_ONCE:
        adagrad_row(row, trace.accumulators[position], grad, grad[:0], float32(trace.lr))
        return penalty
    add_squares(grad, trace.squares[slot], not trace.is_filled[slot])
    if trace.is_filled[slot]:
        add_row(grad, trace.sums[slot])
    else:
        copy_row(grad, trace.sums[slot])
    trace.is_filled[slot] = True
    return penalty


@kernel
def take(trace: Trace, first: int, out: ndarray) -> None:
    """Into (C, n, width)."""
    for chunk in range(len(out)):
        for i in range(out.shape[1]):
            row = row_of_use(trace, first + chunk * out.shape[1] + i, out[chunk, i])
            if not trace.dropout_threshold:
                copy_row(row, out[chunk, i])


@kernel
def give(trace: Trace, first: int, grads: ndarray, penalised: bool) -> float:
    penalty = 0.0
    for chunk in range(len(grads)):
        for i in range(grads.shape[1]):
            use = first + chunk * grads.shape[1] + i
            prefetch_row(trace.source, trace.positions[min(use + ROWS_AHEAD, len(trace.positions) - 1)])
            penalty += give_use(trace, use, grads[chunk, i], penalised)
    return penalty
