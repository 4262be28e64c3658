"""Fitting a re-ranker to a model. The test triples are put aside first, so they cannot influence it."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from kgtrain.console import counted, log, progress
from kgtrain.evidence.adjacency import Adjacency, steps_of
from kgtrain.evidence.candidates import CandidateFinder, Candidates
from kgtrain.evidence.cold_copies import with_cold_copies
from kgtrain.evidence.combiner import FOLDS, Capacity, Combiner, CombinerExamples, fit_combiner
from kgtrain.evidence.feature_network import FeatureNetwork, fit_network
from kgtrain.evidence.limits import MiningLimits
from kgtrain.evidence.mining import Miner
from kgtrain.evidence.reranker import FittedReranker, folds_of, member_scores, shortlists_of
from kgtrain.evidence.rules import Rules
from kgtrain.kg.graph import HEAD, TAIL, KnowledgeGraph, Ties, no_triples
from kgtrain.kg.known import KnownAnswers, Queries
from kgtrain.kg.learned import Learned
from kgtrain.kg.splitting import units_of
from kgtrain.kg.twins import Twins
from kgtrain.ranking.evaluation import Evaluation, Protocol, metrics
from kgtrain.ranking.reranking import Reranker, Shortlists, count_listed, in_parts
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.vectors import VectorRanker

_TRIPLES_PER_EFFORT, _MOST_TRIPLES, _LEAST_TRIPLES = 20_000, 40_000, 200
# The multiplications that scoring all entities with the vectors may take, for each unit of effort.
_PRODUCTS_PER_EFFORT = 1e12
_TRIPLES_AT_ONCE = 512
_LARGE_GAIN = 0.025
# Features are kept if their gain in MRR is this many standard errors. New entities take first places from old ones, so
# the MRR may barely rise. It is then enough that such answers reach the top ten, by the second number.
_ERRORS_FOR_FEATURES, _ERRORS_IN_HITS = 2, 3
# Each stage ends by this share of the time limit.
_RULES_BY, _CANDIDATES_BY, _COMBINERS_BY = 0.45, 0.7, 0.88


class Clock(NamedTuple):
    started: float
    limit: float | None

    def deadline(self, share: float) -> float:
        return self.started + share * (self.limit or math.inf)

    def halves(self) -> tuple["Clock", "Clock"]:
        """For two fits in the time that is left. The first has no rules to mine, so it begins at that point."""
        if not self.limit:
            return self, self
        half = max(1e-3, self.started + self.limit - (now := time.monotonic())) / 2
        whole = half / (1 - _RULES_BY)
        return Clock(now + half - whole, whole), Clock(now + half, half)


def mine_rules(
    graph: KnowledgeGraph,
    adjacency: Adjacency,
    limits: MiningLimits,
    ties: Ties | None,
    clock: Clock,
    earlier: Mapping[int, Rules] | None = None,
) -> FittedReranker:
    """A re-ranker that has no combiner yet. `ties` are those of the split that its combiner is fitted on.

    `earlier` are the rules of another graph with the same relations.
    """
    steps = counted(limits.longest, "step")
    log.info("Mining rules of up to %s, each of which follows up to %d paths.", steps, limits.fan_out)
    rules = Miner(graph, adjacency, limits).mine_all(clock.deadline(_RULES_BY), earlier or {})
    if time.monotonic() >= clock.deadline(_RULES_BY):
        log.warning("the time limit cut the mining short, so some relations have fewer rules or none.")
    summary: dict[str, Any] = {"rules": sum(len(of_step.steps) for of_step in rules.values())}
    return FittedReranker(limits, rules, None, summary | ({"split_ties": ties} if ties else {}))


def with_combiner(
    reranker: FittedReranker,
    graph: KnowledgeGraph,
    finder_for: Callable[[FittedReranker], CandidateFinder],
    scorer: Scorer,
    protocol: Protocol,
    hidden: int | None,
    clock: Clock,
) -> FittedReranker:
    """It is fitted on validation triples of any relation, and judged by those that the run's `protocol` asks for.

    The entities' features are used only if a second combiner, which has them, beats the best without.
    """
    graph = replace(graph, test=no_triples())
    triples = _chosen_triples(graph, scorer, protocol, reranker.limits)
    first_clock, second_clock = clock.halves() if graph.features else (clock, clock)

    def fitted(untrained: FittedReranker, triples: ndarray, clock: Clock) -> tuple[FittedReranker, _HeldOut, Ranks]:
        log.info("Finding the candidates of %s.", counted(len(triples), "validation triple"))
        held_out = _HeldOut(graph, triples, finder_for(untrained), scorer, protocol, clock.deadline(_CANDIDATES_BY))
        capacities = _capacities(len(held_out.examples.queries), hidden, untrained)
        best, tried = _best_combiner(held_out, capacities, clock.deadline(_COMBINERS_BY))
        ranks = held_out.ranks_by(best)
        measured = held_out.gain(1 / ranks.reranked, 1 / ranks.vectors)
        measured |= metrics(ranks.reranked) | {"vectors": metrics(ranks.vectors)}
        summary = untrained.summary | {"hidden": best and best.outer.shape[1], "tried": tried, "valid": measured}
        is_better = is_more_than_luck(measured["gain"], measured["standard_error"])
        ranks = ranks if is_better else ranks._replace(reranked=ranks.vectors)
        return untrained._replace(combiner=best if is_better else None, summary=summary), held_out, ranks

    plain, held_out, without = fitted(reranker, triples, first_clock)
    if not graph.features:
        return plain
    verdict: dict[str, Any] = {"used": False, "sets": [each.kind for each in graph.features]}
    triples = held_out.triples
    del held_out
    log.info("Learning from the entities' features.")
    if network := fit_network(graph, reranker.limits.effort, second_clock.deadline(_RULES_BY)):
        described, held_out, ranks = fitted(with_network(reranker, network, graph), triples, second_clock)
        # A time limit may have left fewer triples for the second.
        after, before = ranks.reranked, without.reranked[np.isin(without.triples, ranks.triples)]
        verdict |= held_out.gain(1 / after, 1 / before)
        hits = held_out.gain(*(held_out.has_cold_answer & (each <= 10) for each in (after, before)))
        errors = 0 if hits["gain"] > _ERRORS_IN_HITS * hits["standard_error"] else _ERRORS_FOR_FEATURES
        if described.combiner and verdict["gain"] > errors * verdict["standard_error"]:
            return described._replace(summary=described.summary | {"features": verdict | {"used": True}})
    return plain._replace(summary=plain.summary | {"features": verdict})


def with_network(reranker: FittedReranker, network: FeatureNetwork, graph: KnowledgeGraph) -> FittedReranker:
    return reranker._replace(network=network, keys=network.keys(graph.features, np.arange(len(graph.entities))))


def _best_combiner(
    held_out: "_HeldOut", capacities: list[Capacity], deadline: float
) -> tuple[Combiner | None, list[dict[str, Any]]]:
    """And how each of them did."""
    best, tried = None, []
    for number, capacity in enumerate(capacities):
        # Each may take its share of the time that is left.
        share = (1 + capacity.hidden / 8) / sum(1 + later.hidden / 8 for later in capacities[number:])
        combiner = fit_combiner(held_out.examples, capacity, (now := time.monotonic()) + share * (deadline - now))
        tried.append({"hidden": capacity.hidden, "mrr_of_shortlists": held_out.mrr_of_shortlists(combiner)})
        if tried[-1] is max(tried, key=lambda each: each["mrr_of_shortlists"]):
            best = combiner
        log.info(
            "Fitted %s.", f"a combiner of {capacity.hidden} hidden units" if capacity.hidden else "a linear combiner"
        )
    return best, tried


def is_more_than_luck(gain: float, standard_error: float) -> bool:
    """Less proof is asked of a large gain. With few triples, even a real one can fall short of two errors."""
    return gain > standard_error * (1 if gain > _LARGE_GAIN else 2)


def _chosen_triples(graph: KnowledgeGraph, scorer: Scorer, protocol: Protocol, limits: MiningLimits) -> ndarray:
    """As many validation triples as the effort allows, in a random order, but those of the run's question first."""
    products = 2 * np.count_nonzero(graph.degrees) * scorer.model.dim
    affordable = limits.effort * min(_TRIPLES_PER_EFFORT, _PRODUCTS_PER_EFFORT / products)
    triples = np.random.default_rng(0).permutation(Learned(graph).held_out("valid"))
    triples = triples[np.argsort(~protocol.asks_of(graph, triples).any(0), kind="stable")]
    return triples[: round(min(_MOST_TRIPLES, max(_LEAST_TRIPLES, affordable)))]


