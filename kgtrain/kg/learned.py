"""What a model has learned: its training triples, and those that it inherited without training on them itself.

A model inherits triples from the runs that it started from, from an ensemble's members, and from a borrowed combiner.
They are kept as hashes of names, since a later graph may lack a name that one after it has again.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import occur_in, starts_with
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph, no_triples, offsets_and_text
from kgtrain.kg.known import positions_in
from kgtrain.kg.removed import are_removed, with_removed
from kgtrain.kg.twins import Twins

_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_TWINS: WeakKeyDictionary[KnowledgeGraph, Twins] = WeakKeyDictionary()  # Each split's ranking asks for the same ones.


class Learned:
    """Of the model whose graph this is. All triples are (n, 3) ids of that graph."""

    def __init__(self, graph: KnowledgeGraph) -> None:
        self.graph = graph

    @cached_property
    def inherited(self) -> np.ndarray:
        """Those between the graph's entities. A relation that the graph lacks gets an id behind the graph's."""
        return no_triples() if self.graph.inherited is None else _ids(self.graph, self.graph.inherited)

    @property
    def _validated(self) -> np.ndarray:
        return self.graph.valid if self.graph.is_validated else no_triples()

    def contains(self, triples: np.ndarray) -> np.ndarray:
        """(n,) whether the model has learned each."""
        return _among(triples, self.graph.train) | _among(triples, self.inherited)

    def is_validation(self, triples: np.ndarray) -> bool:
        """Whether all of these that the model has not learned are validation triples."""
        is_valid = _among(triples, self._validated)
        return bool(is_valid.any() and self.contains(triples[~is_valid]).all())

    def left_out(self, triples: np.ndarray, split: str) -> np.ndarray:
        """(n,) those that no metric of this split may count. Validation triples chose the model, and cannot test it."""
        if split == "train":
            return np.zeros(len(triples), bool)
        return self.contains(triples) | (split != "valid" and _among(triples, self._validated))

    def held_out(self, split: str) -> np.ndarray:
        """The triples of a split that count."""
        triples = self.graph.splits[split]
        return triples[~self.left_out(triples, split)]

    @property
    def twins(self) -> Twins:
        if self.graph not in _TWINS:
            _TWINS[self.graph] = Twins.of(*self.graph.splits.values(), self.inherited)
        return _TWINS[self.graph]

    def has_twin_of(self, triples: np.ndarray) -> np.ndarray:
        """(n,) whether the model has learned each under a twin relation."""
        return self.twins.given_away(triples, self.graph.train) | self.twins.given_away(triples, self.inherited)


def inheriting(graph: KnowledgeGraph, sources: Iterable[KnowledgeGraph]) -> KnowledgeGraph:
    """The graph of a model that is built from the models of these graphs, and so has learned all that they have."""
    for source in sources:
        graph = replace(graph, unknown_origin=graph.unknown_origin or source.unknown_origin)
        alignment = Alignment.between(source, graph)
        trained = alignment.translate(source.train)
        is_kept = (trained >= 0).all(1)
        if not starts_with(graph.train, trained.compress(is_kept, axis=0)):  # It does in an update, or on one split.
            is_kept = _among(trained, graph.train)
        graph = with_inherited(graph, hashed(source, source.train[~is_kept]))
        if source.inherited is not None:
            graph = with_inherited(graph, source.inherited)
        graph, lacking = with_removed(graph, source.removed), source.entities.filter(alignment.entities < 0)
        graph = forgetting(graph, lacking.filter(are_removed(lacking, graph.removed)))
    return _without_twins_given_away(graph)


def _without_twins_given_away(graph: KnowledgeGraph) -> KnowledgeGraph:
    """A split of ours must give nothing away. So a held-out triple that is known under a twin counts as learned."""
    if graph.split_ties is None:
        return graph
    held_out = np.concatenate([graph.valid, graph.test])
    return with_inherited(graph, hashed(graph, held_out[Learned(graph).has_twin_of(held_out)]))


def forgetting(graph: KnowledgeGraph, entities: pa.LargeStringArray) -> KnowledgeGraph:
    """Without the inherited triples of removed entities. No later graph has those, so no metric could count them."""
    if graph.inherited is None or not len(entities):
        return graph
    inherited = hashed_without(graph.inherited, entities)
    return replace(graph, inherited=inherited if len(inherited) else None)


def hashed_without(hashes: np.ndarray, entities: pa.LargeStringArray) -> np.ndarray:
    """Those of (n, 3) hashed triples that have none of these entities."""
    return hashes[~np.isin(hashes[:, [HEAD, TAIL]], _name_hashes(entities)).any(1)]


def with_inherited(graph: KnowledgeGraph, hashes: np.ndarray) -> KnowledgeGraph:
    """`hashes` are (n, 3), as `hashed` gives them."""
    if not len(hashes):
        return graph
    joined = hashes if graph.inherited is None else np.concatenate([graph.inherited, hashes])
    joined = joined[np.lexsort(joined.T)]
    return replace(graph, inherited=joined[np.append(True, (joined[1:] != joined[:-1]).any(1))])


def hashed(graph: KnowledgeGraph, triples: np.ndarray) -> np.ndarray:
    """(n, 3) uint64: the hash of each name in the triples."""
    columns = []
    for names, ids in zip((graph.entities, graph.relations, graph.entities), triples.T, strict=True):
        distinct, positions = np.unique(ids, return_inverse=True)
        columns.append(_name_hashes(names.take(distinct))[positions])
    return np.stack(columns, axis=1)


def among_hashed(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(n,) whether each of (n, 3) hashed triples is among (m, 3) others."""
    return _among(hashes.view(np.int64), others.view(np.int64))


def _ids(graph: KnowledgeGraph, hashes: np.ndarray) -> np.ndarray:
    ids = np.empty(hashes.shape, np.int32)
    ids[:, [HEAD, TAIL]] = _positions(_name_hashes(graph.entities), hashes[:, [HEAD, TAIL]])
    relations = _name_hashes(graph.relations)
    ids[:, RELATION] = _positions(
        np.concatenate([relations, np.setdiff1d(hashes[:, RELATION], relations)]), hashes[:, RELATION]
    )
    return ids[(ids >= 0).all(1)]


def _positions(hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each of `wanted` stands in `hashes`, or -1."""
    order = np.argsort(hashes)
    return np.append(order, -1)[positions_in(hashes[order], wanted)]


def _name_hashes(names: pa.LargeStringArray) -> np.ndarray:
    """(n,) 64-bit FNV-1a of each name's UTF-8. Run folders store these, so the function must never change."""
    hashes = np.full(len(names), _FNV_BASIS)
    if len(names):
        offsets, text = offsets_and_text(names)
        lengths, place = np.diff(offsets), 0
        unfinished = np.flatnonzero(lengths)
        while len(unfinished):
            hashes[unfinished] = (hashes[unfinished] ^ text[offsets[unfinished] + place]) * _FNV_PRIME
            place += 1
            unfinished = unfinished[lengths[unfinished] > place]
    return hashes


def _among(triples: np.ndarray, others: np.ndarray) -> np.ndarray:
    return occur_in(triples, others) if len(triples) and len(others) else np.zeros(len(triples), bool)
