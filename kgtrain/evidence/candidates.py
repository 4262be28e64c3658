"""A query's candidates and their features. They come from the vectors, the training triples and entities' features."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from kgtrain.evidence.adjacency import Adjacency
from kgtrain.evidence.by_features import COLD_PLACES, WARM_PLACES, FeatureEvidence, QueryKey
from kgtrain.evidence.columns import COLUMN, COLUMNS, OF_THE_GRAPH, make_cold, relative_scores
from kgtrain.evidence.limits import MiningLimits
from kgtrain.evidence.neighbour_features import (
    LINK_FEATURES,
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

# How many of a query's candidates are the vectors' best, and how many more the rules add. Features add theirs between.
BY_VECTORS, BY_RULES = 100, 50
_NEIGHBOURS, _SCORE, _OF_FEATURES = len(PATH_FEATURES), COLUMN["vectors: score"], len(OF_THE_GRAPH)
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
        by_features: FeatureEvidence | None,
    ) -> None:
        self.by_features, self.columns = by_features, len(COLUMNS if by_features else OF_THE_GRAPH)
        self.places = BY_VECTORS + BY_RULES + (WARM_PLACES + COLD_PLACES if by_features else 0)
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

    def find(self, scorer: Scorer, queries: Queries, *, lists_cold: bool = True) -> Candidates:
        """A query's answers in training are none of its candidates. Only features can list a cold entity."""
        shape, by_features = (len(queries.anchors), self.places), self.by_features
        entities, features = np.full(shape, -1), np.zeros((*shape, self.columns), np.float32)
        is_cold = np.zeros(len(entities), bool)
        if by_features:
            is_cold = by_features.is_cold[queries.anchors] & (by_features.keys.scales[queries.anchors] > 0)
        for head_side in np.unique(queries.head_side[~is_cold]):
            which, fits = np.flatnonzero((queries.head_side == head_side) & ~is_cold), self._fits[int(head_side)]
            types = TypeFilter(self._kinds, None, fits)
            for hits in best_of_each(scorer, queries.take(which), BY_VECTORS, self.adjacency.answers, types):
                cells = which[hits.queries], hits.ranks - 1
                entities[cells], features[(*cells, _SCORE)] = hits.candidates, hits.scores
        keys = by_features.query_keys(self.adjacency, queries) if by_features else []

        def describe(start: int) -> None:
            for row in range(start, min(len(entities), start + _QUERIES_PER_TASK)):
                query = int(queries.anchors[row]), int(2 * queries.relations[row] + queries.head_side[row])
                self._describe(query, keys[row] if keys else None, entities[row], features[row], lists_cold)

        for _ in on_all_cores(describe, range(0, len(entities), _QUERIES_PER_TASK)):
            pass
        rows, places = np.nonzero(entities[:, BY_VECTORS:] >= 0)
        cells = rows, BY_VECTORS + places
        features[(*cells, _SCORE)] = scorer.score_cells(queries, rows, entities[cells])
        self._complete(features, entities, is_cold)
        return Candidates(entities, features.astype(np.float16), self._tied.among(queries, entities))

    def _describe(
        self, query: tuple[int, int], key: QueryKey | None, candidates: ndarray, out: ndarray, lists_cold: bool
    ) -> None:
        (walk, reached, places, random_walk), step = self._memory.get(), query[1]
        fits, given = self._fits[step % 2, step // 2], self.places - BY_RULES
        if self.by_features and key:
            suggested = self.by_features.suggest(self.adjacency, query, key, fits, lists_cold=lists_cold)
            new = suggested[(suggested[:, None] != candidates[:BY_VECTORS]).all(1)]
            candidates[BY_VECTORS : BY_VECTORS + len(new)] = new
        if rules := self._rules.get(step):
            arrays = rules.tree, rules.weights, rules.lengths, rules.confidences, rules.band_confidences
            memory = walk, reached, places
            describe_by_rules(self.adjacency, arrays, query, (self._kinds, fits), memory, candidates, given, out)
        describe_by_neighbours(
            self.adjacency, self._vectors, query, (random_walk, places), candidates, out[:, _NEIGHBOURS:]
        )
        if self.by_features and key:
            self.by_features.describe(self.adjacency, query, key, candidates, suggested, out[:, _OF_FEATURES:])

    def _complete(self, features: ndarray, entities: ndarray, are_anchors_cold: ndarray) -> None:
        """Add how each candidate stands among the others of its query."""
        is_filled = is_warm = entities >= 0
        if self.by_features:
            is_warm = is_filled & ~self.by_features.is_cold[entities]
        by_source = features[..., _SCORE], features[..., LONG_WEIGHT] + features[..., PRIOR]
        relative = [relative_scores(scores, is_warm) for scores in by_source]
        features[..., _SCORE + 1 : _OF_FEATURES] = np.concatenate(relative, axis=2)
        if self.by_features:
            first = COLUMN["features: log-probability"]
            features[..., first : first + 3] = relative_scores(features[..., COLUMN["features: score"]], is_filled)
            if are_anchors_cold.any() or (is_filled != is_warm).any():
                make_cold(features, is_filled, are_anchors_cold, ~is_warm)
        if self._limits.shortest > 1:
            features[..., _NEIGHBOURS + np.array(LINK_FEATURES)] = 0
        features.clip(-_LARGEST_FEATURE, _LARGEST_FEATURE, out=features)


def _answer_kinds(graph: KnowledgeGraph) -> tuple[ndarray, ndarray]:
    """Each entity's kind, and (2, relations, kinds) whether a kind can answer a tail query, and a head query.

    The kinds are the types, and one more that never fits. It has the entities that are only in held-out triples.
    """
    if graph.types is None:
        kinds, fits = np.zeros(len(graph.entities), np.int32), np.ones((2, len(graph.relations), 1), bool)
    else:
        kinds, fits = graph.types.ids, graph.relation_types[::-1]
    return np.where(graph.degrees > 0, kinds, fits.shape[2]).astype(np.int32), np.pad(fits, ((0, 0), (0, 0), (0, 1)))
