"""`kgtrain predict`: from names to a search, and from its hits to tables of names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from kgtrain.console import log
from kgtrain.data.lookup import warn_of_odd_types
from kgtrain.errors import InputError, check_choice, check_top
from kgtrain.inference.excluding import Excluded, Exclusions
from kgtrain.inference.explaining import with_evidence
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.inference.scoring import scored_triples
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import HEAD, ROLES, SPLITS, TAIL, KnowledgeGraph
from kgtrain.kg.known import KnownAnswers, Queries
from kgtrain.kg.labels import Labels
from kgtrain.kg.learned import Learned
from kgtrain.ranking.ranker import Ranker
from kgtrain.ranking.reranking import QUERIES_AT_ONCE
from kgtrain.ranking.top import ANCHOR, CANDIDATE, RELATION, Hits, Search, TypeFilter

Names = str | Sequence[str] | None
# The rows of the allowed types are gathered if they are less than this share, or if so many queries share the copy.
# Otherwise all are scored in place.
_FEW_CANDIDATES, _MANY_QUERIES = 0.2, 256


@dataclass
class Question:
    """The arguments of `TrainedModel.predict`."""

    slots: Mapping[str, Names]
    ask: str | None = None
    per: Sequence[str] | None = None
    top: int = 10
    known: str = "exclude"
    type: str | None = None
    best_per_candidate: bool = False
    skip_unknown: bool = False
    untyped: bool = False
    evidence: bool = False
    exclude: Exclusions | None = None

    def __post_init__(self) -> None:
        self.ask = self.ask or self._natural_ask()
        check_choice("ask", self.ask, ROLES)
        check_choice("known", self.known, ("exclude", "exclude-train", "mark", "keep"))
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

    def search(self, run: LoadedRun, ranker: Ranker) -> Search:
        graph, ids, nonsense = run.graph, self._given_ids(run, ranker), run.nonsense(ranker)
        anchor, candidate = ("tail", "head") if self.ask == "head" else ("head", "tail")
        relations, types = ids.get("relation", np.flatnonzero(run.trained.relations)), None
        excluded = Excluded.read(self.exclude, run.lookup(self.skip_unknown), run.config.data)
        anchors = (
            ids[anchor]
            if anchor in ids
            else np.setdiff1d(np.flatnonzero(ranker.answerable(run.trained).entities), excluded.entities, True)
        )
        if not len(anchors):
            raise InputError(f"--exclude hides every entity, so no {anchor} is left to score.")
        if graph.types is not None and not self.untyped:
            allowed = _allowed_types(graph, ids)
            types = TypeFilter(graph.types.ids, allowed[anchor], allowed[candidate])
            kinds = types.candidates[relations].any(0)
            are_few = graph.type_counts[kinds].sum() < _FEW_CANDIDATES * len(graph.entities)
            if candidate not in ids and (are_few or len(anchors) * len(relations) >= _MANY_QUERIES):
                ids[candidate] = np.flatnonzero(kinds[graph.types.ids])
        roles = {anchor: ANCHOR, "relation": RELATION, candidate: CANDIDATE}
        return Search(
            anchors,
            relations,
            ids.get(candidate),
            self.ask == "head",
            {roles[slot] for slot in self.per or ()},
            self.top,
            self._hidden_answers(run, excluded.triples),
            types,
            nonsense._replace(entities=np.union1d(nonsense.entities, excluded.entities)),
        )

    def _hidden_answers(self, run: LoadedRun, triples: np.ndarray) -> Callable[[Queries], KnownAnswers] | None:
        splits, more = {"exclude": SPLITS, "exclude-train": ("train",)}.get(self.known, ()), [triples]
        if self.known == "exclude-train" and run.graph.inherited is not None:
            held_out = np.concatenate([run.graph.valid, run.graph.test])
            more.append(held_out[Learned(run.graph).contains(held_out)])
        return partial(run.index.known, splits=splits, more=more) if splits or len(triples) else None

    def hits(self, search: Search, ranker: Ranker) -> Iterator[Hits]:
        if not self.best_per_candidate:
            return ranker.top(search)
        search = replace(search, per={RELATION if self.ask == "relation" else CANDIDATE}, top=1)
        return iter([Hits.best([hits._replace(groups=hits.groups * 0) for hits in ranker.top(search)], self.top)])

    def agreement(self, search: Search, hits: Hits, of_members: Sequence[Hits]) -> np.ndarray:
        """(n,) the share of an ensemble's members that list each hit too."""
        listed = self._identities(search, hits)
        return np.mean([occur_in(listed, self._identities(search, theirs)) for theirs in of_members], axis=0).round(3)

    def _identities(self, search: Search, hits: Hits) -> np.ndarray:
        """(n, 3) what makes a hit the same row as one of another model's: its triple, or else its candidate alone."""
        triples = search.queries(hits.queries).triples(hits.candidates)
        return triples * (np.array(ROLES) == self.ask) if self.best_per_candidate else triples

    def _given_ids(self, run: LoadedRun, ranker: Ranker) -> dict[str, np.ndarray]:
        """Of each slot that is not open."""
        lookup, ids = run.query_lookup(self.skip_unknown, ranker), {}
        for slot, names in self.slots.items():
            if names is not None:
                find = lookup.candidate_ids if slot == self.ask else lookup.distinct_ids
                ids[slot] = find("relation" if slot == "relation" else "entity", names)
        lookup.check()
        if self.type:
            slot, typed = "head" if self.ask == "head" else "tail", run.graph.entities_of_type(self.type)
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


def predictions(run: LoadedRun, ranker: Ranker, question: Question, labels: Labels) -> Iterator[pa.Table]:
    graph, search, members = run.graph, question.search(run, ranker), ranker.members
    side = "head" if search.head_side else "tail"
    if members:  # Their hits must come in the same parts as the ranker's.
        search = replace(search, most_queries=QUERIES_AT_ONCE)
    if search.head_side and ranker.sides_differ:
        log.info("These are the scores of head queries. `kgtrain score` gives the same with --side head.")
    is_calibrated, count = run.calibration_if_any(ranker) is not None, 0
    for hits, *of_members in zip(*(question.hits(search, each) for each in (ranker, *members)), strict=True):
        queries = search.queries(hits.queries)
        triples, count = queries.triples(hits.candidates), count + len(hits.queries)
        table = scored_triples(graph, triples, hits.scores).append_column("rank", pa.array(hits.ranks))
        if question.known == "mark":
            is_known = run.index.known(queries).contains(np.arange(len(triples)), hits.candidates)
            table = table.append_column("known", pa.array(is_known))
        table = labels.of_triples(table, triples)
        if is_calibrated:
            chances = run.probabilities(ranker, side, triples, hits.scores)
            table = table.append_column("probability", pa.array(chances, from_pandas=True))
        if members:
            # The members cannot judge an entity that has only features, since its rows are random.
            lacks_row = ~run.trained.entities[triples[:, [HEAD, TAIL]]].all(1)
            shares = question.agreement(search, hits, of_members)
            table = table.append_column("agreement", pa.array(shares, mask=lacks_row))
        yield with_evidence(table, graph, run.explainer, triples, search.head_side) if question.evidence else table
    if search.types and not count:
        log.warning("no triple is left that has the types of its relation. --untyped ranks all types.")
