"""The examples for default probabilities: what `predict` would list if only the training triples were known.

A row is true if it is a validation triple. Nearly all queries have no such answer, and nearly all rows are false, so
both are sampled. A weight then says how many rows of all lists an example stands for.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from kgtrain.calibration.classification import classification
from kgtrain.calibration.features import FeatureExtractor, ScoreFeatures
from kgtrain.calibration.fitting import FEWEST
from kgtrain.calibration.odds import OddsMap, probabilities
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.known import KnownAnswers, Queries
from kgtrain.ranking.ranker import Ranker
from kgtrain.ranking.top import Hits, Nonsense, TypeFilter, search_of_each

# How far down each list the fit looks, and the part of it that the summary is about.
_DEPTH, _TOP = 100, 10
# Queries with a validation answer, and as many without. A large model affords fewer, by the products that they take.
_MOST_QUERIES, _LEAST_QUERIES, _PRODUCTS = 3000, 500, 1e12
_POOL, _FOLDS = 200_000, 3
# False rows are all kept down to this rank, and then ever more rarely.
_WHOLE_RANKS = 2


def _sampled(preferences: ndarray, count: int, generator: np.random.Generator) -> tuple[ndarray, ndarray]:
    """The positions of about `count` items, and the chance that each had."""
    chances = np.ones(len(preferences))
    if len(preferences) > count:
        chances = (count * preferences / preferences.sum()).clip(max=1)
    return (chosen := np.flatnonzero(generator.random(len(chances)) < chances)), chances[chosen]


class ListedQueries:
    """A weighted sample of all queries of one side. `true` are the (n, 3) validation triples."""

    def __init__(
        self, graph: KnowledgeGraph, true: ndarray, side: str, extractor: FeatureExtractor, width: int
    ) -> None:
        if len(true) < FEWEST:
            raise InputError(
                f"probabilities are fitted on at least {FEWEST} validation triples, and there are {len(true)}. "
                "Hold out more triples."
            )
        self.graph, self.true, self.extractor, self._head_side = graph, true, extractor, side == "head"
        self.types = None
        if graph.types is not None:  # An anchor that the user names may have any type.
            self.types = TypeFilter(graph.types.ids, None, graph.relation_types[int(side == "tail")])
        generator = np.random.default_rng(0)
        count = int(np.clip(_PRODUCTS / (np.count_nonzero(graph.degrees) * width), _LEAST_QUERIES, _MOST_QUERIES))
        answered = Queries.one_side(true, side)[0].distinct()[0]
        answered = answered.take(
            (graph.degrees[answered.anchors] > 0) & (graph.relation_counts[answered.relations] > 0)
        )
        pool, stands_for = self._pool(generator)
        is_other = ~np.isin(pool.keys, answered.keys)
        pool, stands_for = pool.take(is_other), stands_for[is_other]
        # The queries that are likely to gain an answer are the ones to tell from those that have gained one.
        preferences = stands_for * np.exp(0.5 * extractor.missing_answers.log_chances(pool))
        first, first_chances = _sampled(np.ones(len(answered.anchors)), count, generator)
        second, second_chances = _sampled(preferences, count, generator)
        self.queries = Queries(*map(np.concatenate, zip(answered.take(first), pool.take(second), strict=True)))
        self.weights = np.concatenate([1 / first_chances, stands_for[second] / second_chances])

    def _pool(self, generator: np.random.Generator) -> tuple[Queries, ndarray]:
        """Many queries, and how many each stands for. Those with answers in training are rare, so are drawn apart."""
        adjacency = self.extractor.adjacency
        entities, relations = np.flatnonzero(self.graph.degrees), np.flatnonzero(self.graph.relation_counts)

        def drawn(total: int) -> tuple[ndarray, ndarray]:
            count = min(total, _POOL)
            return generator.choice(total, count, replace=False), np.full(count, total / count)

        def queries(anchors: ndarray, of_relations: ndarray) -> Queries:
            return Queries(anchors, of_relations.astype(np.int64), np.full(len(anchors), self._head_side))

        groups, group_weights = drawn(len(adjacency.steps))
        known = queries(np.searchsorted(adjacency.first_group, groups, "right") - 1, adjacency.steps[groups] // 2)
        is_of_side = adjacency.steps[groups] % 2 == self._head_side
        pairs, pair_weights = drawn(len(entities) * len(relations))
        random = queries(entities[pairs // len(relations)], relations[pairs % len(relations)])
        is_empty = adjacency.answer_counts(random) == 0
        parts = zip(known.take(is_of_side), random.take(is_empty), strict=True)
        return Queries(*map(np.concatenate, parts)), np.append(group_weights[is_of_side], pair_weights[is_empty])


class ListedSet:
    """A sample of the rows that a ranker lists for the queries."""

    def __init__(self, asked: ListedQueries, ranker: Ranker, nonsense: Nonsense) -> None:
        graph, extractor = asked.graph, asked.extractor
        search = search_of_each(asked.queries, _DEPTH, extractor.adjacency.answers, asked.types)
        hits = Hits(*map(np.concatenate, zip(*ranker.top(replace(search, nonsense=nonsense)), strict=True)))
        answers = KnownAnswers.find(asked.queries, [asked.true], len(graph.entities))
        is_true, ranks = answers.contains(hits.queries, hits.candidates), hits.ranks
        chances = np.where(is_true, 1, (_WHOLE_RANKS / ranks).clip(max=1))
        is_kept = np.random.default_rng(0).random(len(chances)) < chances
        hits, self.is_true, self._is_top = hits.take(is_kept), is_true[is_kept], ranks[is_kept] <= _TOP
        # No curve fits all ranks exactly, and the first ones matter most.
        self._emphasis = np.sqrt((_WHOLE_RANKS / ranks[is_kept]).clip(max=1))
        self._weights, self._folds = asked.weights[hits.queries] / chances[is_kept], hits.queries % _FOLDS
        queries, scores = asked.queries.take(hits.queries), hits.scores.copy()
        # The ranker may have been fitted on the true rows.
        scores[self.is_true] = ranker.out_of_fold().score(queries.take(self.is_true), hits.candidates[self.is_true])
        self._features: ScoreFeatures = extractor.features(ranker, queries, scores)
        self._relations = len(graph.relations)

    def fit(self, which: ndarray | slice = slice(None)) -> OddsMap:
        weights = (self._weights * self._emphasis)[which]
        return OddsMap.fit(self._features.take(which), self.is_true[which], self._relations, weights)

    def cross_validated(self) -> dict[str, Any]:
        """Over the top of each list, with its probabilities from a map that was fitted without that list."""
        chances = np.empty(len(self.is_true))
        for is_left_out in (self._folds == fold for fold in range(_FOLDS)):
            chances[is_left_out] = probabilities(self.fit(~is_left_out).log_odds(self._features.take(is_left_out)))
        chances, is_true, weights = (each[self._is_top] for each in (chances, self.is_true, self._weights))
        sums = {"top": _TOP, "expected": float(chances @ weights), "found": float(is_true @ weights)}
        return classification(chances, is_true, weights) | sums
