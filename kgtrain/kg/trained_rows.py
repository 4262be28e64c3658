"""Which entities and relations a model has trained rows for. Any other row holds random values, and means nothing."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from kgtrain.kg.alignment import Alignment
from kgtrain.kg.graph import KnowledgeGraph


class TrainedRows(NamedTuple):
    entities: ndarray  # (entities,) bool
    relations: ndarray  # (relations,) bool

    @classmethod
    def of(cls, graph: KnowledgeGraph) -> "TrainedRows":
        """Those with a training triple. A model that was imported without its triples cannot tell, and has all."""
        cannot_tell = not len(graph.train)
        return cls((graph.degrees > 0) | cannot_tell, (graph.relation_counts > 0) | cannot_tell)

    @classmethod
    def all_but(cls, graph: KnowledgeGraph, untrained: Mapping[str, list[int]]) -> "TrainedRows":
        rows = cls(np.ones(len(graph.entities), bool), np.ones(len(graph.relations), bool))
        for name, mask in rows._asdict().items():
            mask[untrained[name]] = False
        return rows

    @property
    def untrained(self) -> dict[str, list[int]]:
        """The ids, as `all_but` takes them."""
        return {name: np.flatnonzero(~mask).tolist() for name, mask in self._asdict().items()}

    def of_kind(self, kind: str) -> ndarray:
        return self.entities if kind == "entity" else self.relations

    def taken_over(self, alignment: Alignment) -> "TrainedRows":
        """For another graph, from the row here of each of its names."""
        return TrainedRows(
            np.append(self.entities, False)[alignment.entities], np.append(self.relations, False)[alignment.relations]
        )

    def union(self, other: "TrainedRows") -> "TrainedRows":
        return TrainedRows(self.entities | other.entities, self.relations | other.relations)

    def intersection(self, other: "TrainedRows") -> "TrainedRows":
        return TrainedRows(self.entities & other.entities, self.relations & other.relations)
