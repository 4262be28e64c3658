"""A query's candidates and their features. Both come from the vectors and the training triples alone."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from kgtrain.evidence.adjacency import Adjacency, steps_of
from kgtrain.evidence.limits import MiningLimits
from kgtrain.evidence.neighbour_features import (
    LINK_FEATURES,
    NEIGHBOUR_FEATURES,
    RandomWalk,
    Vectors,
    describe_by_neighbours,
)
from kgtrain.evidence.path_features import LONG_WEIGHT, PATH_FEATURES, PRIOR, describe_by_rules
from kgtrain.evidence.rules import Rules
from kgtrain.evidence.threads import PerThread, on_all_cores
from kgtrain.evidence.tied import TiedCandidates
from kgtrain.evidence.walking import Walk
from kgtrain.evidence.weighing import Reached
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.known import Queries
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.top import TypeFilter, best_of_each

# How many of a query's candidates are the vectors' best, and how many more the rules add.
BY_VECTORS, BY_RULES = 100, 50
_AMONG_CANDIDATES = ("log-probability", "margin to the best", "rank")
FEATURES = (
    *PATH_FEATURES,
    *NEIGHBOUR_FEATURES,
    "vectors: score",
    *(f"{source}: {what}" for source in ("vectors", "rules") for what in _AMONG_CANDIDATES),
)
_NEIGHBOURS, _SCORE = len(PATH_FEATURES), FEATURES.index("vectors: score")
VECTOR_RANK = FEATURES.index("vectors: rank")
_QUERIES_PER_TASK = 32
# Features are kept in float16.
_LARGEST_FEATURE = 6e4


class Candidates(NamedTuple):
    """The candidates of n queries. Each query has a list of C places."""

    entities: ndarray  # (n, C) with -1 in an empty place
    features: ndarray  # (n, C, features) float16
    ties: ndarray  # (n, C) int8: how the split ties it to a training triple


class CandidateFinder:
    def __init__(
        self,
        graph: KnowledgeGraph,
        adjacency: Adjacency,
        vectors: Vectors,
        rules: Mapping[int, Rules],
        limits: MiningLimits,
        tied: TiedCandidates,
    ) -> None:
        self.graph, self.adjacency = graph, adjacency
        self._vectors, self._rules, self._limits = vectors, rules, limits
        self._tied = tied
        self._kinds, self._fits = _answer_kinds(graph)
        entities = adjacency.entities
        self._memory = PerThread(
            lambda: (
                Walk.room_for(entities, limits.longest, limits.fan_out, limits.rules),
                Reached.room_for(entities),
                np.full(entities, -1, np.int32),
                RandomWalk.room_for(entities),
            )
        )

    def find(self, scorer: Scorer, queries: Queries) -> Candidates:
        """A query's answers in training are none of its candidates."""
        shape = len(queries.anchors), BY_VECTORS + BY_RULES
        entities, features = np.full(shape, -1), np.zeros((*shape, len(FEATURES)), np.float32)
        for head_side in np.unique(queries.head_side):
            which, fits = np.flatnonzero(queries.head_side == head_side), self._fits[int(head_side)]
            types = TypeFilter(self._kinds, None, fits)
            for hits in best_of_each(scorer, queries.take(which), BY_VECTORS, self.adjacency.answers, types):
                cells = which[hits.queries], hits.ranks - 1
                entities[cells], features[(*cells, _SCORE)] = hits.candidates, hits.scores

        def describe(start: int) -> None:
            part = slice(start, start + _QUERIES_PER_TASK)
            self._describe(queries.take(part), entities[part], features[part])

        for _ in on_all_cores(describe, range(0, len(entities), _QUERIES_PER_TASK)):
            pass
        rows, places = np.nonzero(entities[:, BY_VECTORS:] >= 0)
        cells = rows, BY_VECTORS + places
        features[(*cells, _SCORE)] = scorer.score_cells(queries, rows, entities[cells])
        by_source = features[..., _SCORE], features[..., LONG_WEIGHT] + features[..., PRIOR]
        features[..., _SCORE + 1 :] = np.concatenate(
            [_relative_scores(scores, entities >= 0) for scores in by_source], axis=2
        )
        if self._limits.shortest > 1:
            features[..., _NEIGHBOURS + np.array(LINK_FEATURES)] = 0
        features.clip(-_LARGEST_FEATURE, _LARGEST_FEATURE, out=features)
        return Candidates(entities, features.astype(np.float16), self._tied.among(queries, entities))

    def _describe(self, queries: Queries, entities: ndarray, features: ndarray) -> None:
        walk, reached, places, random_walk = self._memory.get()
        asked = zip(queries.anchors.tolist(), steps_of(queries).tolist(), strict=True)
        for (anchor, step), candidates, out in zip(asked, entities, features, strict=True):
            if rules := self._rules.get(step):
                arrays = rules.tree, rules.weights, rules.lengths, rules.confidences, rules.band_confidences
                types, memory = (self._kinds, self._fits[step % 2, step // 2]), (walk, reached, places)
                describe_by_rules(self.adjacency, arrays, (anchor, step), types, memory, candidates, BY_VECTORS, out)
            describe_by_neighbours(
                self.adjacency, self._vectors, (anchor, step), (random_walk, places), candidates, out[:, _NEIGHBOURS:]
            )


def _answer_kinds(graph: KnowledgeGraph) -> tuple[ndarray, ndarray]:
    """Each entity's kind, and (2, relations, kinds) whether a kind can answer a tail query, and a head query.

    The kinds are the types, and one more that never fits. It has the entities that are only in held-out triples.
    """
    if graph.types is None:
        kinds, fits = np.zeros(len(graph.entities), np.int32), np.ones((2, len(graph.relations), 1), bool)
    else:
        kinds, fits = graph.types.ids, graph.relation_types[::-1]
    return np.where(graph.degrees > 0, kinds, fits.shape[2]).astype(np.int32), np.pad(fits, ((0, 0), (0, 0), (0, 1)))


def _relative_scores(scores: ndarray, is_filled: ndarray) -> ndarray:
    """(n, C, 3) the log-probability, margin and log rank of (n, C) scores within their query. Ties share a rank."""
    scores = np.where(is_filled, scores.astype(np.float64), -1e300)
    margins = scores - scores.max(1, keepdims=True)
    log_probabilities = margins - np.log(np.exp(margins).sum(1, keepdims=True))
    order = np.argsort(-scores, axis=1)
    is_new = np.diff(np.take_along_axis(scores, order, 1), axis=1, prepend=np.inf) != 0
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, np.maximum.accumulate(is_new * np.arange(scores.shape[1]), axis=1), 1)
    return np.stack([log_probabilities.clip(-30), margins.clip(-30), np.log1p(ranks)], axis=2) * is_filled[..., None]
