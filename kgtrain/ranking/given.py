"""Ranking each answer against candidates that come with its query, as OGB's benchmarks do."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from kgtrain.data.lookup import CandidateLists
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.ranking.baselines import Popularity
from kgtrain.ranking.counting import Thresholds
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.reranking import Reranking, count_gaps, in_parts
from kgtrain.ranking.scorer import Scorer
from kgtrain.tables.store import BLOCK_FLOATS, row_blocks


class GivenCandidates(Evaluation):
    """The lists are taken as they are, unfiltered, except that an answer never competes with itself."""

    has_task = False

    def __init__(
        self, graph: KnowledgeGraph, triples: np.ndarray, split: str, ties: str, lists: Mapping[str, CandidateLists]
    ) -> None:
        """`lists` has those of "tail", "head" or both."""
        side = "both" if len(lists) == 2 else next(iter(lists))
        super().__init__(graph, triples, split, Protocol(filtered=False, ties=ties, side=side))
        self._lists = {side: lists[side] for side in ("tail", "head") if side in lists}
        for side, (starts, _) in lists.items():
            if len(starts) - 1 != len(triples):
                raise InputError(
                    f"there are {len(starts) - 1:,} lists of {side} candidates for {len(triples):,} triples. Give one "
                    "for each triple, in order. A run's splits have duplicates merged, so pass the file as --triples."
                )

    def _competitors(self, queries: np.ndarray, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Up to `most` at a time: the position of each one's query in `queries`, and its entity."""
        for number, (starts, entities) in enumerate(self._lists.values()):
            own = np.flatnonzero(queries // len(self.triples) == number)
            first, stop = (starts[queries[own] % len(self.triples) + end] for end in (0, 1))
            ends = (stop - first).cumsum()
            for part in row_blocks(int((stop - first).sum()), 1, most):
                lists = np.searchsorted(ends, cells := np.arange(part.start, part.stop), "right")
                listed = entities[stop[lists] - ends[lists] + cells].astype(np.int64)
                competes = (listed >= 0) & (listed != self.answers[queries[own[lists]]])
                yield own[lists][competes], listed[competes]

    def count_ahead(self, scorer: Scorer) -> np.ndarray:
        counts = np.zeros((len(self.answers), 3), np.int64)
        for batch in scorer.batches(self.queries, np.arange(len(self.answers)), self.answers):
            thresholds, own = Thresholds(scorer, batch), scorer.tensor(counts[batch.queries])
            competitors = np.zeros(len(own), np.int64)
            for positions, listed in self._competitors(batch.queries, 1 + BLOCK_FLOATS // scorer.model.dim):
                which, rows = scorer.tensor(positions), scorer.rows("entity", listed)
                own += thresholds.count_exact(which, scorer.exact(batch, which, rows), rows.norm(dim=1))
                competitors += np.bincount(positions, minlength=len(own))
            counts[batch.queries] = thresholds.clamped(own, partial(scorer.tensor, competitors))
        return counts

    def count_reranked(self, scorer: Scorer, reranking: Reranking) -> np.ndarray:
        counts = np.zeros((len(self.answers), 3), np.int64)
        for which in in_parts(self.queries):
            queries, answers = self.queries.take(which), self.answers[which]
            scores_of = partial(reranking.score_cells, scorer, queries, reranking.shortlists(scorer, queries, answers))
            own = scores_of(np.arange(len(which)), answers)
            for positions, listed in self._competitors(which, BLOCK_FLOATS):
                counts[which] += count_gaps(positions, scores_of(positions, listed) - own[positions], len(which))
        return counts

    def count_more_popular(self, orders: Iterable[Popularity]) -> np.ndarray:
        counts = np.zeros((len(self.answers), 3), np.int64)
        for asking, scores, _ in orders:
            for positions, listed in self._competitors(asking, BLOCK_FLOATS):
                gaps = scores[listed] - scores[self.answers[asking[positions]]]
                counts[asking] += count_gaps(positions, gaps, len(asking))
        return counts

    def _describe_protocol(self) -> dict[str, Any]:
        most = max(int(np.diff(lists.starts).max()) for lists in self._lists.values())
        return super()._describe_protocol() | {"candidates": "given", "entities": most}
