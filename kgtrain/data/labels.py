"""Columns of display labels, which follow a result's own columns."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.formats.columns import ROLES
from kgtrain.kg.graph import KINDS, KnowledgeGraph, names_array


class Labels:
    """A run's labels of entities, under any that are `given` for one result. Only those can label a relation."""

    def __init__(self, graph: KnowledgeGraph, given: Mapping[str, str] | None = None) -> None:
        self.graph = graph
        self._given = None if given is None else (names_array(list(given)), names_array(list(given.values())))

    def of_triples(self, table: pa.Table, triples: np.ndarray) -> pa.Table:
        """For a table whose rows are these (n, 3) triples."""
        for role, kind, ids in zip(ROLES, KINDS, triples.T, strict=True):
            table = self.of_column(table, role, kind, ids)
        return table

    def of_column(self, table: pa.Table, column: str, kind: str, ids: np.ndarray) -> pa.Table:
        """For a column that holds the names of these entities or relations. One without a label stands for itself."""
        has_own = kind == "entity" and self.graph.labels is not None
        if not (has_own or self._given):
            return table
        labels = self.graph.labels_of(ids) if has_own else table[column]
        if self._given:
            names, texts = self._given
            labels = pc.coalesce(texts.take(pc.index_in(table[column], names)), labels)
        return table.append_column(f"{column}_label", labels)
