"""What a probability is worked out from: a triple's score, and facts about its query.

A model's scores compare the answers of one query, and say little across queries. The facts make up for that. They are
the same for all answers of a query, so they cannot change its order.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from kgtrain.evidence.adjacency import Adjacency
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.known import KnownAnswers, Queries
from kgtrain.ranking.reranking import TIER, in_parts
from kgtrain.ranking.scorer import Scorer

# A query's level is taken from at most this many entities, those with the most triples, so that its cost is bounded.
_RIVALS = 2**14
# Where a re-ranker's shortlist begins to be drawn in, and the bound below which its last tier lies.
_BEND, _FLOOR = -12.0, -19.0
_FACTS = 7


class Standings(NamedTuple):
    """Of n triples, each as the answer to a query."""

    heights: ndarray  # (n,) which rise with the score within a query
    facts: ndarray  # (n, facts) of the query
    relations: ndarray  # (n,)

    def take(self, which: ndarray) -> "Standings":
        return Standings(*(part[which] for part in self))


class Gauge:
    def __init__(self, graph: KnowledgeGraph, adjacency: Adjacency) -> None:
        self._degrees, self._adjacency = graph.degrees, adjacency
        self._rivals = np.sort(
            np.argsort(-graph.degrees, kind="stable")[: min(_RIVALS, np.count_nonzero(graph.degrees))]
        )

    def standings(self, scorer: Scorer, queries: Queries, scores: ndarray, *, reranked: bool) -> Standings:
        distinct, positions = queries.distinct()
        facts = np.empty((len(distinct.anchors), _FACTS))
        for part in in_parts(distinct):
            facts[part] = self._facts(scorer, distinct.take(part))
        levels = facts[positions, 0]
        heights = _without_gaps(scores, levels) if reranked else scores - levels
        return Standings(heights, facts[positions], queries.relations)

    def _facts(self, scorer: Scorer, queries: Queries) -> ndarray:
        known, count = self._adjacency.answers(queries), len(queries.anchors)
        level, with_known, mean = self._levels(scorer, queries, known.among(self._rivals))
        which, answers = known.pairs(np.arange(count), 0, 2**31)
        answered = np.bincount(which, minlength=count)
        lead = np.bincount(which, scorer.score_cells(queries, which, answers) - level[which], count) / answered.clip(1)
        sizes = answered == 0, np.log1p(answered), np.log1p(self._degrees[queries.anchors])
        return np.stack([level, with_known - level, mean - level, lead, *sizes], axis=1)

    def _levels(self, scorer: Scorer, queries: Queries, known: KnownAnswers) -> ndarray:
        """(3, n) the rivals' soft maximum without the answers in training, the same with them, and their mean."""
        levels = np.full((3, len(queries.anchors)), -np.inf)
        levels[2] = 0
        for batch, piece, _, scores in scorer.blocks(queries, self._rivals):
            scorer.model.finish(scores)
            whole, total = scores.logsumexp(1), scores.sum(1)
            scores[tuple(map(scorer.tensor, known.pairs(batch.queries, piece.start, piece.stop)))] = -torch.inf
            tops = torch.stack([scores.logsumexp(1), whole]).cpu().numpy()
            levels[:2, batch.queries] = np.logaddexp(levels[:2, batch.queries], tops)
            levels[2, batch.queries] += total.cpu().numpy() / len(self._rivals)
        levels[0] = np.where(levels[0] > -np.inf, levels[0], levels[1])
        return levels


def _without_gaps(scores: ndarray, levels: ndarray) -> ndarray:
    """A re-ranker's scores in the same order, with its three tiers moved close together."""
    first, last = np.logaddexp(0, scores - TIER - levels), -np.logaddexp(0, levels - scores - TIER)
    listed = np.maximum(scores, _BEND) - np.log1p((_BEND - scores).clip(0))
    return np.select([scores > TIER / 2, scores < -TIER / 2], [1 + first, _FLOOR + last], listed)
