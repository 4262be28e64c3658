"""Drawing triples that are presumably false."""

import numpy as np
from numpy import ndarray

from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import HEAD, TAIL, KnowledgeGraph

_TRIES = 20


def is_known(graph: KnowledgeGraph, triples: ndarray) -> ndarray:
    """(n,) by the training and validation triples. Those for testing must influence nothing."""
    return occur_in(triples, graph.train) | occur_in(triples, graph.valid)


def corrupted(graph: KnowledgeGraph, triples: ndarray, side: str) -> ndarray:
    """Each of (n, 3) triples with a random trained entity on that side, of the same type if there are types.

    A triple is left out if all its draws are known to be true.
    """
    column = HEAD if side == "head" else TAIL
    generator, trained = np.random.default_rng(0), np.flatnonzero(graph.degrees)
    kinds = np.zeros(len(graph.entities), int) if graph.types is None else graph.types.ids
    pool = trained[np.argsort(kinds[trained], kind="stable")]
    first, stop = (np.searchsorted(kinds[pool], kinds[triples[:, column]], end) for end in ("left", "right"))
    drawn, is_open = triples.copy(), np.ones(len(triples), bool)
    for _ in range(_TRIES):
        if len(rows := np.flatnonzero(is_open & (stop > first))):
            drawn[rows, column] = pool[generator.integers(first[rows], stop[rows])]
            is_open[rows] = is_known(graph, drawn[rows])
    return drawn[~is_open]
