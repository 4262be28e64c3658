"""Translating the ids of one graph into those of another, by name."""

from typing import NamedTuple, Self

import numpy as np

from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph, find_ids


class Alignment(NamedTuple):
    """For each id of a source graph, its id in a target graph, or -1 where the target lacks the name."""

    entities: np.ndarray  # (the source's entities,)
    relations: np.ndarray  # (the source's relations,)

    @classmethod
    def between(cls, source: KnowledgeGraph, target: KnowledgeGraph) -> Self:
        return cls(find_ids(source.entities, target.entities), find_ids(source.relations, target.relations))

    @property
    def directed_relations(self) -> np.ndarray:
        """(2 * relations,) the same for relations with a direction, where 2r is r and 2r + 1 its inverse."""
        relations = self.relations[:, None]
        return np.where(relations >= 0, 2 * relations + [0, 1], -1).ravel()

    def translate(self, triples: np.ndarray) -> np.ndarray:
        """(n, 3) triples of the source as (n, 3) int32 ids of the target."""
        entities, relations = (ids.astype(np.int32, copy=False) for ids in self)
        return np.stack(
            [entities[triples[:, HEAD]], relations[triples[:, RELATION]], entities[triples[:, TAIL]]], axis=1
        )
