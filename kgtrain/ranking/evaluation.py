"""Ranking held-out triples on both sides, and the metrics of those ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kgtrain.data.graph import HEAD, RELATION, TAIL, KnowledgeGraph
from kgtrain.data.known import KnownAnswers, Queries
from kgtrain.errors import InputError, check_choice
from kgtrain.ranking.scorer import NonFiniteScoreError, Scorer
from kgtrain.ranking.task import CandidateSet, RankingTask

# The share of the candidates that tie with an answer which count as ahead of it.
TIE_SHARES = {"mean": 0.5, "pessimistic": 1.0, "optimistic": 0.0}
METRICS = ("mrr", "mr", "hits@1", "hits@3", "hits@10")
BREAKDOWNS = ("relation", "side")
_SAMPLE_SEED = 0


@dataclass(frozen=True)
class Protocol:
    """How triples are ranked. Metrics are comparable only under the same protocol."""

    filtered: bool = True
    ties: str = "mean"
    typed: bool = False  # rank against the entities of the answer's type alone
    sample: int = 0  # triples; 0 for all
    sample_candidates: int = 0  # entities; 0 for all

    def __post_init__(self) -> None:
        check_choice("ties", self.ties, TIE_SHARES)


def metrics(ranks: np.ndarray) -> dict[str, Any]:
    hits = {f"hits@{k}": float(np.mean(ranks <= k)) for k in (1, 3, 10)}
    return {"mrr": float(np.mean(1 / ranks)), "mr": float(np.mean(ranks)), **hits, "queries": len(ranks)}


def _sample(population: int, size: int) -> np.ndarray | None:
    """The same ascending positions on every call, or None where the sample would be everything."""
    if not 0 < size < population:
        return None
    return np.sort(np.random.default_rng(_SAMPLE_SEED).choice(population, size, replace=False))


class Evaluation:
    """Triples prepared for ranking, once, however many models then rank them."""

    def __init__(self, graph: KnowledgeGraph, triples: np.ndarray, split: str, protocol: Protocol) -> None:
        if not len(triples):
            raise InputError(f"there are no {split} triples to rank.")
        if protocol.typed and graph.types is None:
            raise InputError("typed ranking needs entity types. Train with data.type_separator or data.types.")
        self.graph, self.split, self.protocol, self._all_triples = graph, split, protocol, triples
        chosen = _sample(len(triples), protocol.sample)
        self.triples = triples if chosen is None else triples[chosen]
        self.queries, self.answers = Queries.both_sides(self.triples)

    @cached_property
    def task(self) -> RankingTask:
        entities = len(self.graph.entities)
        if self.protocol.filtered:
            excluded = KnownAnswers.find(self.queries, [*self.graph.splits.values(), self._all_triples], entities)
        else:
            excluded = KnownAnswers.only(self.answers)
        return RankingTask(self.queries, self.answers, excluded, list(self._candidate_sets()), entities)

    def _candidate_sets(self) -> Iterator[CandidateSet]:
        graph, size = self.graph, self.protocol.sample_candidates
        if graph.types is None or not self.protocol.typed:
            yield CandidateSet(np.arange(len(self.answers)), _sample(len(graph.entities), size))
            return
        answer_types = graph.types.ids[self.answers]
        for kind in np.unique(answer_types):
            candidates = np.flatnonzero(graph.types.ids == kind)
            chosen = _sample(len(candidates), size)
            yield CandidateSet(
                np.flatnonzero(answer_types == kind), candidates if chosen is None else candidates[chosen]
            )

    def ranks(self, scorer: Scorer) -> np.ndarray:
        """One for each of `queries`."""
        return self.ranks_from(self.task.count_ahead(scorer))

    def ranks_from(self, counts: np.ndarray) -> np.ndarray:
        """From what `RankingTask.count_ahead` gives."""
        if counts[:, 2].any():
            raise NonFiniteScoreError
        return 1 + counts[:, 0] + TIE_SHARES[self.protocol.ties] * counts[:, 1]

    def report(self, ranks: np.ndarray, by: Sequence[str] = ()) -> dict[str, Any]:
        """The metrics, as `kgtrain eval --json` prints them."""
        result = metrics(ranks) | {"protocol": self._describe_protocol(), "unseen": self._count_unseen()}
        if unknown := set(by) - set(BREAKDOWNS):
            raise InputError(f"metrics cannot be broken down by {unknown.pop()!r}, only by relation or side.")
        if "side" in by:
            sides = {"head": self.queries.head_side, "tail": ~self.queries.head_side}
            result["by_side"] = {side: metrics(ranks[which]) for side, which in sides.items() if which.any()}
        if "relation" in by:
            order = np.argsort(self.queries.relations, kind="stable")
            relations, starts = np.unique(self.queries.relations[order], return_index=True)
            names = self.graph.relations.take(relations).to_pylist()
            result["by_relation"] = dict(zip(names, map(metrics, np.split(ranks[order], starts[1:])), strict=True))
        return result

    def _describe_protocol(self) -> dict[str, Any]:
        protocol, entities = self.protocol, len(self.graph.entities)
        return {
            "split": self.split,
            "filtered": protocol.filtered,
            "ties": protocol.ties,
            "sides": "both",
            "typed": protocol.typed,
            "candidates": "sampled" if 0 < protocol.sample_candidates < entities else "all",
            "entities": min(protocol.sample_candidates or entities, entities),
            "sampled": len(self.triples) < len(self._all_triples),
            "triples": len(self.triples),
            "triples_in_split": len(self._all_triples),
        }

    def _count_unseen(self) -> dict[str, int]:
        """What the ranked triples hold that training never saw. Those triples are ranked like any other."""
        ends, relations = self.triples[:, [HEAD, TAIL]], self.triples[:, RELATION]
        new_ends, new_relations = self.graph.degrees[ends] == 0, self.graph.relation_counts[relations] == 0
        return {
            "entities": len(np.unique(ends[new_ends])),
            "relations": len(np.unique(relations[new_relations])),
            "triples": int((new_ends.any(1) | new_relations).sum()),
        }


def summary(result: dict[str, Any]) -> str:
    """A result's metrics on one line."""
    hits = "  ".join(f"Hits@{k} {result[f'hits@{k}']:.4f}" for k in (1, 3, 10))
    return f"MRR {result['mrr']:.4f}  MR {result['mr']:.1f}  {hits}"


def metric_cells(result: dict[str, Any], digits: int) -> dict[str, str]:
    """A result as a row of a table, by column."""
    cells = {name: f"{result[name]:.{1 if name == 'mr' else digits}f}" for name in METRICS}
    return cells | {"queries": f"{result['queries']:,}"}
