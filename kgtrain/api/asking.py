"""`predict`, `score` and `similar`: from names to a search, and from its hits to tables of names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from kgtrain.console import log
from kgtrain.data.graph import KnowledgeGraph
from kgtrain.data.known import KnownAnswers, Queries
from kgtrain.data.lookup import NameLookup, warn_of_untrained
from kgtrain.data.readers.columns import ROLES
from kgtrain.errors import InputError, check_choice
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.search import ANCHOR, CANDIDATE, RELATION, Hits, Search

Names = str | Sequence[str] | None


def _check_top(top: int) -> None:
    if not 1 <= top < 2**63:
        raise InputError(f"top cannot be {top}. It should be 1 or more, and below 2**63.")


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

    def __post_init__(self) -> None:
        self.ask = self.ask or self._natural_ask()
        check_choice("ask", self.ask, ROLES)
        check_choice("known", self.known, ("exclude", "mark", "keep"))
        _check_top(self.top)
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

    def search(self, graph: KnowledgeGraph) -> Search:
        lookup, ids = NameLookup(graph, skip_unknown=self.skip_unknown), {}
        for slot, names in self.slots.items():
            if names is not None:
                ids[slot] = lookup.distinct_ids("relation" if slot == "relation" else "entity", names)
        lookup.check()
        anchor, candidate = ("tail", "head") if self.ask == "head" else ("head", "tail")
        if self.type:
            typed = lookup.of_type(self.type)
            ids[candidate] = ids[candidate][np.isin(ids[candidate], typed)] if candidate in ids else typed
        if empty := [slot for slot in ids if not len(ids[slot])]:
            raise InputError(
                f"no {empty[0]} is left to score. Check the list" + (" and the type." if self.type else ".")
            )
        roles = {anchor: ANCHOR, "relation": RELATION, candidate: CANDIDATE}
        return Search(
            ids.get(anchor, np.arange(len(graph.entities))),
            ids.get("relation", np.arange(len(graph.relations))),
            ids.get(candidate),
            self.ask == "head",
            {roles[slot] for slot in self.per or ()},
            self.top,
            (lambda queries: _known(graph, queries)) if self.known == "exclude" else None,
        )


def _known(graph: KnowledgeGraph, queries: Queries) -> KnownAnswers:
    return KnownAnswers.find(queries, graph.splits.values(), len(graph.entities))


def predictions(question: Question, graph: KnowledgeGraph, scorer: Scorer, *, is_typed: bool) -> Iterator[pa.Table]:
    search = question.search(graph)
    if is_typed and search.candidates is None:
        log.warning("this model learned to rank within a type, and other types may score high. Add --type.")
    if search.head_side and scorer.model.config.reciprocal:
        log.info("These are the scores of head queries. `kgtrain score` gives the same with --side head.")
    found, has_warned = search.run(scorer), False
    if question.best_per_candidate:
        search = replace(search, per={RELATION if question.ask == "relation" else CANDIDATE}, top=1)
        found = iter([Hits.best([hits._replace(groups=hits.groups * 0) for hits in search.run(scorer)], question.top)])
    for hits in found:
        queries = search.queries(hits.queries)
        triples = np.stack([queries.anchors, queries.relations, hits.candidates], axis=1)
        has_warned = has_warned or warn_of_untrained(graph, triples[:, ::2], triples[:, 1])
        table = scored_triples(graph, triples[:, ::-1] if search.head_side else triples, hits.scores)
        table = table.append_column("rank", pa.array(hits.ranks))
        if question.known == "mark":
            is_known = _known(graph, queries).contains(np.arange(len(triples)), hits.candidates)
            table = table.append_column("known", pa.array(is_known))
        yield table


def scored_triples(graph: KnowledgeGraph, triples: np.ndarray, scores: np.ndarray) -> pa.Table:
    return pa.table([*graph.names_of(triples), pa.array(scores)], names=[*ROLES, "score"])


def score_triples(scorer: Scorer, triples: np.ndarray, side: str) -> np.ndarray:
    """(n,) scores of (n, 3) triples."""
    check_choice("side", side, ("tail", "head"))
    queries, answers = Queries.both_sides(triples)
    which = queries.head_side == (side == "head")
    return scorer.score_pairs(queries.take(which), answers[which])


def neighbours(
    scorer: Scorer, names: pa.Array, ids: np.ndarray, candidates: np.ndarray | None, top: int
) -> Iterator[pa.Table]:
    """For a `SimilarityScorer`. Nothing is its own neighbour."""
    _check_top(top)
    if not len(ids) or (candidates is not None and not len(candidates)):
        raise InputError("no name is left to compare. Check the list.")
    search = Search(ids, np.zeros(1, int), candidates, False, {ANCHOR}, top, lambda own: KnownAnswers.only(own.anchors))
    for hits in search.run(scorer):
        columns = names.take(ids[hits.queries]), names.take(hits.candidates), hits.scores, hits.ranks
        yield pa.table(list(columns), names=["name", "neighbour", "score", "rank"])
