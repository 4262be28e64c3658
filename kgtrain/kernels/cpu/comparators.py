"""numba kernels for the comparators. Queries are (C, S, width), candidates (C, N, width) and scores (C, S, N)."""

from functools import partial

import numpy as np
from numpy import float32, ndarray

from kgtrain.jit import helper, kernel
from kgtrain.kernels.types import TINY_SQUARE, Comparator

_DOT, _L1, _L2 = Comparator.DOT.value, Comparator.L1.value, Comparator.L2.value
_TINY = float32(TINY_SQUARE)


@helper
def _dot(left: ndarray, right: ndarray) -> float32:
    total = float32(0)
    for k in range(len(left)):
        total += left[k] * right[k]
    return total


@helper
def _root(square: float32) -> float32:
    """Written so that a NaN stays one."""
    return np.sqrt(_TINY if square < _TINY else square)


@helper
def _l1(query: ndarray, candidate: ndarray) -> float32:
    total = float32(0)
    for k in range(len(query)):
        total += abs(query[k] - candidate[k])
    return total


@helper
def _l2(query: ndarray, candidate: ndarray) -> float32:
    square = float32(0)
    for k in range(len(query)):
        square += (query[k] - candidate[k]) * (query[k] - candidate[k])
    return _root(square)


@helper
def _modulus(query: ndarray, candidate: ndarray) -> float32:
    half, total = len(query) // 2, float32(0)
    query_imaginary, candidate_imaginary = query[half:], candidate[half:]
    for k in range(half):
        x, y = query[k] - candidate[k], query_imaginary[k] - candidate_imaginary[k]
        total += np.sqrt(x * x + y * y)
    return total


@helper
def _add_l1_grads(query: ndarray, candidate: ndarray, grad: float32, d_query: ndarray, d_candidate: ndarray) -> None:
    for k in range(len(query)):
        x, y = query[k], candidate[k]
        pull = (grad if x > y else float32(0)) - (grad if x < y else float32(0))
        d_query[k] -= pull
        d_candidate[k] += pull


@helper
def _add_modulus_grads(
    query: ndarray, candidate: ndarray, grad: float32, d_query: ndarray, d_candidate: ndarray
) -> None:
    half = len(query) // 2
    query_imaginary, candidate_imaginary = query[half:], candidate[half:]
    d_query_imaginary, d_candidate_imaginary = d_query[half:], d_candidate[half:]
    for k in range(half):
        x, y = query[k] - candidate[k], query_imaginary[k] - candidate_imaginary[k]
        scale = grad / np.sqrt(x * x + y * y + _TINY)
        d_query[k] -= scale * x
        d_query_imaginary[k] -= scale * y
        d_candidate[k] += scale * x
        d_candidate_imaginary[k] += scale * y


@kernel
def products_to_distances(queries: ndarray, candidates: ndarray, squares: ndarray, scores: ndarray) -> None:
    """Turn dot products into negated L2 distances in place. `squares` is (N,) scratch."""
    for chunk in range(len(scores)):
        for j in range(len(squares)):
            squares[j] = _dot(candidates[chunk, j], candidates[chunk, j])
        for i in range(scores.shape[1]):
            row, square = scores[chunk, i], _dot(queries[chunk, i], queries[chunk, i])
            for j in range(len(row)):
                row[j] = -_root(square + squares[j] - float32(2) * row[j])


@kernel
def divide_by_distances(scores: ndarray, grads: ndarray, query_totals: ndarray, candidate_totals: ndarray) -> None:
    """Divide the gradients in place, and give their sums for each query, (C, S), and for each candidate, (C, N)."""
    for chunk in range(len(scores)):
        totals = candidate_totals[chunk]
        totals[:] = 0
        for i in range(scores.shape[1]):
            row, grad, total = scores[chunk, i], grads[chunk, i], float32(0)
            for j in range(len(row)):
                ratio = grad[j] / -row[j]
                ratio = ratio if row[j] * row[j] > float32(2) * _TINY else float32(0)
                grad[j] = ratio
                totals[j] += ratio
                total += ratio
            query_totals[chunk, i] = total


