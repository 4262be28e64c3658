"""Counting the candidates that outscore each answer. Counts over parts of the entities add up to those over all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from kgtrain.console import progress
from kgtrain.data.lookup import CandidateLists
from kgtrain.kernels.buffers import Buffers
from kgtrain.kg.known import KnownAnswers, Queries, positions_in
from kgtrain.ranking.counting import Advance, Counting, Thresholds
from kgtrain.ranking.scorer import Scorer
from kgtrain.tables.store import BLOCK_FLOATS, row_blocks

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
    filtered: bool = False  # whether `excluded` has all the answers in training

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
        return RankingTask(self.queries.take(which), self.answers[which], excluded, used, self.entities, self.filtered)

    def competes(self, queries: np.ndarray, entities: np.ndarray) -> np.ndarray:
        """(k,) whether each entity competes with the answer of its query."""
        competes = ~self.excluded.contains(queries, entities)
        for which, candidates in self.candidate_sets:
            if candidates is not None:
                cells = np.flatnonzero(positions_in(which, queries) >= 0)
                competes[cells] &= positions_in(candidates, entities[cells]) >= 0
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


class ListedTask(NamedTuple):
    """Queries that each have a list of candidates. An answer never competes with itself."""

    queries: Queries  # one for each triple and side, side after side
    answers: np.ndarray  # (n,)
    lists: Sequence[CandidateLists]  # for each side
    shard: tuple[int, int] = 0, 1

    def of_shard(self, shard: int, shards: int) -> "ListedTask":
        """The same queries, against the listed entities whose id modulo `shards` is `shard`."""
        return self._replace(shard=(shard, shards))

    def competitors(self, queries: np.ndarray, most: int = BLOCK_FLOATS) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Up to `most` at a time: the position of each one's query in `queries`, and its entity."""
        sides, triples = np.divmod(queries, len(self.answers) // len(self.lists))
        for side, (starts, entities) in enumerate(self.lists):
            positions = np.flatnonzero(sides == side)
            first, stop = starts[triples[positions]], starts[triples[positions] + 1]
            ends = (stop - first).cumsum()
            for part in row_blocks(int((stop - first).sum()), 1, most):
                lists = np.searchsorted(ends, cells := np.arange(part.start, part.stop), "right")
                listed = entities[stop[lists] - ends[lists] + cells].astype(np.int64)
                competes = (listed >= 0) & (listed != self.answers[queries[positions[lists]]])
                competes &= listed % self.shard[1] == self.shard[0]
                yield positions[lists][competes], listed[competes]

    def count_ahead(self, scorer: Scorer, poll: Poll = lambda: None) -> np.ndarray:
        """(n, 3) as `RankingTask.count_ahead` gives them."""
        counts = np.zeros((len(self.answers), 3), np.int64)
        for batch in scorer.batches(self.queries, np.arange(len(self.answers)), self.answers):
            thresholds, found = Thresholds(scorer, batch), scorer.tensor(counts[batch.queries])
            competitors = np.zeros(len(found), np.int64)
            for positions, listed in self.competitors(batch.queries, 1 + BLOCK_FLOATS // scorer.model.dim):
                which, rows = scorer.tensor(positions), scorer.candidate_rows(listed)
                found += thresholds.count_exact(which, scorer.exact(batch, which, rows), rows.norm(dim=1))
                competitors += np.bincount(positions, minlength=len(found))
                poll()
            counts[batch.queries] = thresholds.clamped(found, partial(scorer.tensor, competitors))
        return counts


Task = RankingTask | ListedTask


def count_gaps(queries: np.ndarray, gaps: np.ndarray, count: int) -> np.ndarray:
    """(count, 3) from the (k,) gaps by which some candidates outscore the answers of their (k,) queries."""
    return np.stack([np.bincount(queries[test], minlength=count) for test in (gaps > 0, gaps == 0, np.isinf(gaps))], 1)
