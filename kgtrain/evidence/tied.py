"""Candidates that a split of kgtrain's could never have held out, because it ties them to a training triple.

No validation answer is such a candidate, and only the split made that so. The combiner is therefore fitted without
them, and it does not move them. The missing twin of a training triple comes first, since the graph nearly always has
it. Any other keeps the place that the vectors gave it.
"""

from collections import defaultdict

import numpy as np
from numpy import ndarray

from kgtrain.evidence.adjacency import Adjacency, steps_of
from kgtrain.kg.graph import Ties
from kgtrain.kg.known import Queries, spans
from kgtrain.kg.twins import Twins, spelled_out

FREE, TIED, IMPLIED = range(3)


class TiedCandidates:
    def __init__(self, adjacency: Adjacency, ties: Ties | None, twins: Twins | None) -> None:
        """`twins` are those of the training triples, where there are ties."""
        self._adjacency, self._by_pairs = adjacency, ties == "pairs"
        self._steps = {TIED: _twin_steps(twins.links), IMPLIED: _twin_steps(twins.implications)} if twins else {}

    def among(self, queries: Queries, entities: ndarray) -> ndarray:
        """(n, C) whether each of the queries' (n, C) candidates is FREE, TIED or IMPLIED."""
        found, (first_group, steps, first_edge, neighbours) = np.zeros(entities.shape, np.int8), self._adjacency
        for row, (anchor, step) in enumerate(zip(queries.anchors.tolist(), steps_of(queries).tolist(), strict=True)):
            if self._by_pairs or step in self._steps.get(TIED, ()):
                groups = np.arange(first_group[anchor], first_group[anchor + 1])
                chosen = {tie: groups[np.isin(steps[groups], each.get(step, ()))] for tie, each in self._steps.items()}
                for tie, some in sorted((chosen | ({TIED: groups} if self._by_pairs else {})).items()):
                    found[row, np.isin(entities[row], neighbours[spans(first_edge[some], first_edge[some + 1])])] = tie
        return found


def _twin_steps(links: ndarray) -> dict[int, list[int]]:
    """By the step of each link's second relation, the steps of its first that lead to the same entity."""
    steps = defaultdict(list)
    for relation, other, is_opposite in spelled_out(links):
        for backwards in (0, 1):
            steps[2 * other + backwards].append(2 * relation + (backwards ^ is_opposite))
    return dict(steps)


def at_vectors_places(scores: ndarray, vector_ranks: ndarray, is_tied: ndarray, is_filled: ndarray) -> ndarray:
    """(n, C) scores, in which each tied candidate has as many candidates ahead of it as the vectors put there."""
    scores = scores.astype(np.float64)
    for row in np.flatnonzero(is_tied.any(1)):
        listed = np.flatnonzero(is_filled[row])
        listed = listed[np.argsort(vector_ranks[row, listed], kind="stable")]
        is_kept = is_tied[row, listed]
        kept, free = np.flatnonzero(is_kept), np.flatnonzero(~is_kept)
        if not len(free):
            scores[row, listed] = -kept
            continue
        # The others fill the free places in their new order. A tied one gets a score between its neighbours'.
        between = np.interp(kept, free, np.sort(scores[row, listed[free]])[::-1])
        scores[row, listed[kept]] = between + kept.clip(free[0], free[-1]) - kept
    return scores
