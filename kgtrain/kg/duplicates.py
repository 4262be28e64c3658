"""Finding equal triples among many, through a sorted hash that narrows down the few to compare exactly."""

from typing import NamedTuple

import numpy as np

from kgtrain.kg.graph import pieces
from kgtrain.kg.known import positions_in, sorted_distinct

_MULTIPLIERS = np.array([0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB])


class Repeats(NamedTuple):
    positions: np.ndarray  # of the rows that equal an earlier one
    firsts: np.ndarray  # for each of those, the position of the earliest


def _hashes(triples: np.ndarray) -> np.ndarray:
    """(n,) of 32 bits each. The few collisions cost less to compare than longer hashes would to hold and sort."""
    result, start = np.empty(len(triples), np.uint32), 0
    for piece in pieces(triples):
        mixed = sum(column * multiplier for column, multiplier in zip(piece.T, _MULTIPLIERS, strict=False))
        result[start : start + len(piece)] = mixed >> 32
        start += len(piece)
    return result


def _with_hash_in(triples: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """The positions of the triples whose hash is among the ascending `hashes`."""
    bits = min(28, len(hashes).bit_length() + 5)
    sieve = np.zeros(2**bits, bool)  # One look here rules most triples out, faster than a binary search.
    sieve[hashes >> (32 - bits)] = True
    found, start = [np.empty(0, np.int64)], 0
    for of_piece in map(_hashes, pieces(triples)):
        near = np.flatnonzero(sieve[of_piece >> (32 - bits)])
        found.append(start + near[positions_in(hashes, of_piece[near]) >= 0])
        start += len(of_piece)
    return np.concatenate(found)


def find_repeats(rows: np.ndarray) -> Repeats:
    """The repeated rows among (n, 2) or (n, 3) integers."""
    hashes = _hashes(rows)
    hashes.sort()
    repeated = sorted_distinct(hashes[1:][hashes[1:] == hashes[:-1]])
    del hashes
    suspects = _with_hash_in(rows, repeated)
    suspects = suspects[np.lexsort(rows[suspects].T)]
    is_new = np.ones(len(suspects), bool)
    is_new[1:] = (np.diff(rows[suspects], axis=0) != 0).any(1)
    return Repeats(suspects[~is_new], suspects[is_new][is_new.cumsum() - 1][~is_new])


def first_equal(rows: np.ndarray) -> np.ndarray:
    """(n,) for each row, the position of the first row that equals it."""
    repeats = find_repeats(rows)
    firsts = np.arange(len(rows), dtype=np.int32 if len(rows) < 2**31 else np.int64)
    firsts[repeats.positions] = repeats.firsts
    return firsts


def merge_repeats(
    triples: np.ndarray, weights: np.ndarray | None, repeats: Repeats
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each triple at its first position, with the sum of its weights. `triples` is overwritten, to save a copy."""
    if not len(repeats.positions):
        return triples, weights
    is_kept, count = np.ones(len(triples), bool), 0
    is_kept[repeats.positions] = False
    for piece, chosen in zip(pieces(triples), pieces(is_kept), strict=True):
        kept = piece.compress(chosen, axis=0)
        triples[count : count + len(kept)] = kept
        count += len(kept)
    if weights is not None:
        added = np.bincount(repeats.firsts, weights[repeats.positions], len(weights))
        weights = (added + weights)[is_kept].astype(np.float32)
    return triples[:count], weights


def positions_of(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The ascending positions of those among the many `others` that equal one of a few rows."""
    near = _with_hash_in(others, sorted_distinct(_hashes(rows)))
    return near[occur_in(others[near], rows)]


def occur_in(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(n,) whether each of a few rows is among the many `others`."""
    near = others[_with_hash_in(others, sorted_distinct(_hashes(rows)))]
    return first_equal(np.concatenate([near, rows]))[len(near) :] < len(near)


def starts_with(rows: np.ndarray, first: np.ndarray) -> bool:
    return np.array_equal(rows[: len(first)], first)
