"""Columns of display labels, which are appended to a table of results."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.kg.graph import KINDS, ROLES, KnowledgeGraph, names_array


class Labels:
    """A graph's labels of entities. Those `given` for one result win over them, and can label relations too."""

    def __init__(self, graph: KnowledgeGraph, given: Mapping[str, str] | None = None) -> None:
        self.graph = graph
        given = given and {name: label for name, label in given.items() if label}
        self._given = None if given is None else (names_array(list(given)), names_array(list(given.values())))

    def of_triples(self, table: pa.Table, triples: np.ndarray) -> pa.Table:
        """For a table whose rows are these (n, 3) triples."""
        for role, kind, ids in zip(ROLES, KINDS, triples.T, strict=True):
            table = self.of_column(table, role, kind, ids)
        return table

    def of_column(self, table: pa.Table, column: str, kind: str, ids: np.ndarray) -> pa.Table:
        """For a column that holds the names of these entities or relations. One without a label stands for itself."""
        has_labels = kind == "entity" and self.graph.labels is not None
        if not (has_labels or self._given):
            return table
        labels = self.graph.labels_of(ids) if has_labels else table[column]
        if self._given:
            names, texts = self._given
            labels = pc.coalesce(texts.take(pc.index_in(table[column], names)), labels)
        return table.append_column(f"{column}_label", labels)
