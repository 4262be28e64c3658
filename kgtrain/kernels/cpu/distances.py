"""numba kernels for the L1 and modulus comparators, which no matrix product gives.

Queries are (C, S, width), candidates (C, N, width) and scores (C, S, N). Except in `l1`, the width is a multiple of
LANES, and for the modulus so is each half. Where several queries share each load of a candidate, the last is repeated
to fill their group, and the repeat has no gradient.
"""

import numpy as np
from numpy import float32, ndarray

from kgtrain.jit import helper, kernel
from kgtrain.kernels.cpu.lanes import (
    LANES,
    Lanes,
    load,
    multiply_add,
    over_root,
    root,
    splat,
    store,
    total,
    twice_sign,
)
from kgtrain.kernels.types import TINY_SQUARE

_TINY = float32(TINY_SQUARE)
# Candidates are visited in tiles that stay in the first-level cache while every query passes over them.
_TILE_FLOATS = 4096
_TILE_ROWS = 64


@kernel
def l1(queries: ndarray, candidates: ndarray, out: ndarray) -> None:
    chunks, count, width = candidates.shape
    tile, last = max(1, _TILE_FLOATS // width), queries.shape[1] - 1
    for chunk in range(chunks):
        rows, scores = queries[chunk], out[chunk]
        for start in range(0, count, tile):
            for a in range(0, last + 1, 4):
                b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
                for j in range(start, min(start + tile, count)):
                    to_a = to_b = to_c = to_d = float32(0)
                    for k in range(width):
                        value = candidates[chunk, j, k]
                        to_a -= abs(rows[a, k] - value)
                        to_b -= abs(rows[b, k] - value)
                        to_c -= abs(rows[c, k] - value)
                        to_d -= abs(rows[d, k] - value)
                    scores[a, j], scores[b, j], scores[c, j], scores[d, j] = to_a, to_b, to_c, to_d


@helper
def _square(x: Lanes, y: Lanes) -> Lanes:
    return x * x + (y * y + splat(_TINY))


@kernel
def modulus(queries: ndarray, candidates: ndarray, out: ndarray) -> None:
    """Square roots are the limit. So one query's go to the divider, while the multipliers work out the other's."""
    chunks, count, width = candidates.shape
    tile, half, last = max(1, _TILE_FLOATS // width), width // 2, queries.shape[1] - 1
    for chunk in range(chunks):
        for start in range(0, count, tile):
            for i in range(0, last + 1, 2):
                a, b = queries[chunk, i], queries[chunk, min(i + 1, last)]
                for j in range(start, min(start + tile, count)):
                    to_a = to_b = splat(0)
                    for vector in range(half // LANES):
                        k = vector * LANES
                        x, y = load(candidates[chunk, j], k), load(candidates[chunk, j], half + k)
                        to_a += root(_square(x - load(a, k), y - load(a, half + k)))
                        square = _square(x - load(b, k), y - load(b, half + k))
                        to_b += over_root(square, square)
                    out[chunk, min(i + 1, last), j], out[chunk, i, j] = -total(to_b), -total(to_a)


@helper
def _add_pull(difference: Lanes, grad: float32, of_query: Lanes, of_candidate: Lanes) -> tuple[Lanes, Lanes]:
    signs = twice_sign(difference)
    return multiply_add(signs, splat(grad), of_query), multiply_add(signs, splat(grad), of_candidate)


@kernel
def l1_backward(
    queries: ndarray, candidates: ndarray, grads: ndarray, zeros: ndarray, d_queries: ndarray, d_candidates: ndarray
) -> None:
    """For one chunk. Adds to both gradients. `grads` is half that of the scores, and `zeros` is (N,)."""
    count, last = len(candidates), len(queries) - 1
    for start in range(0, count, _TILE_ROWS):
        for k in range(0, queries.shape[1], LANES):
            for a in range(0, last + 1, 4):
                rows = a, min(a + 1, last), min(a + 2, last), min(a + 3, last)
                of_a, of_b = grads[a], grads[a + 1] if a < last else zeros
                of_c, of_d = grads[a + 2] if a + 1 < last else zeros, grads[a + 3] if a + 2 < last else zeros
                at_a, at_b = load(queries[rows[0]], k), load(queries[rows[1]], k)
                at_c, at_d = load(queries[rows[2]], k), load(queries[rows[3]], k)
                sum_a = sum_b = sum_c = sum_d = splat(0)
                for row in range(start, min(start + _TILE_ROWS, count)):
                    j = np.uintp(row)  # Unsigned, so that no test for a negative index enters the loop.
                    value, pulls = load(candidates[j], k), load(d_candidates[j], k)
                    sum_a, pulls = _add_pull(at_a - value, of_a[j], sum_a, pulls)
                    sum_b, pulls = _add_pull(at_b - value, of_b[j], sum_b, pulls)
                    sum_c, pulls = _add_pull(at_c - value, of_c[j], sum_c, pulls)
                    sum_d, pulls = _add_pull(at_d - value, of_d[j], sum_d, pulls)
                    store(d_candidates[j], k, pulls)
                for n, sums in enumerate((sum_a, sum_b, sum_c, sum_d)):
                    store(d_queries[rows[n]], k, load(d_queries[rows[n]], k) - sums)


@kernel
def modulus_backward(
    queries: ndarray, candidates: ndarray, grads: ndarray, d_queries: ndarray, d_candidates: ndarray
) -> None:
    """For one chunk. Adds to both gradients."""
    count, half = len(candidates), queries.shape[1] // 2
    for start in range(0, count, _TILE_ROWS):
        for k in range(0, half, LANES):
            for i in range(len(queries)):
                real, imaginary, grad = load(queries[i], k), load(queries[i], half + k), grads[i]
                sum_x = sum_y = splat(0)
                for row in range(start, min(start + _TILE_ROWS, count)):
                    j = np.uintp(row)
                    candidate, target = candidates[j], d_candidates[j]
                    x, y = real - load(candidate, k), imaginary - load(candidate, half + k)
                    scale = over_root(splat(grad[j]), _square(x, y))
                    sum_x, sum_y = multiply_add(scale, x, sum_x), multiply_add(scale, y, sum_y)
                    store(target, k, multiply_add(scale, x, load(target, k)))
                    store(target, half + k, multiply_add(scale, y, load(target, half + k)))
                store(d_queries[i], k, load(d_queries[i], k) - sum_x)
                store(d_queries[i], half + k, load(d_queries[i], half + k) - sum_y)
