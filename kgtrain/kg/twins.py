"""Relations that store the same facts twice, and the triples that so give each other away.

Two relations are *twins* when most triples of one are also triples of the other, in the same or in the opposite
direction. So a symmetric relation is its own twin, and a small relation is the twin of a large one that contains it.
A relation is also the twin of a few that together reverse it, as `son of` and `daughter of` do `mother of`.
Two triples are twins when they join the same entities by twin relations, in those relations' direction.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
from numpy import ndarray

from kgtrain.kg.duplicates import first_equal
from kgtrain.kg.graph import HEAD, RELATION, TAIL, TRIPLES_PER_PIECE, no_triples, pieces
from kgtrain.kg.known import positions_in, sorted_distinct, spans

# Copies that have each lost a fifth of their triples still pass this, with room for the error of a sample.
_TWIN_SHARE = 0.6
# Several relations reverse one together if each has the first share of its triples, and all of them the second.
_PART_SHARE, _JOINT_SHARE = 0.1, 0.9
# Fewer shared triples than this are a coincidence, however small the relation is.
_LEAST_SHARED = 3
# Each relation is judged by a sample of its triples. Many relations share `_ALL_SAMPLES`, down to the smallest size.
_LARGEST_SAMPLE, _SMALLEST_SAMPLE, _ALL_SAMPLES = 1000, 100, 2**21
_PAIRS_DESCRIBED = 3
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Twins:
    """The twin relations of a graph. All triples are (n, 3) ids of that graph, none of them negative."""

    implications: ndarray  # ascending, as `_links` packs them: from a relation to one that has most of its triples
    parts: ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # the same, to those that reverse it together

    @classmethod
    def of(cls, *parts: ndarray, share: float = _TWIN_SHARE) -> Self:
        """Among the triples of all parts together. Neither their order nor their repeats matter."""
        sample = _sample(parts)
        # For each sampled triple, the other relations and directions in which its entities are joined.
        found = [np.empty(0, np.int64)]
        for part in parts:
            for which, _, others in _same_ends(sample, part):
                found += [sorted_distinct(each) for each in _ways(sample[which], others, which)]
        ways = sorted_distinct(np.concatenate(found))
        owners, sizes = ways >> 32, np.bincount(sample[:, RELATION])
        links, link_of, shared = np.unique(
            _relinked(ways, sample[owners, RELATION]), return_inverse=True, return_counts=True
        )
        relations, _, is_opposite = _unpacked(links)
        is_part = (is_opposite == 1) & (shared >= np.maximum(_LEAST_SHARED, _PART_SHARE * sizes[relations]))
        covered = np.bincount(sample[sorted_distinct(owners[is_part[link_of]]), RELATION], minlength=len(sizes))
        is_part &= (covered >= _JOINT_SHARE * sizes)[relations]
        return cls(links[shared >= np.maximum(_LEAST_SHARED, share * sizes[relations])], links[is_part])

    @cached_property
    def links(self) -> ndarray:
        """Both kinds, in both orders."""
        relations, others, is_opposite = _unpacked(forward := np.append(self.implications, self.parts))
        return np.union1d(forward, _links(others, relations, is_opposite))

    @property
    def mutual(self) -> "Twins":
        """Only the relations that each have most of the other's triples."""
        relations, others, is_opposite = _unpacked(self.implications)
        return Twins(np.intersect1d(self.implications, _links(others, relations, is_opposite)))

    def completed(self, triples: ndarray) -> tuple[ndarray, ndarray]:
        """The distinct triples, with the twins that the graph would nearly always store beside them.

        Gives those (m, 3), and for each the position of the triple that it comes from.
        """
        starts, stops = (
            np.searchsorted(self.implications >> 32, triples[:, RELATION], end) for end in ("left", "right")
        )
        _, others, is_opposite = _unpacked(self.implications[spans(starts, stops)])
        twins = triples.repeat(stops - starts, axis=0)
        twins[:, RELATION] = others
        twins, positions = np.where(is_opposite[:, None], twins[:, ::-1], twins), np.arange(len(triples))
        distinct, firsts = np.unique(np.concatenate([triples, twins]), axis=0, return_index=True)
        return distinct, np.append(positions, positions.repeat(stops - starts))[firsts]

    def __bool__(self) -> bool:
        return bool(len(self.links))

    @property
    def pairs(self) -> list[tuple[int, int, bool]]:
        """Each pair of twin relations once, and whether their directions are opposite."""
        return [
            (relation, other, is_opposite)
            for relation, other, is_opposite in spelled_out(self.links)
            if relation <= other
        ]

    def described(self, names: pa.LargeStringArray) -> str:
        """The first few pairs in words. `names` are the graph's relations."""
        pairs, phrases = self.pairs, []
        for relation, other, is_opposite in pairs[:_PAIRS_DESCRIBED]:
            first, second = (f"{names[each].as_py()!r:.60}" for each in (relation, other))
            verb = "reverses" if is_opposite else "repeats"
            phrases.append(f"{first} is symmetric" if relation == other else f"{second} {verb} {first}")
        return ", ".join(phrases) + (f", and {len(pairs) - len(phrases):,} more" if len(pairs) > len(phrases) else "")

    def have_twin(self, relations: ndarray) -> ndarray:
        """(n,) whether each of these relations has one."""
        return np.isin(relations, self.links >> 32)

    def given_away(self, triples: ndarray, known: ndarray) -> ndarray:
        """(n,) whether each triple has a twin among the many `known`. A copy of the triple itself is no twin."""
        is_given = np.zeros(len(triples), bool)
        for which, _ in self._twins_among(triples, known):
            is_given[which] = True
        return is_given

    def groups(self, triples: ndarray) -> ndarray:
        """(n,) for each triple, the position of the first that it is tied to by any chain of copies and twins."""
        firsts = first_equal(triples)
        if not self:
            return firsts
        positions = np.flatnonzero(self.have_twin(triples[:, RELATION]) & (firsts == np.arange(len(firsts))))
        ends = _ends(triples[positions])
        order = np.argsort(ends)
        positions, ends, start = positions[order], ends[order], 0
        while start < len(ends):
            # Twins have the same ends, so a piece that is cut between two pairs of entities holds whole groups.
            stop = np.searchsorted(ends, ends[min(start + TRIPLES_PER_PIECE, len(ends)) - 1], "right")
            piece, start = positions[start:stop], int(stop)
            lowest, tied = firsts[piece], triples[piece]
            left, right = np.concatenate([np.empty((2, 0), np.int64), *self._twins_among(tied, tied)], axis=1)
            while (lowest[left] != lowest[right]).any():
                np.minimum.at(lowest, left, lowest[right])
            firsts[piece] = lowest
        return firsts[firsts]

    def _twins_among(self, triples: ndarray, others: ndarray) -> Iterator[ndarray]:
        """(2, m) positions in `triples` and in `others` of the twins, a piece at a time."""
        asked = np.flatnonzero(self.have_twin(triples[:, RELATION]))
        for which, positions, met in _same_ends(triples[asked], others):
            some, is_twin = triples[asked[which]], np.zeros(len(which), bool)
            for is_opposite, is_joined in enumerate(_directions(some, met)):
                links = _links(some[:, RELATION], met[:, RELATION], is_opposite)
                is_twin |= is_joined & (positions_in(self.links, links) >= 0)
            yield np.stack([asked[which[is_twin]], positions[is_twin]])