@kernel
def subtract_multiples(values: ndarray, grads: ndarray, factors: ndarray) -> None:
    """From each of (C, n, width) gradients, its value times one of (C, n) factors."""
    for chunk in range(len(values)):
        for i in range(values.shape[1]):
            value, grad, factor = values[chunk, i], grads[chunk, i], factors[chunk, i]
            for k in range(len(grad)):
                grad[k] -= factor * value[k]


@helper
def pair(comparator: int, query: ndarray, answer: ndarray) -> float32:
    if comparator == _DOT:
        return _dot(query, answer)
    if comparator == _L2:
        return -_l2(query, answer)
    return -(_l1(query, answer) if comparator == _L1 else _modulus(query, answer))


@helper
def pair_backward(
    comparator: int, query: ndarray, answer: ndarray, grad: float32, d_query: ndarray, d_answer: ndarray
) -> None:
    """Adds to the query's gradient and sets the answer's."""
    if comparator == _DOT:
        for k in range(len(query)):
            d_query[k] += grad * answer[k]
            d_answer[k] = grad * query[k]
    elif comparator == _L2:
        scale = grad / _l2(query, answer)
        for k in range(len(query)):
            pull = scale * (query[k] - answer[k])
            d_query[k] -= pull
            d_answer[k] = pull
    else:
        d_answer[:] = 0
        if comparator == _L1:
            _add_l1_grads(query, answer, grad, d_query, d_answer)
        else:
            _add_modulus_grads(query, answer, grad, d_query, d_answer)


@kernel
def pairs(comparator: int, queries: ndarray, answers: ndarray, out: ndarray) -> None:
    """(n, width) against (n, width)."""
    for i in range(len(out)):
        out[i] = pair(comparator, queries[i], answers[i])


@kernel
def pairs_backward(
    comparator: int, queries: ndarray, answers: ndarray, grads: ndarray, d_queries: ndarray, d_answers: ndarray
) -> None:
    for i in range(len(grads)):
        pair_backward(comparator, queries[i], answers[i], grads[i], d_queries[i], d_answers[i])


# Without fast maths, so that both passes round alike.
@partial(kernel, fastmath=False)
def count_ahead(scores: ndarray, band: tuple[ndarray, ...], counts: ndarray) -> None:
    """The last of the (n, 4) counts is that of the cells in doubt."""
    centres, fixed, slopes, norms, row_keys, column_keys = band
    for i in range(len(scores)):
        row, centre, least, slope, key = scores[i], centres[i], fixed[i], slopes[i], row_keys[i]
        above = within = level = finite = np.int32(0)
        for j in range(len(row)):
            gap, width = row[j] - centre, least + slope * norms[j]
            above = np.int32(above + (gap > width))
            within = np.int32(within + (abs(gap) <= width))
            level = np.int32(level + ((abs(gap) <= width) & ((column_keys[j] == key) | (width == 0))))
            finite = np.int32(finite + (abs(row[j]) < float32(np.inf)))
        counts[i, 0], counts[i, 1], counts[i, 2], counts[i, 3] = above, level, len(row) - finite, within - level


@partial(kernel, fastmath=False)
def cells_in_doubt(scores: ndarray, band: tuple[ndarray, ...], counts: ndarray, cells: ndarray) -> None:
    """List those that `count_ahead` has counted, in (k, 2) `cells`."""
    (centres, fixed, slopes, norms, row_keys, column_keys), found = band, 0
    for i in range(len(scores)):
        last = found + counts[i, 3]
        for j in range(scores.shape[1]):
            if found == last:
                break
            gap, width = scores[i, j] - centres[i], fixed[i] + slopes[i] * norms[j]
            if abs(gap) <= width and column_keys[j] != row_keys[i] and width != 0:
                cells[found, 0], cells[found, 1], found = i, j, found + 1
