"""How far new entities are from those that a model knows."""

import numpy as np
from numpy import ndarray

from kgtrain.kg.graph import HEAD, TAIL
from kgtrain.kg.known import spans

NO_ROUTE = -1


def hops_from_known(triples: ndarray, known: int, new: int) -> ndarray:
    """(new,) the fewest of the (n, 3) triples that lead from a known entity to each new one, or `NO_ROUTE`.

    The ids below `known` are those of the known entities. The work follows the triples alone.
    """
    # Node 0 stands for all known entities.
    ends = (triples[:, [HEAD, TAIL]].astype(np.int64) - known + 1).clip(0)
    order = np.argsort(ends.ravel(), kind="stable")
    neighbours, starts = ends[:, ::-1].ravel()[order], np.searchsorted(ends.ravel()[order], np.arange(new + 2))
    hops, frontier, distance = np.full(new + 1, NO_ROUTE), np.zeros(1, np.int64), 0
    while len(frontier):
        hops[frontier], distance = distance, distance + 1
        reached = np.unique(neighbours[spans(starts[frontier], starts[frontier + 1])])
        frontier = reached[hops[reached] == NO_ROUTE]
    return hops[1:]
