"""Ranking each answer against candidates that come with its query, as OGB's benchmarks do."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kgtrain.data.lookup import CandidateLists
from kgtrain.errors import InputError
from kgtrain.kg.duplicates import first_equal
from kgtrain.kg.graph import GivenLists, KnowledgeGraph
from kgtrain.kg.known import spans
from kgtrain.ranking.baselines import Popularity
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.ranker import CountsAhead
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
        self,
        graph: KnowledgeGraph,
        triples: np.ndarray,
        split: str,
        protocol: Protocol,
        lists: Mapping[str, CandidateLists],
    ) -> None:
        """`lists` has those of "tail", "head" or both. The protocol's ties, sample and relations count."""
        side = "both" if len(lists) == 2 else next(iter(lists))
        super().__init__(
            graph, triples, split, replace(protocol, filtered=False, typed=False, side=side, asks_later_names=True)
        )
        for side, (starts, _) in lists.items():
            if len(starts) - 1 != len(triples):
                raise InputError(
                    f"there are {len(starts) - 1:,} lists of {side} candidates for {len(triples):,} triples. Give one "
                    "for each triple, in order. A run's splits have duplicates merged, so pass the file as --triples."
                )
        ranked = [_taken(lists[end], self.positions) for end in ("tail", "head") if end in lists]
        self._listed = ListedTask(self.queries, self.answers, ranked)

    def count_ahead(self, ranker: CountsAhead) -> np.ndarray:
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


def own_lists(graph: KnowledgeGraph, split: str, triples: np.ndarray, protocol: Protocol) -> dict[str, CandidateLists]:
    """By side, the candidates that came with these triples of a split. None if the protocol asks for others."""
    sides = ("tail", "head") if protocol.side == "both" else (protocol.side,)
    found = {side: graph.given_lists[name] for side in sides if (name := f"{split}_{side}") in graph.given_lists}
    if protocol.among is not None or protocol.sample_candidates or len(found) < len(sides):
        return {}
    if any(each.ids.ndim != 2 or GivenLists.of(each.ids).digest != each.digest for each in found.values()):
        raise InputError(f"the run's candidates for its {split} triples are damaged. Restore its folder graph/.")
    lists = {side: ids for side, (ids, _) in found.items()}
    if not np.array_equal(triples, of_split := graph.splits[split]):  # Another run has lost some of them.
        if ((rows := first_equal(np.concatenate([of_split, triples]))[len(of_split) :]) >= len(of_split)).any():
            return {}
        lists = {side: ids[rows] for side, ids in lists.items()}
    if protocol.pool is not None:
        lists = {side: np.where(np.isin(ids, protocol.pool), ids, -1) for side, ids in lists.items()}
    return {side: CandidateLists(np.arange(len(ids) + 1) * ids.shape[1], ids.ravel()) for side, ids in lists.items()}


def evaluation_of(graph: KnowledgeGraph, split: str, protocol: Protocol, metric: str) -> Evaluation:
    """Of a run's own split: against the candidates that came with it, unless its metric needs whole lists."""
    if metric == "mrr" and (lists := own_lists(graph, split, graph.splits[split], protocol)):
        return GivenCandidates(graph, graph.splits[split], split, protocol, lists)
    return Evaluation(graph, graph.splits[split], split, protocol)
