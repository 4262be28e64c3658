"""numba kernels for the comparators. Queries are (C, S, width), candidates (C, N, width) and scores (C, S, N)."""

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
def pairs(comparator: int, queries: ndarray, answers: ndarray, out: ndarray) -> None:
    """(n, width) against (n, width)."""
    for i in range(len(out)):
        query, answer = queries[i], answers[i]
        if comparator == _DOT:
            out[i] = _dot(query, answer)
        elif comparator == _L2:
            square = float32(0)
            for k in range(len(query)):
                square += (query[k] - answer[k]) * (query[k] - answer[k])
            out[i] = -_root(square)
        else:
            out[i] = -(_l1(query, answer) if comparator == _L1 else _modulus(query, answer))


@kernel
def pairs_backward(
    comparator: int,
    queries: ndarray,
    answers: ndarray,
    scores: ndarray,
    grads: ndarray,
    d_queries: ndarray,
    d_answers: ndarray,
) -> None:
    """Adds to the queries' gradient and sets the answers'."""
    for i in range(len(grads)):
        query, answer, grad, d_query, d_answer = queries[i], answers[i], grads[i], d_queries[i], d_answers[i]
        if comparator == _DOT:
            for k in range(len(query)):
                d_query[k] += grad * answer[k]
                d_answer[k] = grad * query[k]
        elif comparator == _L2:
            scale = grad / -scores[i]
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
def count_rivals(scores: ndarray, first: int, thresholds: ndarray, counts: ndarray) -> None:
    for i in range(len(scores)):
        row, threshold = scores[i, first:], thresholds[i]
        above = equal = finite = np.int32(0)
        for j in range(len(row)):
            above = np.int32(above + (row[j] > threshold))
            equal = np.int32(equal + (row[j] == threshold))
            finite = np.int32(finite + (abs(row[j]) < float32(np.inf)))
        counts[i, 0], counts[i, 1], counts[i, 2] = above, equal, len(row) - finite
