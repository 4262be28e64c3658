"""`predict`, `score` and `similar`: from names to a search, and from its hits to tables of names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from kgtrain.api.explaining import with_evidence
from kgtrain.api.model_parts import ModelParts
from kgtrain.console import log
from kgtrain.data.lookup import NameLookup, warn_of_odd_types, warn_of_untrained
from kgtrain.errors import InputError, check_choice, check_top
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import ROLES, KnowledgeGraph
from kgtrain.kg.index import GraphScan
from kgtrain.kg.known import KnownAnswers, Queries
from kgtrain.kg.labels import Labels
from kgtrain.ranking.ensemble import EnsembleScorer
from kgtrain.ranking.reranking import QUERIES_AT_ONCE, Reranking
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.top import ANCHOR, CANDIDATE, RELATION, Hits, Search, TypeFilter

Names = str | Sequence[str] | None
# Gathering the rows of some types costs more than scoring all rows where they lie, unless they are fewer than this.
_FEW_CANDIDATES = 0.2


@dataclass
class Question:
    """The arguments of `TrainedModel.predict`."""

    slots: Mapping[str, Names]
    ask: str | None
    per: Sequence[str] | None
    top: int
    known: str
    type: str | None
    best_per_candidate: bool
    skip_unknown: bool
    untyped: bool
    rerank: bool
    evidence: bool

    def __post_init__(self) -> None:
        self.ask = self.ask or self._natural_ask()
        check_choice("ask", self.ask, ROLES)
        check_choice("known", self.known, ("exclude", "mark", "keep"))
        check_top(self.top)
        if self.per and self.best_per_candidate:
            raise InputError("--best-per-candidate gives one list, so it cannot go with --per.")
        if self.per is None:
            self.per = [slot for slot in ROLES if slot != self.ask and self.slots[slot] is not None]
        for slot in self.per:
            check_choice("per", slot, ROLES)
        if self.type and self.ask == "relation":
            raise InputError("--type restricts a head or a tail, but this asks for relations. Add --ask head or tail.")

    def _natural_ask(self) -> str:
        """A slot that is open, or else one that is a list."""
        order = "tail", "head", "relation"
        open_slots = [slot for slot in order if self.slots[slot] is None]
        return next(iter(open_slots or [slot for slot in order if not isinstance(self.slots[slot], str)]), "tail")

    def search(self, index: GraphScan) -> Search:
        graph, ids = index.graph, self._given_ids(index)
        anchor, candidate = ("tail", "head") if self.ask == "head" else ("head", "tail")
        relations, types = ids.get("relation", np.arange(len(graph.relations))), None
        if graph.types is not None and not self.untyped:
            allowed = _allowed_types(graph, ids)
            types = TypeFilter(graph.types.ids, allowed[anchor], allowed[candidate])
            kinds = types.candidates[relations].any(0)
            if candidate not in ids and graph.type_counts[kinds].sum() < _FEW_CANDIDATES * len(graph.entities):
                ids[candidate] = np.flatnonzero(kinds[graph.types.ids])
        roles = {anchor: ANCHOR, "relation": RELATION, candidate: CANDIDATE}
        return Search(
            ids[anchor] if anchor in ids else np.arange(len(graph.entities)),
            relations,
            ids.get(candidate),
            self.ask == "head",
            {roles[slot] for slot in self.per or ()},
            self.top,
            index.known if self.known == "exclude" else None,
            types,
        )

    def hits(self, search: Search, scorer: Scorer) -> Iterator[Hits]:
        if not self.best_per_candidate:
            return search.run(scorer)
        search = replace(search, per={RELATION if self.ask == "relation" else CANDIDATE}, top=1)
        return iter([Hits.best([hits._replace(groups=hits.groups * 0) for hits in search.run(scorer)], self.top)])

    def identities(self, search: Search, hits: Hits) -> np.ndarray:
        """(n, 3) what makes a hit the same row as one of another model's: its triple, or else its candidate alone."""
        triples = search.queries(hits.queries).triples(hits.candidates)
        return triples * (np.array(ROLES) == self.ask) if self.best_per_candidate else triples

    def _given_ids(self, index: GraphScan) -> dict[str, np.ndarray]:
        """Of each slot that is not open."""
        lookup, ids = NameLookup(index, skip_unknown=self.skip_unknown), {}
        for slot, names in self.slots.items():
            if names is not None:
                ids[slot] = lookup.distinct_ids("relation" if slot == "relation" else "entity", names)
        lookup.check()
        if self.type:
            slot, typed = "head" if self.ask == "head" else "tail", index.graph.entities_of_type(self.type)
            ids[slot] = ids[slot][np.isin(ids[slot], typed)] if slot in ids else typed
        if empty := [slot for slot in ids if not len(ids[slot])]:
            raise InputError(
                f"no {empty[0]} is left to score. Check the list" + (" and the type." if self.type else ".")
            )
        return ids


