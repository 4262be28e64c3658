"""Finding a few names, or the triples of a few entities, in a large graph."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from kgtrain.kg.edges import EdgeLists
from kgtrain.kg.graph import SPLITS, KnowledgeGraph, find_ids
from kgtrain.kg.known import KnownAnswers, Queries, spans

# For more names than this, one pass over all entities is as fast as a search for each.
_FEW_NAMES = 200
# Likewise for the triples of more than this share of the entities.
_FEW_ENTITIES = 0.1


class GraphScan:
    """Each lookup takes a pass over the graph, and no memory. That suits a command, which asks only once."""

    def __init__(self, graph: KnowledgeGraph) -> None:
        self.graph = graph

    def named(self, names: pa.LargeStringArray) -> ndarray:
        """(n,) the entity of each name, or -1."""
        return find_ids(names, self.graph.entities)

    def labelled(self, labels: pa.LargeStringArray) -> ndarray:
        """The ascending ids of all entities that have one of these labels."""
        return np.flatnonzero(pc.is_in(self.graph.labels, labels).to_numpy(zero_copy_only=False))

    def known(self, queries: Queries, splits: Iterable[str] = SPLITS, more: Iterable[ndarray] = ()) -> KnownAnswers:
        """The answers that these splits, and `more` arrays of triples, give to the queries."""
        sources = chain((self.touching(split, queries.anchors) for split in splits), more)
        return KnownAnswers.find(queries, sources, len(self.graph.entities))

    def touching(self, split: str, entities: ndarray) -> ndarray:
        """(n, 3) at least those triples of the split that have any of the entities."""
        return self.graph.splits[split]


class GraphIndex(GraphScan):
    """For a model that is asked again and again. Each index is built when it is first needed."""

    @cached_property
    def _names(self) -> "_SortedTexts":
        return _SortedTexts(self.graph.entities)

    @cached_property
    def _labels(self) -> "_SortedTexts":
        return _SortedTexts(self.graph.labels)

    @cached_property
    def _triples(self) -> dict[str, "_TriplesByEntity"]:
        return {
            name: _TriplesByEntity(triples, len(self.graph.entities)) for name, triples in self.graph.splits.items()
        }

    def named(self, names: pa.LargeStringArray) -> ndarray:
        if len(names) > _FEW_NAMES:
            return super().named(names)
        return np.array([next(iter(self._names.positions(name)), -1) for name in names.to_pylist()], np.int64)

    def labelled(self, labels: pa.LargeStringArray) -> ndarray:
        if len(labels) > _FEW_NAMES:
            return super().labelled(labels)
        return np.unique(np.concatenate([self._labels.positions(label) for label in labels.to_pylist()]))

    def touching(self, split: str, entities: ndarray) -> ndarray:
        if len(entities) > _FEW_ENTITIES * len(self.graph.entities):
            return super().touching(split, entities)
        return self._triples[split].of(np.unique(entities))


class ExtendedIndex(GraphScan):
    """For a graph that has a few entities and training triples after those of an indexed one."""

    def __init__(self, graph: KnowledgeGraph, base: GraphScan) -> None:
        super().__init__(graph)
        self._base, self._known = base, len(base.graph.entities)

    def named(self, names: pa.LargeStringArray) -> ndarray:
        among_new = find_ids(names, self.graph.entities[self._known :])
        return np.where(among_new >= 0, self._known + among_new, self._base.named(names))

    def labelled(self, labels: pa.LargeStringArray) -> ndarray:
        return self._base.labelled(labels)

    def touching(self, split: str, entities: ndarray) -> ndarray:
        triples = self._base.touching(split, entities[entities < self._known])
        return np.concatenate([triples, self.graph.splits[split][len(self._base.graph.splits[split]) :]])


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
    def __init__(self, triples: ndarray, entities: int) -> None:
        self._triples, self._lists = triples, EdgeLists.of(triples, entities)

    def of(self, entities: ndarray) -> ndarray:
        """(n, 3) the triples that touch any of these."""
        starts, edges = self._lists
        return self._triples[edges[spans(starts[entities], starts[entities + 1])] >> 1]
