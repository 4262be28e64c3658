"""Ranking held-out triples, and the metrics of those ranks."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kgtrain.config.schema import EvalConfig
from kgtrain.console import counted, log
from kgtrain.data.lookup import NameLookup
from kgtrain.errors import InputError, check_choice
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph
from kgtrain.kg.known import KnownAnswers, Queries
from kgtrain.kg.learned import Learned
from kgtrain.kg.timeline import later_entities, span_of, times_of
from kgtrain.ranking.baselines import BASELINE_TITLES, BASELINES, Popularity, count_more_popular
from kgtrain.ranking.intervals import interval
from kgtrain.ranking.ranker import CountsAhead
from kgtrain.ranking.scorer import NonFiniteScoreError
from kgtrain.ranking.task import CandidateSet, RankingTask

# The share of the candidates that tie with an answer which count as ahead of it.
TIE_SHARES = {"mean": 0.5, "pessimistic": 1.0, "optimistic": 0.0}
METRICS = ("mrr", "mr", "hits@1", "hits@3", "hits@10")
SIDES = ("both", "tail", "head")
BREAKDOWNS = ("relation", "side")
_SAMPLE_SEED = 0
_LIST_METRIC = re.compile(r"(recall|ndcg)@\d+")


@dataclass(frozen=True, eq=False)
class Protocol:
    """How triples are ranked. Metrics are comparable only under the same protocol."""

    filtered: bool = True
    ties: str = "mean"
    typed: bool = False  # rank against the types that the relation has on that side in training
    sample: int = 0  # triples; 0 for all
    sample_candidates: int = 0  # entities; 0 for all
    relations: np.ndarray | None = None  # the ids of those whose triples are ranked; None for all
    side: str = "both"
    among: np.ndarray | None = None  # the ascending ids of the only candidates; None for all
    pool: np.ndarray | None = None  # the same, but an answer outside it is still ranked
    asks_later_names: bool = False  # After a split by time, also ask the queries that `predict` would refuse.

    def __post_init__(self) -> None:
        check_choice("ties", self.ties, TIE_SHARES)
        check_choice("the side", self.side, SIDES)

    @classmethod
    def of_run(cls, config: EvalConfig, graph: KnowledgeGraph, sample: int = 0) -> "Protocol":
        """The one that a run validates by."""
        lookup = NameLookup(graph)
        relations = lookup.distinct_ids("relation", config.relations) if config.relations else None
        lookup.check("Correct eval.relations.")
        return cls(typed=config.typed, sample=sample, relations=relations, side=config.side, among=graph.shortlist)

    def asks(self, triples: np.ndarray) -> np.ndarray:
        """(2, n) whether the tail query, and whether the head query, of each of (n, 3) triples is ranked."""
        asked = np.tile([[self.side != "head"], [self.side != "tail"]], len(triples))
        if self.relations is not None:
            asked &= np.isin(triples[:, RELATION], self.relations)
        if self.among is not None:
            asked &= np.isin(triples[:, [TAIL, HEAD]].T, self.among)
        return asked

    def asks_of(self, graph: KnowledgeGraph, triples: np.ndarray) -> np.ndarray:
        """Like `asks`. The future brings many names that training never saw, and no query can start from those."""
        if graph.pending is None or self.asks_later_names:
            return self.asks(triples)
        is_trained = (graph.degrees[triples[:, [HEAD, TAIL]].T] > 0) & (graph.relation_counts[triples[:, RELATION]] > 0)
        return self.asks(triples) & is_trained

    def can_rank(self, graph: KnowledgeGraph, split: str) -> bool:
        """Whether it asks for a triple of that split which the model has not learned."""
        return bool(self.asks_of(graph, Learned(graph).held_out(split)).any())


def metrics(ranks: np.ndarray) -> dict[str, Any]:
    hits = {f"hits@{k}": float(np.mean(ranks <= k)) for k in (1, 3, 10)}
    return {"mrr": float(np.mean(1 / ranks)), "mr": float(np.mean(ranks)), **hits, "queries": len(ranks)}


def sample_positions(population: int, size: int) -> np.ndarray | None:
    """The same ascending positions on every call, or None where the sample would be everything."""
    if not 0 < size < population:
        return None
    return np.sort(np.random.default_rng(_SAMPLE_SEED).choice(population, size, replace=False))


def _sampled(ids: np.ndarray, size: int) -> np.ndarray:
    return ids if (chosen := sample_positions(len(ids), size)) is None else ids[chosen]


def all_learned(split: str, count: int) -> str:
    how = "learned" if split == "valid" else "learned, or was validated on,"
    return f"the model has {how} all of the {counted(count, f'{split} triple')}, so none is left to rank."


def only_later_names(split: str) -> str:
    return f"every query of the {split} triples starts from a name that appears only later, so none can be asked."


class Evaluation:
    """Triples prepared for ranking, once, however many models then rank them. Learned ones are left out."""

    def __init__(self, graph: KnowledgeGraph, triples: np.ndarray, split: str, protocol: Protocol) -> None:
        if not len(triples):
            raise InputError(f"there are no {split} triples to rank.")
        if protocol.typed and graph.types is None:
            raise InputError("typed ranking needs entity types. Train with data.nodes or data.type_separator.")
        self.graph, self.split, self.protocol, self._all_triples = graph, split, protocol, triples
        asked = protocol.asks_of(graph, triples)
        if not protocol.asks(triples).any():
            raise InputError(
                f"none of the {split} triples has the chosen relation, and an answer among the chosen candidates on "
                "the chosen side. Choose others, or hold out such triples."
            )
        if not asked.any():
            raise InputError(f"{only_later_names(split)} --everything ranks them all the same.")
        self._learned = Learned(graph)
        # Validation chooses models and settings, so no test triple may have a say in it.
        self.is_validation = graph.is_validated and (
            split == "valid" or (split == "given" and self._learned.is_validation(triples))
        )
        is_left_out = self._learned.left_out(triples, "valid" if self.is_validation else split)
        self.left_out = int((asked.any(0) & is_left_out).sum())
        if not len(chosen := np.flatnonzero(asked.any(0) & ~is_left_out)):
            raise InputError(
                f"{all_learned(split, self.left_out)} Give other triples with --triples. "
                "`--split train` and `--split valid` rank those splits."
            )
        self.unsampled_triples, self._chosen_triples = triples[chosen], len(chosen)
        if (sample := sample_positions(len(chosen), protocol.sample)) is not None:
            chosen = chosen[sample]
        self.positions = chosen  # of `self.triples` among those that were passed
        self.triples, is_asked = triples[chosen], asked[:, chosen].ravel()
        queries, answers = Queries.both_sides(self.triples)
        self.queries, self.answers = queries.take(is_asked), answers[is_asked]
        self.triple_of_query = np.tile(np.arange(len(chosen)), 2)[is_asked]

    @property
    def sampled_share(self) -> float:
        return len(self.triples) / self._chosen_triples

    @property
    def known_triples(self) -> list[np.ndarray]:
        """Those whose answers a filtered ranking passes over."""
        known = [self.graph.train, self.graph.valid, self._all_triples]
        return known if self.is_validation else [*known, self.graph.test]

    @cached_property
    def task(self) -> RankingTask:
        entities, is_filtered = len(self.graph.entities), self.protocol.filtered
        if is_filtered:
            excluded = KnownAnswers.find(self.queries, self.known_triples, entities)
        else:
            excluded = KnownAnswers.only(self.answers)
        candidate_sets = list(self.candidate_sets(self.queries, self.candidates))
        return RankingTask(self.queries, self.answers, excluded, candidate_sets, entities, is_filtered)

    @cached_property
    def candidates(self) -> np.ndarray | None:
        """The ascending ids of the entities that may compete, before types and samples. None for all."""
        graph, competes = self.graph, np.ones(len(self.graph.entities), bool)
        if self.is_validation and len(graph.train):  # An entity that only test triples bring must not compete.
            competes = graph.degrees > 0
            competes[graph.valid[:, [HEAD, TAIL]]] = True
            for features in graph.features:
                competes |= features.has
        for ids in (self.protocol.among, self.protocol.pool):
            if ids is not None:
                competes &= np.isin(np.arange(len(competes)), ids)
        return None if competes.all() else np.flatnonzero(competes)

    def has_odd_type(self, queries: Queries, answers: np.ndarray) -> np.ndarray:
        """(n,) whether each answer is of a type that `predict` would not list for its query."""
        if self.graph.types is None or not self.protocol.typed:
            return np.zeros(len(answers), bool)
        ends = np.where(queries.head_side, 0, 1)
        return ~self.graph.relation_types[ends, queries.relations, self.graph.types.ids[answers]]

    @cached_property
    def _has_odd_type(self) -> np.ndarray:
        return self.has_odd_type(self.queries, self.answers)

    def candidate_sets(self, queries: Queries, among: np.ndarray | None) -> Iterator[CandidateSet]:
        graph, size = self.graph, self.protocol.sample_candidates
        if graph.types is None or not self.protocol.typed:
            candidates = sample_positions(len(graph.entities), size) if among is None else _sampled(among, size)
            yield CandidateSet(np.arange(len(queries.anchors)), candidates)
            return
        among = np.arange(len(graph.entities)) if among is None else among
        choices, choice_of = np.unique(
            graph.relation_types.reshape(-1, len(graph.types.names)), axis=0, return_inverse=True
        )
        of_query = choice_of.reshape(2, -1)[np.where(queries.head_side, 0, 1), queries.relations]
        for choice in np.unique(of_query):
            if len(ids := among[choices[choice][graph.types.ids[among]]]):
                yield CandidateSet(np.flatnonzero(of_query == choice), _sampled(ids, size))

    def count_ahead(self, ranker: CountsAhead) -> np.ndarray:
        """(n, 3) as `Ranker.count_ahead` gives them, for each of `queries`."""
        return ranker.count_ahead(self.task)

    def count_more_popular(self, orders: Iterable[Popularity]) -> np.ndarray:
        """The same counts, without a model."""
        return count_more_popular(self.task, orders)

    def ranks_from(self, counts: np.ndarray, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        """From the counts of all queries, or of those at the positions `which`."""
        if counts[:, 2].any():
            raise NonFiniteScoreError
        ranks = 1 + counts[:, 0] + TIE_SHARES[self.protocol.ties] * counts[:, 1]
        return np.where(self._has_odd_type[which], self._candidate_count, ranks)

    @property
    def _candidate_count(self) -> int:
        return len(self.graph.entities if self.candidates is None else self.candidates)

    def report(self, counts: np.ndarray, by: Sequence[str] = (), *, baselines: bool = False) -> dict[str, Any]:
        """The metrics of what `count_ahead` gives, as `kgtrain eval --json` prints them."""
        if unknown := set(by) - set(BREAKDOWNS):
            raise InputError(f"metrics cannot be broken down by {unknown.pop()!r}, only by relation or side.")
        ranks, others = self.ranks_from(counts), {}
        if baselines and len(self.graph.train):
            for name, orders in BASELINES.items():
                others[name] = self.ranks_from(self.count_more_popular(orders(self.graph, self.queries)))

        def row(which: np.ndarray | slice) -> dict[str, Any]:
            return metrics(ranks[which]) | {name: metrics(theirs[which]) for name, theirs in others.items()}

        result = row(slice(None)) | {"tied": float(np.mean(counts[:, 1] > 0))}
        result["mrr_interval"] = interval(1 / ranks, self.triple_of_query, (0.0, 1.0))
        result |= {"protocol": self._describe_protocol(), "unseen": self._count_unseen()}
        result |= {"left_out": self.left_out, "unknown_origin": self.graph.unknown_origin}
        result |= {} if self.graph.pending is None else self._describe_window()
        if "side" in by:
            sides = {"head": self.queries.head_side, "tail": ~self.queries.head_side}
            result["by_side"] = {side: row(which) for side, which in sides.items() if which.any()}
        if "relation" in by:
            order = np.argsort(self.queries.relations, kind="stable")
            relations, starts = np.unique(self.queries.relations[order], return_index=True)
            names = self.graph.relations.take(relations).to_pylist()
            result["by_relation"] = dict(zip(names, map(row, np.split(order, starts[1:])), strict=True))
        return result

    def without_twins(self, ranks: np.ndarray) -> dict[str, Any]:
        """Of the (n,) ranks of the queries, less those whose triple the model has learned under a twin relation."""
        kept = ranks[~self._learned.has_twin_of(self.triples)[self.triple_of_query]]
        return {"mrr": float(np.mean(1 / kept)) if len(kept) else None, "queries": len(kept)}

    def _describe_protocol(self) -> dict[str, Any]:
        protocol, among, relations = self.protocol, self.protocol.among, self.protocol.relations
        entities, candidates = self._candidate_count, "all" if among is None else "listed"
        unlisted = replace(protocol, among=None).asks(self._all_triples).sum() - protocol.asks(self._all_triples).sum()
        return {
            "split": self.split,
            "filtered": protocol.filtered,
            "filtered_by": ["train", "valid"] if self.is_validation else ["train", "valid", "test"],
            "ties": protocol.ties,
            "sides": protocol.side,
            "relations": None if relations is None else self.graph.relations.take(relations).to_pylist(),
            "typed": protocol.typed,
            "candidates": "sampled" if 0 < protocol.sample_candidates < entities else candidates,
            "entities": min(protocol.sample_candidates or entities, entities),
            "among": None if among is None else len(among),
            "unlisted_answers": int(unlisted),
            "answers_of_other_types": int(self._has_odd_type.sum()),
            "sampled": self.sampled_share < 1,
            "triples": len(self.triples),
            "triples_chosen": self._chosen_triples,
            "triples_in_split": len(self._all_triples),
        }

    def _describe_window(self) -> dict[str, Any]:
        """The times of the triples, and what became of the entities that training never saw."""
        graph, asked = self.graph, self.protocol.asks(self._all_triples)
        triples = self._all_triples[asked.any(0)]
        later = {
            "entities": later_entities(graph, triples),
            "queries_left_out": int(asked.sum() - self.protocol.asks_of(graph, triples).sum()),
            "answers": int((graph.degrees[self.answers] == 0).sum()),
        }
        return {"window": span_of(times_of(graph, triples)), "later": later}

    def _count_unseen(self) -> dict[str, int]:
        """What the ranked triples hold that training never saw. Those triples are ranked like any other."""
        ends, relations = self.triples[:, [HEAD, TAIL]], self.triples[:, RELATION]
        new_ends, new_relations = self.graph.degrees[ends] == 0, self.graph.relation_counts[relations] == 0
        return {
            "entities": len(np.unique(ends[new_ends])),
            "relations": len(np.unique(relations[new_relations])),
            "triples": int((new_ends.any(1) | new_relations).sum()),
        }


def followed_metric(result: Mapping[str, Any]) -> str:
    """The one by which the result's run chooses its best model."""
    return result.get("metric", "mrr")


