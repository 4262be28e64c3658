"""RecBole's `.link` file, which joins the entities of a `.kg` file to the items of an `.inter` file."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.edges import EndDetails, NamedTriples
from kgtrain.data.formats.layouts import typed_names
from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.table import ColumnBatch, ColumnSelection, TableHeader, repeated
from kgtrain.data.formats.table_readers import open_file, read_table_file
from kgtrain.data.formats.times import TimeColumn
from kgtrain.kg.graph import find_ids, names_array
from kgtrain.kg.known import spans

_COLUMNS = {"item": "item_id:token", "entity": "entity_id:token"}


class _LinkChooser:
    least_fields, keeps_others, may_have_bare_header = 2, False, False
    named_columns: Sequence[str] = tuple(_COLUMNS.values())

    def known_roles(self, fields: Sequence[str]) -> int:
        return len({*fields} & {*self.named_columns})

    def choose(self, header: TableHeader) -> ColumnSelection:
        self.columns = {role: header.find(name, "data.links") for role, name in _COLUMNS.items()}
        return ColumnSelection(self.columns, {}, is_given=True)


class Links:
    """A linked entity becomes its item, `item::id`. Any other is named `entity::id`, so that it is no user or item."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        self._path, self._config = path, DataConfig(encoding=config.encoding)

    @cached_property
    def _lists(self) -> tuple[pa.Array, np.ndarray, pa.Array]:
        """The distinct entities, (entities + 1,) where each one's items start, and those."""
        report, chooser = FileReport(self._path), _LinkChooser()
        with open_file(report, self._config) as file:
            batches = list(read_table_file(file, self._config, report, chooser))
        items, entities = (
            pa.concat_arrays([names_array([]), *(batch.columns[chooser.columns[role]] for batch in batches)])
            for role in _COLUMNS
        )
        encoded = entities.dictionary_encode()
        order = np.argsort(numbers := encoded.indices.to_numpy(), kind="stable")
        return encoded.dictionary, np.append(0, np.bincount(numbers).cumsum()), items.take(order)

    def joined(self, rows: NamedTriples, report: FileReport) -> NamedTriples:
        """Where several items are one entity, each gets its facts."""
        of_heads, heads, head_types = self._renamed(rows.heads)
        of_tails, tails, tail_types = self._renamed(rows.tails.take(of_heads))
        kept = of_heads[of_tails]
        report.detected["links"] = self._path.name
        times = rows.times
        if times:
            batch, column = times
            taken = ColumnBatch({column: batch.columns[column].take(kept)}, lambda row: batch.place(int(kept[row])))
            times = TimeColumn(taken, column)
        details = EndDetails(head_types.take(of_tails)), EndDetails(tail_types)
        weights = None if rows.weights is None else rows.weights[kept]
        others = rows.others.take(kept) if rows.others is not None and rows.others.num_columns else None
        return NamedTriples(heads.take(of_tails), rows.relations.take(kept), tails, weights, others, details, times)

    def _renamed(self, ids: pa.Array) -> tuple[np.ndarray, pa.Array, pa.Array]:
        """For each new name: the position of its id, the name, and its type."""
        entities, starts, items = self._lists
        found = find_ids(ids, entities)
        # An entity without a link is looked up behind the items.
        first = np.where(found >= 0, starts[found], len(items) + np.arange(len(ids)))
        stop = np.where(found >= 0, starts[found + 1], first + 1)
        positions = spans(first, stop)
        types = pa.concat_arrays([repeated("item", len(items)), repeated("entity", len(ids))]).take(positions)
        names = typed_names(types, pa.concat_arrays([items, ids]).take(positions))
        return np.arange(len(ids)).repeat(stop - first), names, types
