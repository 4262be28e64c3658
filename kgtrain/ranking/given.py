"""Ranking each answer against candidates that come with its query, as OGB's benchmarks do."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kgtrain.data.lookup import CandidateLists
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.known import spans
from kgtrain.ranking.baselines import Popularity
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.ranker import Ranker
from kgtrain.ranking.task import ListedTask, count_gaps


def _taken(lists: CandidateLists, positions: np.ndarray) -> CandidateLists:
    """The lists at these ascending positions."""
    if len(positions) == len(lists.starts) - 1:
        return lists
    first, stop = lists.starts[positions], lists.starts[positions + 1]
    return CandidateLists(np.append(0, (stop - first).cumsum()), lists.entities[spans(first, stop)])


class GivenCandidates(Evaluation):
    """The lists are taken as they are, unfiltered, except that an answer never competes with itself."""

    def __init__(
        self, graph: KnowledgeGraph, triples: np.ndarray, split: str, ties: str, lists: Mapping[str, CandidateLists]
    ) -> None:
        """`lists` has those of "tail", "head" or both."""
        side = "both" if len(lists) == 2 else next(iter(lists))
        super().__init__(graph, triples, split, Protocol(filtered=False, ties=ties, side=side))
        for side, (starts, _) in lists.items():
            if len(starts) - 1 != len(triples):
                raise InputError(
                    f"there are {len(starts) - 1:,} lists of {side} candidates for {len(triples):,} triples. Give one "
                    "for each triple, in order. A run's splits have duplicates merged, so pass the file as --triples."
                )
        ranked = [_taken(lists[end], self.positions) for end in ("tail", "head") if end in lists]
        self._listed = ListedTask(self.queries, self.answers, ranked)

    def count_ahead(self, ranker: Ranker) -> np.ndarray:
        return ranker.count_ahead_in_lists(self._listed)

    def count_more_popular(self, orders: Iterable[Popularity]) -> np.ndarray:
        counts = np.zeros((len(self.answers), 3), np.int64)
        for asking, scores, _ in orders:
            for positions, listed in self._listed.competitors(asking):
                gaps = scores[listed] - scores[self.answers[asking[positions]]]
                counts[asking] += count_gaps(positions, gaps, len(asking))
        return counts

    def _describe_protocol(self) -> dict[str, Any]:
        most = max(int(np.diff(lists.starts).max()) for lists in self._listed.lists)
        return super()._describe_protocol() | {"candidates": "given", "entities": most}