def followed_value(result: Mapping[str, Any]) -> float:
    return result[followed_metric(result)]


def list_metrics(result: dict[str, Any]) -> list[str]:
    """The names of the Recall@K and NDCG@K that it has."""
    return list(filter(_LIST_METRIC.fullmatch, result))


def metric_title(name: str) -> str:
    return name.capitalize() if name.startswith(("hits", "recall")) else name.upper()


def warn_if_no_better(result: dict[str, Any]) -> None:
    metric = followed_metric(result)
    best = max((name for name in BASELINES if name in result), key=lambda name: result[name][metric], default=None)
    if best and result[metric] <= result[best][metric]:
        log.warning(
            "the model does not beat the baseline: its %s %s is %.4f, and ranking %s gives %.4f. "
            "Train for longer, or try another train.lr or model.name.",
            *(result["protocol"]["split"], metric_title(metric), result[metric]),
            *(BASELINE_TITLES[best], result[best][metric]),
        )


def summary(result: dict[str, Any]) -> str:
    """A result's metrics on one line."""
    cells = metric_cells(result, 4)
    return "  ".join(f"{metric_title(name)} {cells[name]}" for name in metric_names(result))


def metric_names(result: dict[str, Any]) -> list[str]:
    return [*METRICS, *list_metrics(result)]


def metric_cells(result: dict[str, Any], digits: int) -> dict[str, str]:
    """A result's metrics as a row of a table, by column."""
    return {name: metric_text(result[name], 1 if name == "mr" else digits) for name in metric_names(result)}


def metric_text(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:.{digits}f}"
