"""Finding equal triples among many, through a sorted hash that narrows down the few to compare exactly."""

import numpy as np

from kgtrain.data.graph import pieces
from kgtrain.data.known import positions_in, sorted_distinct

_MULTIPLIERS = np.array([0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB])


def _hashes(triples: np.ndarray) -> np.ndarray:
    result, start = np.zeros(len(triples), np.int64), 0
    for piece in pieces(triples):
        for column, multiplier in zip(piece.T, _MULTIPLIERS, strict=False):
            result[start : start + len(piece)] += column * multiplier
        start += len(piece)
    return result


def _with_hash_in(triples: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """The positions of the triples whose hash is among the ascending `hashes`."""
    bits = min(28, len(hashes).bit_length() + 5)
    sieve = np.zeros(2**bits, bool)  # Most triples are ruled out by one look here, which a binary search cannot match.
    sieve[hashes >> (64 - bits)] = True
    found, start = [np.empty(0, np.int64)], 0
    for own in map(_hashes, pieces(triples)):
        near = np.flatnonzero(sieve[own >> (64 - bits)])
        found.append(start + near[positions_in(hashes, own[near]) >= 0])
        start += len(own)
    return np.concatenate(found)


def first_equal(rows: np.ndarray) -> np.ndarray:
    """(n,) for each row of (n, 2) or (n, 3) integers, the position of the first row that equals it."""
    hashes = _hashes(rows)
    hashes.sort()
    repeated = sorted_distinct(hashes[1:][hashes[1:] == hashes[:-1]])
    del hashes
    firsts = np.arange(len(rows), dtype=np.int32 if len(rows) < 2**31 else np.int64)
    if len(repeated):
        suspects = _with_hash_in(rows, repeated)
        suspects = suspects[np.lexsort(rows[suspects].T)]
        is_new = np.concatenate([[True], (np.diff(rows[suspects], axis=0) != 0).any(1)])
        firsts[suspects] = suspects[is_new][is_new.cumsum() - 1]
    return firsts


def without_duplicates(triples: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Each triple at its first position, with the sum of its weights."""
    firsts = first_equal(triples)
    is_first = firsts == np.arange(len(triples), dtype=firsts.dtype)
    if is_first.all():
        return triples, weights
    if weights is not None:
        weights = np.bincount(firsts, weights, len(triples))[is_first].astype(np.float32)
    return triples.compress(is_first, axis=0), weights


def occur_in(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(n,) whether each of a few rows is among the many `others`."""
    near = others[_with_hash_in(others, sorted_distinct(_hashes(rows)))]
    return first_equal(np.concatenate([near, rows]))[len(near) :] < len(near)
