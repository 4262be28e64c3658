"""What a probability is worked out from: a triple's score, and features of its query.

A model's scores compare the answers of one query, and say little across queries. The query's features make up for
that. They are the same for all its answers, so they cannot change their order.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from kgtrain.calibration.missing_answers import MissingAnswers
from kgtrain.evidence.adjacency import Adjacency
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.known import KnownAnswers, Queries
from kgtrain.ranking.ranker import Ranker
from kgtrain.ranking.reranking import in_parts
from kgtrain.ranking.scorer import Scorer

# A query's baseline is taken from at most this many entities, those with the most triples, so that its cost is bounded.
_REFERENCE_ENTITIES = 2**14
_QUERY_FEATURES = 8


class ScoreFeatures(NamedTuple):
    """Of n triples, each as the answer to a query."""

    margins: ndarray  # (n,) as `Ranker.margins` gives them
    of_queries: ndarray  # (n, features)
    relations: ndarray  # (n,)

    def take(self, which: ndarray | slice) -> "ScoreFeatures":
        return ScoreFeatures(*(part[which] for part in self))

    def of_the_model(self) -> "ScoreFeatures":
        """Without the chance that the query gains an answer. It says nothing where each query is given a true one."""
        return self._replace(of_queries=self.of_queries[:, :-1])


class FeatureExtractor:
    def __init__(self, graph: KnowledgeGraph, adjacency: Adjacency, missing_answers: MissingAnswers) -> None:
        self._degrees, self.adjacency, self.missing_answers = graph.degrees, adjacency, missing_answers
        self._reference = np.sort(
            np.argsort(-graph.degrees, kind="stable")[: min(_REFERENCE_ENTITIES, np.count_nonzero(graph.degrees))]
        )

    def features(self, ranker: Ranker, queries: Queries, scores: ndarray) -> ScoreFeatures:
        """For the (n,) scores that the ranker gave to an answer of each query."""
        distinct, positions = queries.distinct()
        of_queries = np.empty((len(distinct.anchors), _QUERY_FEATURES))
        for part in in_parts(distinct):
            of_queries[part] = self._query_features(ranker.scorer, distinct.take(part))
        margins = ranker.margins(queries, scores, of_queries[positions, 0])
        return ScoreFeatures(margins, of_queries[positions], queries.relations)

    def _query_features(self, scorer: Scorer, queries: Queries) -> ndarray:
        """(n, features). *Known* answers are those in training."""
        known, count = self.adjacency.answers(queries), len(queries.anchors)
        baseline, with_known, mean = self._baselines(scorer, queries, known.among(self._reference))
        which, answers = known.pairs(np.arange(count), 0, 2**31)
        answered = np.bincount(which, minlength=count)
        known_margins = scorer.score_cells(queries, which, answers) - baseline[which]
        mean_known_margin = np.bincount(which, known_margins, count) / answered.clip(1)
        sizes = answered == 0, np.log1p(answered), np.log1p(self._degrees[queries.anchors])
        of_scores = baseline, with_known - baseline, mean - baseline, mean_known_margin
        return np.stack([*of_scores, *sizes, self.missing_answers.log_chances(queries)], axis=1)

    def _baselines(self, scorer: Scorer, queries: Queries, known: KnownAnswers) -> ndarray:
        """(3, n) over the reference entities: the log-sum-exp without and with the known answers, and the mean."""
        baselines = np.full((3, len(queries.anchors)), -np.inf)
        baselines[2] = 0
        for batch, piece, _, scores in scorer.blocks(queries, self._reference):
            scorer.model.finish(scores)
            whole, total = scores.logsumexp(1), scores.sum(1)
            scores[tuple(map(scorer.tensor, known.pairs(batch.queries, piece.start, piece.stop)))] = -torch.inf
            tops = torch.stack([scores.logsumexp(1), whole]).cpu().numpy()
            baselines[:2, batch.queries] = np.logaddexp(baselines[:2, batch.queries], tops)
            baselines[2, batch.queries] += total.cpu().numpy() / len(self._reference)
        baselines[0] = np.where(baselines[0] > -np.inf, baselines[0], baselines[1])
        return baselines
