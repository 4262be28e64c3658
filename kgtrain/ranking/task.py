"""Counting the candidates that outscore each answer. Counts over parts of the entities add up to those over all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from kgtrain.console import progress
from kgtrain.kernels.buffers import Buffers
from kgtrain.kg.known import KnownAnswers, Queries, positions_in
from kgtrain.ranking.counting import Advance, Counting
from kgtrain.ranking.scorer import Scorer

Poll = Callable[[], None]


class CandidateSet(NamedTuple):
    """Queries that share their candidates."""

    queries: np.ndarray  # ascending positions
    candidates: np.ndarray | None  # ascending, or None for all entities


class RankingTask(NamedTuple):
    queries: Queries
    answers: np.ndarray  # (n,)
    excluded: KnownAnswers  # each query's answer, and whatever else must not compete with it
    candidate_sets: list[CandidateSet]
    entities: int

    def size_of(self, candidate_set: CandidateSet) -> int:
        return self.entities if candidate_set.candidates is None else len(candidate_set.candidates)

    @property
    def scores(self) -> int:
        """How many the ranking computes."""
        return sum(len(each.queries) * self.size_of(each) for each in self.candidate_sets)

    def of_shard(self, shard: int, shards: int) -> "RankingTask":
        """The same queries, against the entities whose id modulo `shards` is `shard`."""
        candidate_sets = [
            CandidateSet(
                queries, np.arange(shard, self.entities, shards) if ids is None else ids[ids % shards == shard]
            )
            for queries, ids in self.candidate_sets
        ]
        return self._replace(candidate_sets=candidate_sets)

    def of_queries(self, which: np.ndarray, left_out: np.ndarray) -> "RankingTask":
        """Some of the queries, with further cells that do not compete, as `position in which << 32 | entity`."""
        sets = (CandidateSet(np.flatnonzero(np.isin(which, queries)), ids) for queries, ids in self.candidate_sets)
        excluded, used = self.excluded.with_cells(which, left_out), [each for each in sets if len(each.queries)]
        return RankingTask(self.queries.take(which), self.answers[which], excluded, used, self.entities)

    def competes(self, queries: np.ndarray, entities: np.ndarray) -> np.ndarray:
        """(k,) whether each entity is set against the answer of its query."""
        competes = ~self.excluded.contains(queries, entities)
        for which, candidates in self.candidate_sets:
            if candidates is not None:
                own = np.flatnonzero(positions_in(which, queries) >= 0)
                competes[own] &= positions_in(candidates, entities[own]) >= 0
        return competes

    def count_ahead(self, scorer: Scorer, poll: Poll = lambda: None) -> np.ndarray:
        """(n, 3) candidates above and level with each answer, and scores that are not finite.

        `poll` is called often, and may raise to give up.
        """
        with self.progress() as advance:

            def advance_and_poll(scores: int) -> None:
                advance(scores)
                poll()

            return self.counts(scorer, advance_and_poll)

    def counts(self, scorer: Scorer, advance: Advance) -> np.ndarray:
        """`count_ahead`, for a caller that shows the progress."""
        counts, buffers = np.zeros((len(self.answers), 3), np.int64), Buffers(scorer.device)
        for each in self.candidate_sets:
            counting = Counting(scorer, each.candidates, self.size_of(each), self.excluded, buffers, advance)
            counts[each.queries] += counting.counts(self.queries, self.answers, each.queries)
        return counts

    @contextmanager
    def progress(self) -> Iterator[Advance]:
        queries_per_score = len(self.answers) / max(1, self.scores)
        with progress("ranking", len(self.answers), " queries", delay=1) as bar:
            yield lambda scores: bar.update(scores * queries_per_score)
