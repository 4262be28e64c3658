"""The training triples as a graph to walk in.

A *step* is a relation with a direction: 2r goes along r, and 2r + 1 against it. So `step ^ 1` is the way back.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from kgtrain.jit import helper, kernel
from kgtrain.kg.edges import EdgeLists
from kgtrain.kg.graph import HEAD, RELATION, TAIL, pieces
from kgtrain.kg.known import KnownAnswers, Queries, spans


class Adjacency(NamedTuple):
    """An entity's edges come in groups, one for each step that it can take. Steps and neighbours are ascending."""

    first_group: ndarray  # (entities + 1,)
    steps: ndarray  # (groups,) int32
    first_edge: ndarray  # (groups + 1,)
    neighbours: ndarray  # (edges,) int32

    @classmethod
    def of(cls, triples: ndarray, entities: int) -> "Adjacency":
        """A triple that is repeated gives one edge each way."""
        starts, edges = EdgeLists.of(triples, entities, values=_packed_edges(triples))
        _sort_each(starts, starts[1:], edges)
        return cls._grouped(starts, edges)

    def extended(self, triples: ndarray, entities: int) -> "Adjacency":
        """With a few more triples, among that many entities. Only the lists that they touch are sorted again."""
        starts = np.pad(self.first_edge[self.first_group], (0, entities - self.entities), "edge")
        edges = np.repeat(self.steps.astype(np.int64) << 32, np.diff(self.first_edge)) | self.neighbours
        order = np.argsort(ends := triples[:, [HEAD, TAIL]].ravel())
        edges = np.insert(edges, starts[ends[order]], _packed_edges(triples)[order])
        starts[1:] += np.bincount(ends, minlength=entities).cumsum()
        _sort_each(starts[touched := np.unique(ends)], starts[touched + 1], edges)
        return self._grouped(starts, edges)

    @classmethod
    def _grouped(cls, starts: ndarray, edges: ndarray) -> "Adjacency":
        first_group, first_edge = np.zeros(len(starts), np.int64), np.empty(len(edges) + 1, np.int64)
        steps, neighbours = np.empty(len(edges), np.int32), np.empty(len(edges), np.int32)
        groups = _group_edges(starts, edges, first_group, steps, first_edge, neighbours)
        return cls(first_group, steps[:groups], first_edge[: groups + 1], neighbours[: first_edge[groups]])

    @property
    def entities(self) -> int:
        return len(self.first_group) - 1

    def answers(self, queries: Queries) -> KnownAnswers:
        """The answers that the training triples give to these queries."""
        ranges, sets = self._edge_ranges(queries), np.arange(len(queries.anchors))
        return KnownAnswers(sets, np.repeat(sets, ranges[1] - ranges[0]) << 32 | self.neighbours[spans(*ranges)])

    def answer_counts(self, queries: Queries) -> ndarray:
        """(n,) how many of those each has."""
        starts, stops = self._edge_ranges(queries)
        return stops - starts

    def _edge_ranges(self, queries: Queries) -> ndarray:
        ranges = np.empty((2, len(queries.anchors)), np.int64)
        _find_edges(self, queries.anchors, steps_of(queries), ranges)
        return ranges


def steps_of(queries: Queries) -> ndarray:
    """(n,) the step from each query's anchor to its answers."""
    return 2 * queries.relations + queries.head_side


def _packed_edges(triples: ndarray) -> ndarray:
    """(2n,) `step << 32 | neighbour` of each edge."""
    packed = np.empty((len(triples), 2), np.int64)
    for piece, out in zip(pieces(triples), pieces(packed), strict=True):
        forward = piece[:, RELATION].astype(np.int64) << 33
        out[:, 0], out[:, 1] = forward | piece[:, TAIL], forward | 1 << 32 | piece[:, HEAD]
    return packed.ravel()


@partial(kernel, _nrt=True)  # Sorting allocates.
def _sort_each(starts: ndarray, stops: ndarray, edges: ndarray) -> None:
    for number in range(len(stops)):
        edges[starts[number] : stops[number]].sort()


@kernel
def _group_edges(
    starts: ndarray, edges: ndarray, first_group: ndarray, steps: ndarray, first_edge: ndarray, neighbours: ndarray
) -> int:
    """Fill an `Adjacency`'s arrays from sorted lists of `step << 32 | neighbour`. Gives the number of groups."""
    groups = count = 0
    for entity in range(len(first_group) - 1):
        last = -1
        for edge in edges[starts[entity] : starts[entity + 1]]:
            if edge >> 32 != last >> 32:
                steps[groups], first_edge[groups] = edge >> 32, count
                groups += 1
            if edge != last:
                neighbours[count] = edge & 0xFFFFFFFF
                count += 1
            last = edge
        first_group[entity + 1] = groups
    first_edge[groups] = count
    return groups


@helper
def edges_by(graph: Adjacency, entity: int, step: int) -> tuple[int, int]:
    """Where the entity's edges of one step start and stop."""
    group = graph.first_group[entity]
    left = graph.first_group[entity + 1] - group
    if not left:
        return 0, 0
    while left > 1:  # Walks spend most of their time in this binary search, so it has no branch to mispredict.
        half = left >> 1
        group += half * (graph.steps[np.uint64(group + half)] <= step)
        left -= half
    return graph.first_edge[group], graph.first_edge[group + (graph.steps[group] == step)]


@kernel
def _find_edges(graph: Adjacency, anchors: ndarray, steps: ndarray, ranges: ndarray) -> None:
    for query in range(len(anchors)):
        ranges[0, query], ranges[1, query] = edges_by(graph, anchors[query], steps[query])


@helper
def count_by(graph: Adjacency, entity: int, step: int) -> int:
    start, stop = edges_by(graph, entity, step)
    return stop - start


@helper
def all_edges(graph: Adjacency, entity: int) -> tuple[int, int]:
    return graph.first_edge[graph.first_group[entity]], graph.first_edge[graph.first_group[entity + 1]]


@helper
def degree(graph: Adjacency, entity: int) -> int:
    start, stop = all_edges(graph, entity)
    return stop - start


@helper
def spread_position(number: int, taken: int, size: int, salt: int) -> int:
    """Where the `number`th of `taken` evenly spread picks lies among `size` things. The salt shifts them all."""
    return number if taken == size else (number * size + salt * 40503 % size) // taken
