"""One order over all entities, for a model whose best candidates get new scores.

It has three tiers. A query's answers in training come first, since they are known to be true. Its *shortlist* follows,
with log-probabilities as scores. All other entities come last. In the outer tiers, the vectors' order holds.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from kgtrain.console import progress
from kgtrain.kg.known import KnownAnswers, Queries, positions_in, spans
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.task import RankingTask

# What is added to the vectors' score in the first tier, and taken from it in the last.
TIER = 1000.0
QUERIES_AT_ONCE = 1024


def in_parts(queries: Queries) -> list[ndarray]:
    """The positions of the queries, some at a time. Equal queries, and those of one relation, come together."""
    order = np.argsort(queries.keys, kind="stable")
    return [order[start : start + QUERIES_AT_ONCE] for start in range(0, len(order), QUERIES_AT_ONCE)]


def _shifted(scores: ndarray, shift: ndarray | float) -> ndarray:
    """In float64, which keeps fp32 scores apart. Huge ones are drawn in, so that they stay in their tier."""
    scores, bound = scores.astype(np.float64), 0.4 * TIER
    return shift + scores.clip(-bound, bound) + np.sign(scores) * np.log1p((np.abs(scores) - bound).clip(0))


def in_last_tier(scores: ndarray) -> ndarray:
    return _shifted(scores, -TIER)


class Shortlists(NamedTuple):
    """Some cells of some queries, with their scores."""

    cells: ndarray  # ascending `query << 32 | entity`
    scores: ndarray  # float64

    @classmethod
    def of(cls, queries: ndarray, entities: ndarray, scores: ndarray) -> "Shortlists":
        order = np.argsort(cells := queries << 32 | entities)
        return cls(cells[order], scores[order].clip(-TIER / 2))

    @property
    def queries(self) -> ndarray:
        return self.cells >> 32

    @property
    def entities(self) -> ndarray:
        return self.cells & 0xFFFFFFFF

    def cells_of(self, queries: ndarray) -> ndarray:
        """Those of some ascending queries, which are numbered anew from 0."""
        positions = positions_in(queries, self.queries)
        return (positions << 32 | self.entities)[positions >= 0]

    def scores_of(self, queries: ndarray, entities: ndarray) -> ndarray:
        """(n,) with NaN for a cell that is not listed."""
        return np.append(self.scores, np.nan)[positions_in(self.cells, queries << 32 | entities)]


class Reranking(NamedTuple):
    trained: Callable[[Queries], KnownAnswers]
    # It is told the answers only so that it can choose a judge who never saw them.
    shortlists: Callable[[Scorer, Queries, ndarray | None], Shortlists]

    def upper_tiers(
        self, scorer: Scorer, queries: Queries, answers: ndarray | None, *, with_trained: bool
    ) -> Shortlists:
        """The shortlists, and the first tier too unless the caller leaves that out anyway."""
        lists = self.shortlists(scorer, queries, answers)
        if not with_trained:
            return lists
        which, entities = self.trained(queries).pairs(np.arange(len(queries.anchors)), 0, 2**31)
        first_tier = which, entities, _shifted(scorer.score_cells(queries, which, entities), TIER)
        return Shortlists.of(
            *map(np.concatenate, zip((lists.queries, lists.entities, lists.scores), first_tier, strict=True))
        )

    def score_cells(
        self, scorer: Scorer, queries: Queries, lists: Shortlists, which: ndarray, entities: ndarray
    ) -> ndarray:
        """(k,) the scores of any cells, given the queries' shortlists."""
        scores = lists.scores_of(which, entities)
        if len(rest := np.flatnonzero(np.isnan(scores))):
            shifts = np.where(self.trained(queries).contains(which[rest], entities[rest]), TIER, -TIER)
            scores[rest] = _shifted(scorer.score_cells(queries, which[rest], entities[rest]), shifts)
        return scores

    def score_pairs(
        self, scorer: Scorer, queries: Queries, answers: ndarray, *, tells_answers: bool = False
    ) -> ndarray:
        """(n,) the score of each query's answer. Unless the answers are told, equal queries share one shortlist."""
        scores, everyone = np.empty(len(answers)), np.arange(len(answers))
        asked, positions = (queries, everyone) if tells_answers else queries.distinct()
        by_query = np.argsort(positions, kind="stable")
        starts = np.searchsorted(positions, np.arange(len(asked.anchors) + 1), sorter=by_query)
        with progress("re-ranking", len(asked.anchors), " queries", delay=1) as bar:
            for part in in_parts(asked):
                some, pairs = asked.take(part), by_query[spans(starts[part], starts[part + 1])]
                lists = self.shortlists(scorer, some, answers[part] if tells_answers else None)
                which = np.repeat(np.arange(len(part)), starts[part + 1] - starts[part])
                scores[pairs] = self.score_cells(scorer, some, lists, which, answers[pairs])
                bar.update(len(part))
        return scores

    def count_and_score(self, scorer: Scorer, task: RankingTask, *, is_filtered: bool) -> tuple[ndarray, ndarray]:
        """What `RankingTask.count_ahead` gives, and the (n,) scores of the answers."""
        counts, scores = np.zeros((len(task.answers), 3), np.int64), np.empty(len(task.answers))
        with progress("re-ranking", len(counts), " queries", delay=1) as bar:
            for which in in_parts(task.queries):
                queries, answers = task.queries.take(which), task.answers[which]
                lists = self.upper_tiers(scorer, queries, answers, with_trained=not is_filtered)
                scores[which] = own = self.score_cells(scorer, queries, lists, np.arange(len(which)), answers)
                counts[which] = count_listed(task, which, lists, own)
                # An answer in the last tier also meets the rest of that.
                if len(last := np.flatnonzero(own < -TIER / 2)):
                    counts[which[last]] += task.of_queries(which[last], lists.cells_of(last)).count_ahead(scorer)
                bar.update(len(which))
        return counts, scores


def count_listed(task: RankingTask, which: ndarray, lists: Shortlists, own: ndarray) -> ndarray:
    """(n, 3) counts among the listed cells of the task's queries `which`, whose answers have the scores `own`."""
    competes = task.competes(which[lists.queries], lists.entities)
    queries = lists.queries[competes]
    return count_gaps(queries, lists.scores[competes] - own[queries], len(which))


def count_gaps(queries: ndarray, gaps: ndarray, count: int) -> ndarray:
    """(count, 3) from the (k,) gaps by which some candidates outscore the answers of their (k,) queries."""
    return np.stack([np.bincount(queries[test], minlength=count) for test in (gaps > 0, gaps == 0, np.isinf(gaps))], 1)
