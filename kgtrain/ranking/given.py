"""Ranking each answer against candidates that come with its query, as OGB's benchmarks do."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kgtrain.data.graph import KnowledgeGraph
from kgtrain.errors import InputError
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.scorer import Scorer
from kgtrain.tables.store import row_blocks


class GivenCandidates(Evaluation):
    """The lists are taken as they are, unfiltered, except that an answer never competes with itself."""

    def __init__(
        self, graph: KnowledgeGraph, triples: np.ndarray, split: str, ties: str, candidates: Mapping[str, np.ndarray]
    ) -> None:
        """`candidates` has (triples, k) entity ids for "tail", "head" or both. -1 is padding."""
        super().__init__(graph, triples, split, Protocol(filtered=False, ties=ties))
        self._candidates = {side: candidates[side] for side in ("tail", "head") if side in candidates}
        for side, lists in candidates.items():
            if len(lists) != len(triples):
                raise InputError(
                    f"there are {len(lists):,} lists of {side} candidates for {len(triples):,} triples. Give one for "
                    "each triple, in order. A run's own splits have duplicates merged, so pass the file as --triples."
                )
        is_ranked = np.repeat([side in candidates for side in ("tail", "head")], len(triples))
        self.queries, self.answers = self.queries.take(is_ranked), self.answers[is_ranked]

    def ranks(self, scorer: Scorer) -> np.ndarray:
        counts = np.zeros((len(self.answers), 3), np.int64)
        for number, lists in enumerate(self._candidates.values()):
            for rows in row_blocks(len(lists), 1 + lists.shape[1]):
                which = slice(number * len(lists) + rows.start, number * len(lists) + rows.stop)
                answers, listed = self.answers[which, None], lists[rows]
                scores = scorer.own_candidates(self.queries.take(which), np.hstack([answers, listed.clip(0)]))
                competes = (listed >= 0) & (listed != answers)
                counts[which, 0] = ((scores[:, 1:] > scores[:, :1]) & competes).sum(1)
                counts[which, 1] = ((scores[:, 1:] == scores[:, :1]) & competes).sum(1)
        return self.ranks_from(counts)

    def _describe_protocol(self) -> dict[str, Any]:
        sides = "both" if len(self._candidates) == 2 else next(iter(self._candidates))
        most = max(lists.shape[1] for lists in self._candidates.values())
        return super()._describe_protocol() | {"sides": sides, "candidates": "given", "entities": most}
