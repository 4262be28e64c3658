"""The ranker that gives new scores to the best candidates of the vectors.

Its order has three tiers. A query's answers in training come first, since they are known to be true. Its *shortlist*
follows, with log-probabilities as scores. All other entities come last. In the outer tiers, the vectors' order holds.

The combiner shares a probability of 1 among each shortlist, even if the query is absurd. So that scores hold across
queries, this is multiplied by the chance that the query has a missing answer at all.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from kgtrain.console import progress
from kgtrain.kg.graph import KnowledgeGraph, no_triples
from kgtrain.kg.known import KnownAnswers, Queries, positions_in, spans
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.ranking.ranker import Ranker
from kgtrain.ranking.task import ListedTask, RankingTask, count_gaps
from kgtrain.ranking.top import CANDIDATE, Cells, Hits, OnProgress, Search

# What is added to the vectors' score in the first tier, and taken from it in the last.
TIER = 1000.0
QUERIES_AT_ONCE = 1024
# For calibration, shortlisted scores below the first are compressed, and the last tier lies below the second.
_COMPRESSED_BELOW, _LAST_TIER_BELOW = -12.0, -19.0


def in_parts(queries: Queries) -> list[ndarray]:
    """The positions of the queries, some at a time. Equal queries, and those of one relation, come together."""
    order = np.argsort(queries.keys, kind="stable")
    return [order[start : start + QUERIES_AT_ONCE] for start in range(0, len(order), QUERIES_AT_ONCE)]


def _shifted(scores: ndarray, shift: ndarray | float) -> ndarray:
    """In float64, which keeps fp32 scores apart. Huge ones are compressed, so that they stay in their tier."""
    scores, bound = scores.astype(np.float64), 0.4 * TIER
    return shift + scores.clip(-bound, bound) + np.sign(scores) * np.log1p((np.abs(scores) - bound).clip(0))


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


@dataclass
class Reranker(Ranker):
    vectors: Ranker
    graph: KnowledgeGraph
    training_answers: Callable[[Queries], KnownAnswers]
    # Given the answers too, it scores each query by the part of the combiner that was fitted without that triple.
    shortlists: Callable[[Queries, ndarray | None], Shortlists]
    log_chances: Callable[[Queries], ndarray] | None = None  # None leaves each query on a scale of its own.
    # The ascending ids of the entities that are known by their features alone. Only a shortlist can have them.
    described: ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    is_out_of_fold: bool = False

    name = "reranked"

    def __post_init__(self) -> None:
        self.scorer = self.vectors.scorer

    def score(self, queries: Queries, answers: ndarray) -> ndarray:
        scores = np.empty(len(answers))
        # Equal queries share a shortlist, unless that depends on the answer's fold.
        asked, positions = (queries, np.arange(len(answers))) if self.is_out_of_fold else queries.distinct()
        by_query = np.argsort(positions, kind="stable")
        starts = np.searchsorted(positions, np.arange(len(asked.anchors) + 1), sorter=by_query)
        with progress("re-ranking", len(asked.anchors), " queries", delay=1) as bar:
            for part in in_parts(asked):
                some, pairs = asked.take(part), by_query[spans(starts[part], starts[part + 1])]
                lists = self._shortlists(some, answers[pairs])
                which = np.repeat(np.arange(len(part)), starts[part + 1] - starts[part])
                scores[pairs] = self._score_cells(some, lists, which, answers[pairs])
                bar.update(len(part))
        return scores

    def count_ahead(self, task: RankingTask) -> ndarray:
        counts = np.zeros((len(task.answers), 3), np.int64)
        with progress("re-ranking", len(counts), " queries", delay=1) as bar:
            for which in in_parts(task.queries):
                queries, answers = task.queries.take(which), task.answers[which]
                lists = self._shortlists(queries, answers)
                if not task.filtered:
                    lists = self._with_first_tier(queries, lists)
                answer_scores = self._score_cells(queries, lists, np.arange(len(which)), answers)
                counts[which] = count_listed(task, which, lists, answer_scores)
                # An answer in the last tier also competes with the rest of that tier.
                if len(last := np.flatnonzero(answer_scores < -TIER / 2)):
                    counts[which[last]] += self.vectors.count_ahead(task.of_queries(which[last], lists.cells_of(last)))
                bar.update(len(which))
        return counts

    def count_ahead_in_lists(self, task: ListedTask) -> ndarray:
        counts = np.zeros((len(task.answers), 3), np.int64)
        for which in in_parts(task.queries):
            queries, answers = task.queries.take(which), task.answers[which]
            scores_of = partial(self._score_cells, queries, self._shortlists(queries, answers))
            answer_scores = scores_of(np.arange(len(which)), answers)
            for positions, listed in task.competitors(which):
                gaps = scores_of(positions, listed) - answer_scores[positions]
                counts[which] += count_gaps(positions, gaps, len(which))
        return counts

    def top(self, search: Search) -> Iterator[Hits]:
        search = replace(search, most_queries=QUERIES_AT_ONCE)
        return search.best(partial(self._contenders, search), self.scorer, np.float64)

    @property
    def reranked(self) -> bool:
        return True

    @property
    def members(self) -> Sequence[Ranker]:
        return self.vectors.members

    @property
    def fitted_triples(self) -> ndarray:
        return self.graph.valid if self.graph.is_validated and not self.is_out_of_fold else no_triples()

    @property
    def memorised_triples(self) -> ndarray:
        return self.graph.train

    def answerable(self, trained: TrainedRows) -> TrainedRows:
        if not len(self.described):
            return trained
        entities = trained.entities.copy()
        entities[self.described] = True
        return trained._replace(entities=entities)

    def out_of_fold(self) -> "Reranker":
        return replace(self, is_out_of_fold=self.graph.is_validated)

    def margins(self, queries: Queries, scores: ndarray, baselines: ndarray) -> ndarray:
        """The three tiers are moved close together."""
        first, last = np.logaddexp(0, scores - TIER - baselines), -np.logaddexp(0, baselines - scores - TIER)
        within = scores - self._log_chances(queries)
        listed = np.maximum(within, _COMPRESSED_BELOW) - np.log1p((_COMPRESSED_BELOW - within).clip(0))
        return np.select([scores > TIER / 2, scores < -TIER / 2], [1 + first, _LAST_TIER_BELOW + last], listed)

    def _shortlists(self, queries: Queries, answers: ndarray | None) -> Shortlists:
        lists = self.shortlists(queries, answers if self.is_out_of_fold else None)
        return lists._replace(scores=(lists.scores + self._log_chances(queries)[lists.queries]).clip(-TIER / 2))

    def _log_chances(self, queries: Queries) -> ndarray:
        return self.log_chances(queries) if self.log_chances else np.zeros(len(queries.anchors))

    def _with_first_tier(self, queries: Queries, lists: Shortlists, excluded: KnownAnswers | None = None) -> Shortlists:
        which, entities = self.training_answers(queries).pairs(np.arange(len(queries.anchors)), 0, 2**31)
        if excluded:
            which, entities = np.stack([which, entities])[:, ~excluded.contains(which, entities)]
        scores = _shifted(self.scorer.score_cells(queries, which, entities), TIER)
        return Shortlists.of(
            np.append(lists.queries, which), np.append(lists.entities, entities), np.append(lists.scores, scores)
        )

    def _score_cells(self, queries: Queries, lists: Shortlists, which: ndarray, entities: ndarray) -> ndarray:
        """(k,) the score of each entity for its query in `which`, in whichever tier it is."""
        scores = lists.scores_of(which, entities)
        if len(rest := np.flatnonzero(np.isnan(scores))):
            shifts = np.where(self.training_answers(queries).contains(which[rest], entities[rest]), TIER, -TIER)
            scores[rest] = _shifted(self.scorer.score_cells(queries, which[rest], entities[rest]), shifts)
        return scores

    def _contenders(
        self, search: Search, asked: ndarray, excluded: KnownAnswers | None, advance: OnProgress
    ) -> Iterator[Cells]:
        queries = search.queries(asked)
        excluded = excluded or KnownAnswers.none(len(asked))
        lists = self._with_first_tier(queries, self._shortlists(queries, None), excluded)
        yield (upper := search.allowed_cells(asked, lists.queries, lists.entities, lists.scores, excluded))
        # A group that the upper tiers fill has no room for the last one.
        groups = asked // search.queries_in_group
        filled = np.bincount(upper[0] // search.queries_in_group - groups[0], minlength=1 + groups[-1] - groups[0])
        has_room = (filled[groups - groups[0]] < search.top) | (CANDIDATE in search.per)
        # The vectors know nothing of an entity that has only features.
        if not len(short := np.flatnonzero(has_room & (positions_in(self.described, queries.anchors) < 0))):
            return
        if (nonsense := search.nonsense) and len(self.described):
            search = replace(search, nonsense=nonsense._replace(entities=np.union1d(nonsense.entities, self.described)))
        excluded = excluded.with_cells(short, lists.cells_of(short))
        for numbers, columns, scores in search.contenders(self.scorer, asked[short], excluded, advance):
            yield numbers, columns, _shifted(scores, -TIER)


def count_listed(task: RankingTask, which: ndarray, lists: Shortlists, answer_scores: ndarray) -> ndarray:
    """(n, 3) counts among the listed cells of the task's (n,) queries `which`."""
    competes = task.competes(which[lists.queries], lists.entities)
    queries = lists.queries[competes]
    return count_gaps(queries, lists.scores[competes] - answer_scores[queries], len(which))