def _allowed_types(graph: KnowledgeGraph, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """(relations, types) for heads and for tails. An entity that is named beside its relation may have any type."""
    assert graph.types is not None
    allowed = dict(zip(("head", "tail"), graph.relation_types, strict=True))
    for end in [end for end in allowed if end in given and "relation" in given]:
        warn_of_odd_types(graph, given[end], allowed[end][given["relation"]].any(0), end)
        allowed[end] = np.ones_like(allowed[end])
    return allowed


def predictions(question: Question, parts: ModelParts, labels: Labels) -> Iterator[pa.Table]:
    graph, index, scorer = parts.graph, parts.index, parts.scorer
    reranking = parts.evidence.reranking() if question.rerank else None
    alone = replace(question.search(index), most_queries=QUERIES_AT_ONCE) if reranking else question.search(index)
    search = replace(alone, reranking=reranking)
    explainer = parts.evidence.explainer if question.evidence else None
    if search.head_side and (search.reranking or parts.config.model.reciprocal):
        log.info("These are the scores of head queries. `kgtrain score` gives the same with --side head.")
    calibration = parts.probabilities.optional(reranked=search.reranking is not None)
    members = scorer.members if isinstance(scorer, EnsembleScorer) else []
    has_warned, count = False, 0
    for hits, *theirs in zip(
        question.hits(search, scorer), *(question.hits(alone, own) for own in members), strict=True
    ):
        queries = search.queries(hits.queries)
        triples, count = queries.triples(hits.candidates), count + len(hits.queries)
        has_warned = has_warned or warn_of_untrained(graph, triples[:, ::2], triples[:, 1])
        table = scored_triples(graph, triples, hits.scores).append_column("rank", pa.array(hits.ranks))
        if question.known == "mark":
            is_known = index.known(queries).contains(np.arange(len(triples)), hits.candidates)
            table = table.append_column("known", pa.array(is_known))
        table = labels.of_triples(table, triples)
        if calibration:
            table = with_probabilities(table, parts, queries, "head" if search.head_side else "tail", search.reranking)
        if theirs:
            votes = [occur_in(question.identities(search, hits), question.identities(search, own)) for own in theirs]
            table = table.append_column("agreement", pa.array(np.mean(votes, axis=0).round(3)))
        yield with_evidence(table, graph, explainer, triples, search.head_side) if explainer else table
    if search.types and not count:
        log.warning("no triple is left that has the types of its relation. --untyped ranks all types.")


def with_probabilities(
    table: pa.Table, parts: ModelParts, queries: Queries, side: str, reranking: Reranking | None
) -> pa.Table:
    chances = parts.probabilities.of_scores(
        parts.scorer, queries, table["score"].to_numpy(), side, reranking is not None
    )
    return table.append_column("probability", pa.array(chances))


def scored_triples(graph: KnowledgeGraph, triples: np.ndarray, scores: np.ndarray) -> pa.Table:
    return pa.table([*graph.names_of(triples), pa.array(scores)], names=[*ROLES, "score"])


def with_other_columns(table: pa.Table, others: pa.Table) -> pa.Table:
    """A column whose name is taken gets a prefix. A copy of one of the table's labels is left out."""
    for name, column in zip(others.column_names, others.columns, strict=True):
        if name in ("head_label", "tail_label") and name in table.column_names and table[name].equals(column):
            continue
        while name in table.column_names:
            name = f"input_{name}"
        table = table.append_column(name, column)
    return table


def score_triples(scorer: Scorer, triples: np.ndarray, side: str, reranking: Reranking | None = None) -> np.ndarray:
    """(n,) scores of (n, 3) triples."""
    check_choice("side", side, ("tail", "head"))
    asked = Queries.one_side(triples, side)
    return reranking.score_pairs(scorer, *asked) if reranking else scorer.score_pairs(*asked)


def neighbours(
    scorer: Scorer, ids: np.ndarray, candidates: np.ndarray | None, top: int, kind: str, labels: Labels
) -> Iterator[pa.Table]:
    """For a `SimilarityScorer` over entities or relations, as `kind` says. Nothing is its own neighbour."""
    check_top(top)
    if not len(ids) or (candidates is not None and not len(candidates)):
        raise InputError("no name is left to compare. Check the list.")
    names = labels.graph.entities if kind == "entity" else labels.graph.relations
    search = Search(ids, np.zeros(1, int), candidates, False, {ANCHOR}, top, lambda own: KnownAnswers.only(own.anchors))
    for hits in search.run(scorer):
        pairs = {"name": ids[hits.queries], "neighbour": hits.candidates}
        table = pa.table(
            {key: names.take(each) for key, each in pairs.items()} | {"score": hits.scores, "rank": hits.ranks}
        )
        for column, each in pairs.items():
            table = labels.of_column(table, column, kind, each)
        yield table
