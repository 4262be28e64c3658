"""Ranking held-out triples on both sides, and the metrics of those ranks."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kgtrain.console import progress
from kgtrain.data.graph import HEAD, RELATION, TAIL, Graph
from kgtrain.data.known import KnownAnswers, Queries
from kgtrain.errors import InputError
from kgtrain.ranking.scorer import NonFiniteScoreError, Scorer

# The share of the rivals that tie with an answer which count as ahead of it.
TIE_SHARES = {"mean": 0.5, "pessimistic": 1.0, "optimistic": 0.0}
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
        if self.ties not in TIE_SHARES:
            raise InputError(f"ties cannot be {self.ties!r}. It should be one of {', '.join(TIE_SHARES)}.")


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

    def __init__(self, graph: Graph, triples: np.ndarray, split: str, protocol: Protocol) -> None:
        if not len(triples):
            raise InputError(f"there are no {split} triples to rank.")
        if protocol.typed and graph.types is None:
            raise InputError("typed ranking needs entity types. Train with data.type_separator or data.types.")
        self.graph, self.split, self.protocol, self.population = graph, split, protocol, len(triples)
        chosen = _sample(len(triples), protocol.sample)
        self.triples = triples if chosen is None else triples[chosen]
        self.queries, self.answers = Queries.both_sides(self.triples)
        if protocol.filtered:
            self.excluded = KnownAnswers.find(self.queries, [*graph.splits.values(), triples], len(graph.entities))
        else:
            self.excluded = KnownAnswers.only(self.answers)

    def run(self, scorer: Scorer, by: Sequence[str] = (), poll: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """The metrics, as `kgtrain eval --json` prints them. `poll` is called often, and may raise to give up."""
        started = time.perf_counter()
        return self.report(self.ranks(scorer, poll), by) | {"seconds": time.perf_counter() - started}

    def groups(self) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Queries that share their candidates, and those: ascending, or None for all entities."""
        graph, size = self.graph, self.protocol.sample_candidates
        if graph.types is None or not self.protocol.typed:
            yield np.arange(len(self.answers)), _sample(len(graph.entities), size)
            return
        answer_types = graph.types.ids[self.answers]
        for kind in np.unique(answer_types):
            candidates = np.flatnonzero(graph.types.ids == kind)
            chosen = _sample(len(candidates), size)
            yield np.flatnonzero(answer_types == kind), candidates if chosen is None else candidates[chosen]

    def ranks(self, scorer: Scorer, poll: Callable[[], None] = lambda: None) -> np.ndarray:
        """(2n,) in the order of `Queries.both_sides`."""
        counts = np.zeros((len(self.answers), 3), np.int64)
        with progress(f"ranking {self.split}", len(self.answers), " queries") as bar:
            for which, candidates in self.groups():
                total = len(self.graph.entities) if candidates is None else len(candidates)
                excluded = self.excluded if candidates is None else self.excluded.among(candidates)
                for block in scorer.blocks(self.queries.take(which), candidates, self.answers[which]):
                    queries, piece = which[block.queries], block.candidates
                    known = map(scorer.tensor, excluded.pairs(queries, piece.start, piece.stop))
                    counts[queries] += _count_rivals(scorer, block.scores, block.lead, *known)
                    bar.update(len(queries) * (piece.stop - piece.start) / total)
                    poll()
        if counts[:, 2].any():
            raise NonFiniteScoreError
        return self.rank_of(counts[:, 0], counts[:, 1])

    def rank_of(self, above: np.ndarray, equal: np.ndarray) -> np.ndarray:
        return 1 + above + TIE_SHARES[self.protocol.ties] * equal

    def report(self, ranks: np.ndarray, by: Sequence[str] = ()) -> dict[str, Any]:
        result = metrics(ranks) | {"protocol": self._describe_protocol(), "unseen": self._count_unseen()}
        if unknown := set(by) - set(BREAKDOWNS):
            raise InputError(f"metrics cannot be broken down by {unknown.pop()!r}, only by relation or side.")
        if "side" in by:
            head_side = self.queries.head_side
            result["by_side"] = {"head": metrics(ranks[head_side]), "tail": metrics(ranks[~head_side])}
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
            "sampled": len(self.triples) < self.population,
            "triples": len(self.triples),
            "triples_in_split": self.population,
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


def _count_rivals(
    scorer: Scorer, scores: torch.Tensor, lead: int, known_rows: torch.Tensor, known_columns: torch.Tensor
) -> np.ndarray:
    """(n, 3) rivals above and level with each answer, and scores that are not finite."""
    answer_scores = scores[:, :lead].diagonal().clone()
    known_cells = known_rows * scores.shape[1] + known_columns + lead
    # Zero times a known score keeps a NaN or an infinity visible, and the lowest float puts any other out of the race.
    lowest = scores.view(-1).index_select(0, known_cells) * 0 + torch.finfo(torch.float32).min
    scores.view(-1).index_copy_(0, known_cells, lowest)
    counts = scorer.kernels.count_rivals(scores, lead, answer_scores)
    counts[:, 2] += ~answer_scores.isfinite()
    return counts.cpu().numpy()


def summary(result: dict[str, Any]) -> str:
    """A result's metrics on one line."""
    hits = "  ".join(f"Hits@{k} {result[f'hits@{k}']:.4f}" for k in (1, 3, 10))
    return f"MRR {result['mrr']:.4f}  MR {result['mr']:.1f}  {hits}"
