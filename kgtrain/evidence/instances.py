"""Finding a case in which a rule holds."""

import numpy as np
from numpy import ndarray

from kgtrain.evidence.adjacency import Adjacency
from kgtrain.kg.known import Queries

_PATHS_AT_ONCE, _MOST_PATHS = 2**17, 2**22


def instance_of(adjacency: Adjacency, steps: list[int], pairs: ndarray) -> list[int]:
    """The distinct stops of a path by these steps between any of (n, 2) heads and tails. Empty if it finds none."""
    pairs = pairs[np.random.default_rng(0).permutation(len(pairs))[:_PATHS_AT_ONCE]].astype(np.int64)
    pairs = pairs[(pairs[:, 0] != pairs[:, 1]) & (adjacency.answer_counts(_queries(pairs[:, 1], steps[-1] ^ 1)) > 0)]
    start, size, tried = 0, 1, 0
    while start < len(pairs) and tried < _MOST_PATHS:
        paths, widest = pairs[start : start + size, ::-1], 0  # The tail stands first, so that no path goes through it.
        for step in steps[:-1]:
            paths = _extended(adjacency, paths, step)
            paths = paths[(paths[:, :-1] != paths[:, -1:]).all(1)]
            widest = max(widest, len(paths))
        tails, of_path = np.unique(paths[:, 0], return_inverse=True)
        if len(whole := paths[adjacency.answers(_queries(tails, steps[-1] ^ 1)).contains(of_path, paths[:, -1])]):
            return np.roll(whole[0], -1).tolist()
        start, size, tried = start + size, size * (2 if widest < _PATHS_AT_ONCE // 4 else 1), tried + widest
    return []


def _queries(anchors: ndarray, step: int) -> Queries:
    return Queries(
        np.ascontiguousarray(anchors), np.full(len(anchors), step // 2), np.full(len(anchors), bool(step % 2))
    )


def _extended(adjacency: Adjacency, paths: ndarray, step: int) -> ndarray:
    counts = adjacency.answer_counts(_queries(paths[:, -1], step))
    paths = paths[counts.cumsum() - counts < _PATHS_AT_ONCE]
    which, stops = adjacency.answers(_queries(paths[:, -1], step)).pairs(np.arange(len(paths)), 0, 2**31)
    return np.column_stack([paths[which], stops])
