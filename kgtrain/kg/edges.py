"""Adjacency lists: the edges of some triples, grouped by entity.

Triple t gives two *edges*. Edge 2t is listed under its head, and edge 2t + 1 under its tail.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from kgtrain.jit import kernel
from kgtrain.kg.graph import HEAD, TAIL


class EdgeLists(NamedTuple):
    """The list of entity e is `edges[starts[e] : starts[e + 1]]`."""

    starts: ndarray  # (entities + 1,) int64
    edges: ndarray  # (2n,) the edges' numbers, or their values

    @classmethod
    def of(
        cls, triples: ndarray, entities: int, *, order: ndarray | None = None, values: ndarray | None = None
    ) -> Self:
        """Of (n, 3) triples. Each list is ascending, or follows the (2n,) permutation `order` of the edges.

        With (2n,) `values`, those are listed in place of the numbers. That spares looking them up in a random order.
        """
        count = 2 * len(triples)
        number_type = np.uint32 if count <= 2**32 else np.int64
        starts, edges = (
            np.zeros(entities + 2, np.int64),
            np.empty(count, number_type if values is None else values.dtype),
        )
        _counting_sort(triples, order, values, starts, edges)
        return cls(starts[:-1], edges)


@kernel
def _counting_sort(
    triples: ndarray, order: ndarray | None, values: ndarray | None, starts: ndarray, edges: ndarray
) -> None:
    """`starts[e + 1]` begins as the start of list e and advances as that fills, so it ends as the next list's start."""
    for triple in triples:
        starts[triple[HEAD] + 2] += 1
        starts[triple[TAIL] + 2] += 1
    for entity in range(2, len(starts)):
        starts[entity] += starts[entity - 1]
    for position in range(len(edges)):
        edge = position if order is None else order[position]
        entity = triples[edge >> 1, TAIL if edge & 1 else HEAD]
        edges[starts[entity + 1]] = edge if values is None else values[edge]
        starts[entity + 1] += 1
