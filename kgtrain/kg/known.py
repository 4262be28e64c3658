"""An index of the known answers to some queries. Its size follows the queries, not the graph."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kgtrain.kg.graph import HEAD, RELATION, TAIL, pieces


class Queries(NamedTuple):
    """n queries. Each gives one entity and a relation, and asks for the other entity."""

    anchors: np.ndarray  # (n,) int64
    relations: np.ndarray  # (n,) int64
    head_side: np.ndarray  # (n,) bool: the anchor is the tail, and the answer a head

    @classmethod
    def both_sides(cls, triples: np.ndarray) -> tuple["Queries", np.ndarray]:
        """The tail query of each of (n, 3) triples, then the head query of each, and the (2n,) answers."""
        heads, relations, tails = triples.astype(np.int64).T
        queries = cls(np.concatenate([heads, tails]), np.tile(relations, 2), np.repeat([False, True], len(triples)))
        return queries, np.concatenate([tails, heads])

    @classmethod
    def one_side(cls, triples: np.ndarray, side: str) -> tuple["Queries", np.ndarray]:
        queries, answers = cls.both_sides(triples)
        which = queries.head_side == (side == "head")
        return queries.take(which), answers[which]

    def triples(self, answers: np.ndarray) -> np.ndarray:
        """(n, 3) the triple that each query makes with its answer."""
        heads, tails = np.where(self.head_side, [answers, self.anchors], [self.anchors, answers])
        return np.stack([heads, self.relations, tails], axis=1)

    def take(self, which: np.ndarray | slice) -> "Queries":
        return Queries(*(part[which] for part in self))

    @property
    def keys(self) -> np.ndarray:
        """(n,) equal for equal queries. They sort by relation, then by side, and then by anchor."""
        return _keys(*self)

    def distinct(self) -> tuple["Queries", np.ndarray]:
        """The distinct queries in the order of their keys, and the position of each query among those."""
        _, firsts, positions = np.unique(self.keys, return_index=True, return_inverse=True)
        return self.take(firsts), positions


def _keys(anchors: np.ndarray, relations: np.ndarray, head_side: np.ndarray | bool) -> np.ndarray:
    return (relations.astype(np.int64) << 1 | head_side) << 32 | anchors


def positions_in(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where each value stands in an ascending array, or -1."""
    if not len(ordered):
        return np.full(values.shape, -1)
    positions = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return np.where(ordered[positions] == values, positions, -1)


def spans(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The numbers from each start up to its stop, one range after the other."""
    counts = stops - starts
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


class KnownAnswers:
    """For each query, a set of entities. Queries that are equal share theirs."""

    def __init__(self, set_of_query: np.ndarray, members: np.ndarray) -> None:
        """`members` holds `set << 32 | entity`, ascending and distinct."""
        self._set_of_query = set_of_query
        self._members = members

    @classmethod
    def none(cls, queries: int) -> "KnownAnswers":
        return cls(np.arange(queries), np.empty(0, np.int64))

    @classmethod
    def only(cls, answers: np.ndarray) -> "KnownAnswers":
        """For each query, its one given answer."""
        sets = np.arange(len(answers))
        return cls(sets, sets << 32 | answers)

    @classmethod
    def find(cls, queries: Queries, sources: Iterable[np.ndarray], entities: int) -> "KnownAnswers":
        """The answers that any (n, 3) array of triples in `sources` gives to the queries."""
        keys, set_of_query = np.unique(_keys(*queries), return_inverse=True)
        is_anchor = np.zeros(entities, bool)
        is_anchor[queries.anchors] = True
        members = [np.empty(0, np.int64)]
        for piece in (piece for triples in sources for piece in pieces(triples)):
            for head_side, anchor, answer in ((False, HEAD, TAIL), (True, TAIL, HEAD)):
                near = piece[is_anchor[piece[:, anchor]]]
                sets = positions_in(keys, _keys(near[:, anchor], near[:, RELATION], head_side))
                members.append((sets << 32 | near[:, answer])[sets >= 0])
        return cls(set_of_query, sorted_distinct(np.concatenate(members)))

    @property
    def members(self) -> np.ndarray:
        """Ascending `set << 32 | entity`."""
        return self._members

    def shifted_sets(self, queries: np.ndarray) -> np.ndarray:
        """(n,) `set << 32` for each of these queries."""
        return self._set_of_query[queries] << 32

    def sizes(self, queries: np.ndarray) -> np.ndarray:
        """(n,) how many answers each of these queries has."""
        sets = self.shifted_sets(queries)
        return np.searchsorted(self._members, sets + 2**32) - np.searchsorted(self._members, sets)

    def among(self, candidates: np.ndarray) -> "KnownAnswers":
        """The same sets, as positions in an ascending list of candidates. Other entities are dropped."""
        positions = positions_in(candidates, self._members & 0xFFFFFFFF)
        return KnownAnswers(self._set_of_query, (self._members >> 32 << 32 | positions)[positions >= 0])

    def with_cells(self, queries: np.ndarray, cells: np.ndarray) -> "KnownAnswers":
        """The sets of these queries, numbered from 0, and with more members as `position << 32 | entity`."""
        positions, entities = self.pairs(queries, 0, 2**31)
        members = sorted_distinct(np.concatenate([positions << 32 | entities, cells]))
        return KnownAnswers(np.arange(len(queries)), members)

    def pairs(self, queries: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The known cells of a block of scores: (positions in `queries`, entities less `start`)."""
        sets = self._set_of_query[queries] << 32
        first, last = (np.searchsorted(self._members, sets | end) for end in (start, stop))
        entities = self._members[spans(first, last)] & 0xFFFFFFFF
        return np.repeat(np.arange(len(queries)), last - first), entities - start

    def contains(self, queries: np.ndarray, entities: np.ndarray) -> np.ndarray:
        """(n,) whether each entity is a known answer of its query."""
        return positions_in(self._members, self._set_of_query[queries] << 32 | entities) >= 0


def sorted_distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique`, by sorting in place: on large integer arrays, that is much faster than its hash table."""
    values.sort()
    return values[np.concatenate([np.ones(min(1, len(values)), bool), values[1:] != values[:-1]])]
