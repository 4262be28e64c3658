"""numba kernels for the L1 and modulus comparators, which no matrix product gives.

Queries are (C, S, width), candidates (C, N, width) and scores (C, S, N). Several queries share each load of a
candidate. Past the last query, that one is repeated, and the repeat has no gradient.
"""

import numpy as np
from numpy import float32, ndarray

from kgtrain.jit import kernel
from kgtrain.kernels.cpu.lanes import LANES, load, over_root, splat, store, times_sign_of_difference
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


@kernel
def modulus(queries: ndarray, candidates: ndarray, out: ndarray) -> None:
    """Bound by the square roots, so one query at a time is as fast as several."""
    chunks, count, width = candidates.shape
    tile, half = max(1, _TILE_FLOATS // width), width // 2
    for chunk in range(chunks):
        for start in range(0, count, tile):
            for i in range(queries.shape[1]):
                real, imaginary = queries[chunk, i, :half], queries[chunk, i, half:]
                for j in range(start, min(start + tile, count)):
                    other_real, other_imaginary = candidates[chunk, j, :half], candidates[chunk, j, half:]
                    total = float32(0)
                    for k in range(len(real)):
                        x, y = real[k] - other_real[k], imaginary[k] - other_imaginary[k]
                        total += np.sqrt(x * x + y * y)
                    out[chunk, i, j] = -total


@kernel
def l1_backward(
    queries: ndarray, candidates: ndarray, grads: ndarray, zeros: ndarray, d_queries: ndarray, d_candidates: ndarray
) -> None:
    """For one chunk, whose width is a multiple of LANES. Adds to both gradients. `zeros` is (N,)."""
    count, last = len(candidates), len(queries) - 1
    for start in range(0, count, _TILE_ROWS):
        for a in range(0, last + 1, 4):
            rows = a, min(a + 1, last), min(a + 2, last), min(a + 3, last)
            of_a, of_b = grads[a], grads[a + 1] if a < last else zeros
            of_c, of_d = grads[a + 2] if a + 1 < last else zeros, grads[a + 3] if a + 2 < last else zeros
            for k in range(0, queries.shape[1], LANES):
                at_a, at_b = load(queries[rows[0]], k), load(queries[rows[1]], k)
                at_c, at_d = load(queries[rows[2]], k), load(queries[rows[3]], k)
                sum_a = sum_b = sum_c = sum_d = splat(0)
                for row in range(start, min(start + _TILE_ROWS, count)):
                    j = np.uintp(row)  # Unsigned, so that no test for a negative index enters the loop.
                    value = load(candidates[j], k)
                    pull_a = times_sign_of_difference(splat(of_a[j]), at_a, value)
                    pull_b = times_sign_of_difference(splat(of_b[j]), at_b, value)
                    pull_c = times_sign_of_difference(splat(of_c[j]), at_c, value)
                    pull_d = times_sign_of_difference(splat(of_d[j]), at_d, value)
                    sum_a, sum_b, sum_c, sum_d = sum_a + pull_a, sum_b + pull_b, sum_c + pull_c, sum_d + pull_d
                    store(d_candidates[j], k, load(d_candidates[j], k) + ((pull_a + pull_b) + (pull_c + pull_d)))
                for n, total in enumerate((sum_a, sum_b, sum_c, sum_d)):
                    store(d_queries[rows[n]], k, load(d_queries[rows[n]], k) - total)


@kernel
def modulus_backward(
    queries: ndarray, candidates: ndarray, grads: ndarray, zeros: ndarray, d_queries: ndarray, d_candidates: ndarray
) -> None:
    """Like `l1_backward`, where each half's width is a multiple of LANES."""
    count, last, half, tiny = len(candidates), len(queries) - 1, queries.shape[1] // 2, splat(_TINY)
    for start in range(0, count, _TILE_ROWS):
        for a in range(0, last + 1, 2):
            b, of_a, of_b = min(a + 1, last), grads[a], grads[a + 1] if a < last else zeros
            for k in range(0, half, LANES):
                real_a, imaginary_a = load(queries[a], k), load(queries[a], half + k)
                real_b, imaginary_b = load(queries[b], k), load(queries[b], half + k)
                sum_xa = sum_ya = sum_xb = sum_yb = splat(0)
                for row in range(start, min(start + _TILE_ROWS, count)):
                    j = np.uintp(row)
                    real, imaginary, target = load(candidates[j], k), load(candidates[j], half + k), d_candidates[j]
                    xa, ya, xb, yb = real_a - real, imaginary_a - imaginary, real_b - real, imaginary_b - imaginary
                    scale_a = over_root(splat(of_a[j]), xa * xa + (ya * ya + tiny))
                    scale_b = over_root(splat(of_b[j]), xb * xb + (yb * yb + tiny))
                    xa, ya, xb, yb = scale_a * xa, scale_a * ya, scale_b * xb, scale_b * yb
                    sum_xa, sum_ya, sum_xb, sum_yb = sum_xa + xa, sum_ya + ya, sum_xb + xb, sum_yb + yb
                    store(target, k, load(target, k) + (xa + xb))
                    store(target, half + k, load(target, half + k) + (ya + yb))
                for i, column, total in ((a, k, sum_xa), (a, half + k, sum_ya), (b, k, sum_xb), (b, half + k, sum_yb)):
                    store(d_queries[i], column, load(d_queries[i], column) - total)