def _capacities(examples: int, hidden: int | None, reranker: FittedReranker) -> list[Capacity]:
    """Those to choose among. A wide combiner is tried only where there are examples and time for it."""
    if not examples:
        return []
    widths = [0, 32, 96] if examples > 10_000 and reranker.limits.effort >= 3 else [0, 32]
    if reranker.network:  # A linear one could not weigh the features differently for a cold entity.
        widths = widths[1:]
    return [
        Capacity(width, 2 if not width else 5 if width < 64 else 10)
        for width in (widths if hidden is None else [hidden])
    ]


class Ranks(NamedTuple):
    """Of n validation queries, out of fold and against all entities."""

    reranked: ndarray  # (n,)
    vectors: ndarray  # (n,)
    triples: ndarray  # (n,) the position of each one's triple


class _HeldOut:
    """Validation triples with their candidates."""

    _candidates: Candidates

    def __init__(
        self,
        graph: KnowledgeGraph,
        triples: ndarray,
        finder: CandidateFinder,
        scorer: Scorer,
        protocol: Protocol,
        deadline: float,
    ) -> None:
        self._scorer, self._adjacency = scorer, finder.adjacency
        # In a split that never makes a cold entity an answer, listing those could only count against the features.
        self._lists_cold = bool((graph.degrees[triples[:, [HEAD, TAIL]]] == 0).any())
        self.triples = triples = self._find_candidates(triples, finder, scorer, deadline)
        queries, answers = Queries.both_sides(triples)
        rows = self._rows(queries)
        entities = np.where(self._candidates.ties[rows], -1, self._candidates.entities[rows])
        if graph.pending is None:  # Only the future shows how likely a cold entity is. See `cold_copies`.
            entities[graph.degrees[entities] == 0] = -1
        listed, places = np.nonzero(entities == answers[:, None])
        known = KnownAnswers.find(queries, [graph.valid], len(graph.entities))
        is_known = known.contains(listed[:, None], entities[listed].clip(0))
        competes = (entities[listed] >= 0) & (~is_known | (entities[listed] == answers[listed, None]))
        folds = np.tile(folds_of(graph, triples), 2)[listed]
        self.examples = CombinerExamples(self._candidates.features, self._steps, rows[listed], places, competes, folds)
        if finder.by_features:
            self.examples = with_cold_copies(self.examples)
            self._candidates = self._candidates._replace(features=self.examples.features[: len(self._steps)])
        self._evaluation = Evaluation(graph, triples, "valid", protocol)
        self.has_cold_answer = graph.degrees[self._evaluation.answers] == 0

    def _find_candidates(self, triples: ndarray, finder: CandidateFinder, scorer: Scorer, deadline: float) -> ndarray:
        """Gives the triples that there was time for."""
        queries = Queries.both_sides(triples)[0]
        distinct, positions = queries.distinct()
        shape = len(distinct.anchors), finder.places
        self._keys, self._steps = distinct.keys, steps_of(distinct)
        self._candidates = Candidates(
            np.full(shape, -1, np.int32), np.zeros((*shape, finder.columns), np.float16), np.zeros(shape, np.int8)
        )
        is_done, count = np.zeros(len(distinct.anchors), bool), 0
        with progress("finding candidates", len(triples), " triples") as bar:
            while count < len(triples) and not (count and time.monotonic() >= deadline):
                wanted = np.unique(positions.reshape(2, -1)[:, count : count + _TRIPLES_AT_ONCE])
                if len(wanted := wanted[~is_done[wanted]]):
                    found = finder.find(scorer, distinct.take(wanted), lists_cold=self._lists_cold)
                    for stored, new in zip(self._candidates, found, strict=True):
                        stored[wanted] = new
                is_done[wanted], count = True, min(len(triples), count + _TRIPLES_AT_ONCE)
                bar.update(count - bar.n)
        if count < len(triples):
            log.warning("the time limit leaves time for only %s.", counted(count, "validation triple"))
        return triples[:count]

    def _rows(self, queries: Queries) -> ndarray:
        return np.searchsorted(self._keys, queries.keys)

    def _shortlists(self, combiner: Combiner, queries: Queries, answers: ndarray | None) -> Shortlists:
        """Each by the member of the combiner that was fitted without its triple."""
        assert answers is not None
        rows, positions = np.unique(self._rows(queries), return_inverse=True)
        candidates = Candidates(*(each[rows] for each in self._candidates))
        scores = member_scores(combiner, candidates, self._steps[rows])
        folds = folds_of(self._evaluation.graph, queries.triples(answers))
        return shortlists_of(candidates, positions, scores[positions, :, folds])

    def mrr_of_shortlists(self, combiner: Combiner) -> float:
        """An answer outside its shortlist counts as 0, since every combiner gives it the same rank."""
        task, total = self._evaluation.task, 0.0
        for which in in_parts(task.queries):
            answers = task.answers[which]
            lists = self._shortlists(combiner, task.queries.take(which), answers)
            answer_scores = lists.scores_of(np.arange(len(which)), answers)
            counts = count_listed(task, which, lists, answer_scores)
            total += np.sum(~np.isnan(answer_scores) / self._evaluation.ranks_from(counts, which))
        return float(total / len(task.answers))

    def ranks_by(self, combiner: Combiner | None) -> Ranks:
        evaluation, vectors = self._evaluation, VectorRanker(self._scorer)
        ranks = before = evaluation.ranks_from(evaluation.count_ahead(vectors))
        if combiner:
            reranker = Reranker(vectors, evaluation.graph, self._adjacency.answers, partial(self._shortlists, combiner))
            ranks = evaluation.ranks_from(evaluation.count_ahead(reranker.out_of_fold()))
        return Ranks(ranks, before, evaluation.positions[evaluation.triple_of_query])

    def gain(self, after: ndarray, before: ndarray) -> dict[str, Any]:
        """Between two (n,) measures of its queries, such as their reciprocal ranks."""
        evaluation, gains = self._evaluation, after.astype(float) - before
        # The two queries of a triple are correlated, and so are triples that were held out together.
        clusters = evaluation.triple_of_query
        if ties := evaluation.graph.split_ties:
            clusters = units_of(evaluation.triples, ties, Twins.of(evaluation.graph.train))[clusters]
        spread = math.sqrt(np.square(np.bincount(clusters, gains - gains.mean())).sum()) / len(gains)
        return {
            "gain": float(gains.mean()),
            "standard_error": spread if len(evaluation.triples) >= FOLDS else 1.0,
            "triples": len(evaluation.triples),
        }
