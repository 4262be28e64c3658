"""Finding a few names, or the triples of a few entities, in a large graph."""

from bisect import bisect_left, bisect_right
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from kgtrain.jit import kernel
from kgtrain.kg.graph import HEAD, TAIL, KnowledgeGraph, find_ids
from kgtrain.kg.known import KnownAnswers, Queries, spans

# For more names than this, one pass over all entities is as fast as a search for each.
_FEW_NAMES = 200


class GraphScan:
    """Each question takes a pass over the graph, and no memory. That suits a command, which asks only once."""

    def __init__(self, graph: KnowledgeGraph) -> None:
        self.graph = graph

    def named(self, names: pa.LargeStringArray) -> ndarray:
        """(n,) the entity of each name, or -1."""
        return find_ids(names, self.graph.entities)

    def labelled(self, labels: pa.LargeStringArray) -> ndarray:
        """The ascending ids of all entities that have one of these labels."""
        return np.flatnonzero(pc.is_in(self.graph.labels, labels).to_numpy(zero_copy_only=False))

    def known(self, queries: Queries) -> KnownAnswers:
        """The answers that any split gives to the queries."""
        return KnownAnswers.find(queries, self.graph.splits.values(), len(self.graph.entities))


class GraphIndex(GraphScan):
    """For a model that is asked again and again. Each index is built when it is first needed."""

    @cached_property
    def _names(self) -> "_SortedTexts":
        return _SortedTexts(self.graph.entities)

    @cached_property
    def _labels(self) -> "_SortedTexts":
        return _SortedTexts(self.graph.labels)

    @cached_property
    def _triples(self) -> list["_TriplesByEntity"]:
        return [_TriplesByEntity(triples, len(self.graph.entities)) for triples in self.graph.splits.values()]

    def named(self, names: pa.LargeStringArray) -> ndarray:
        if len(names) > _FEW_NAMES:
            return super().named(names)
        return np.array([next(iter(self._names.positions(name)), -1) for name in names.to_pylist()], np.int64)

    def labelled(self, labels: pa.LargeStringArray) -> ndarray:
        if len(labels) > _FEW_NAMES:
            return super().labelled(labels)
        return np.unique(np.concatenate([self._labels.positions(label) for label in labels.to_pylist()]))

    def known(self, queries: Queries) -> KnownAnswers:
        anchors = np.unique(queries.anchors)
        return KnownAnswers.find(queries, (split.of(anchors) for split in self._triples), len(self.graph.entities))


class _SortedTexts:
    def __init__(self, texts: pa.LargeStringArray) -> None:
        self._texts, self._order = texts, pc.sort_indices(texts).to_numpy().astype(np.int64)

    def positions(self, text: str) -> ndarray:
        # Arrow sorts by UTF-8 bytes, which is the order of Python's strings too.
        first = bisect_left(self._order, text, key=self._text_at)
        return self._order[first : bisect_right(self._order, text, first, key=self._text_at)]

    def _text_at(self, position: int) -> str:
        return self._texts[position].as_py()


class _TriplesByEntity:
    """Each triple's position, listed under its head and under its tail."""

    def __init__(self, triples: ndarray, entities: int) -> None:
        self._triples, self._starts = triples, np.zeros(entities + 2, np.int64)
        self._positions = np.empty(2 * len(triples), np.min_scalar_type(max(len(triples), 2**16)))
        _sort_by_entity(triples, self._starts, self._positions)

    def of(self, entities: ndarray) -> ndarray:
        """(n, 3) the triples that touch any of these."""
        return self._triples[self._positions[spans(self._starts[entities], self._starts[entities + 1])]]


@kernel
def _sort_by_entity(triples: ndarray, starts: ndarray, positions: ndarray) -> None:
    """A counting sort. While it fills, `starts` runs one place ahead, and so ends up right."""
    for triple in triples:
        starts[triple[HEAD] + 2] += 1
        starts[triple[TAIL] + 2] += 1
    for entity in range(2, len(starts)):
        starts[entity] += starts[entity - 1]
    for position in range(len(triples)):
        for entity in (triples[position, HEAD], triples[position, TAIL]):
            positions[starts[entity + 1]] = position
            starts[entity + 1] += 1