def spelled_out(links: ndarray) -> list[tuple[int, int, bool]]:
    """Each link's two relations, and whether their directions are opposite."""
    rows = zip(*(each.tolist() for each in _unpacked(links)), strict=True)
    return [(relation, other, bool(is_opposite)) for relation, other, is_opposite in rows]


def _links(firsts: ndarray, relations: ndarray, is_opposite: ndarray | int) -> ndarray:
    return firsts.astype(np.int64) << 32 | relations.astype(np.int64) << 1 | is_opposite


def _unpacked(links: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    return links >> 32, (links & 0xFFFFFFFF) >> 1, links & 1


def _relinked(links: ndarray, firsts: ndarray) -> ndarray:
    return _links(firsts, *_unpacked(links)[1:])


def _directions(triples: ndarray, others: ndarray) -> tuple[ndarray, ndarray]:
    """Whether each row of `others`, which has the same ends, is another triple in the same and the opposite direction.

    Between two self-loops, both hold.
    """
    differs = (triples != others).any(1)
    return differs & (triples[:, HEAD] == others[:, HEAD]), differs & (triples[:, HEAD] == others[:, TAIL])


def _ways(triples: ndarray, others: ndarray, numbers: ndarray) -> Iterator[ndarray]:
    """Links from the triples' numbers to the relations of `others`, which have the same ends."""
    for is_opposite, is_joined in enumerate(_directions(triples, others)):
        yield _links(numbers[is_joined], others[is_joined, RELATION], is_opposite)


def _packed(highs: ndarray, lows: ndarray) -> ndarray:
    packed = highs.astype(np.int64)
    packed <<= 32
    packed |= lows
    return packed


def _ends(triples: ndarray) -> ndarray:
    """(n,) one number for each pair of entities, whichever of them is the head."""
    heads, tails = triples[:, HEAD], triples[:, TAIL]
    return _packed(np.minimum(heads, tails), np.maximum(heads, tails))


def _hashes(keys: ndarray, bits: int) -> ndarray:
    mixed = keys.view(np.uint64) * _MULTIPLIER
    mixed >>= np.uint64(64 - bits)
    return mixed.view(np.int64)


def _same_ends(triples: ndarray, others: ndarray) -> Iterator[tuple[ndarray, ndarray, ndarray]]:
    """Each meeting of a triple and one of the many `others` between the same two entities, a piece at a time.

    Gives their (m,) positions in both, and those (m, 3) others.
    """
    if not len(triples):
        return
    order = np.argsort(ends := _ends(triples))
    ends, bits = ends[order], min(28, len(triples).bit_length() + 5)
    sieve = np.zeros(2**bits, bool)  # One look here rules most of the others out, faster than a binary search.
    sieve[_hashes(ends, bits)] = True
    for number, piece in enumerate(pieces(others)):
        of_piece = _ends(piece)
        near = np.flatnonzero(sieve.take(_hashes(of_piece, bits)))
        near = near[np.argsort(of_piece[near])]  # Ascending keys are found faster.
        starts, stops = (np.searchsorted(ends, of_piece[near], side) for side in ("left", "right"))
        met = near.repeat(stops - starts)
        yield order[spans(starts, stops)], number * TRIPLES_PER_PIECE + met, piece[met]


def _sample(parts: Sequence[ndarray]) -> ndarray:
    """(m, 3) each relation's distinct triples with the lowest hashes, which are all those of a small relation."""
    relations = 1 + max((int(part[:, RELATION].max()) for part in parts if len(part)), default=0)
    size = min(_LARGEST_SAMPLE, max(_SMALLEST_SAMPLE, _ALL_SAMPLES // relations))
    ceilings = np.full(relations, 2**32)  # A triple whose hash is this or more can no longer get in.
    kept, waiting = no_triples(), []

    def hashes(triples: ndarray) -> ndarray:
        return _hashes(_packed(triples[:, HEAD], triples[:, TAIL]), 32)

    def lowest(triples: ndarray) -> ndarray:
        keys, firsts = np.unique(_packed(triples[:, RELATION], hashes(triples)), return_index=True)
        places = np.arange(len(keys)) - np.searchsorted(keys, keys >> 32 << 32)
        last = keys[places == size - 1]
        ceilings[last >> 32] = last & 0xFFFFFFFF
        return triples[firsts[places < size]]

    for piece in (piece for part in parts for piece in pieces(part)):
        waiting.append(piece.compress(hashes(piece) < ceilings.take(piece[:, RELATION]), axis=0))
        if sum(map(len, waiting)) > len(kept):
            kept, waiting = lowest(np.concatenate([kept, *waiting])), []
    return lowest(np.concatenate([kept, *waiting]))
