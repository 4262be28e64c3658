"""The one routine for tables with typed columns: Parquet, JSON Lines, and tables in memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.formats.pieces import Chooser, Header, Piece, Pieces
from kgtrain.data.formats.rows import FileReport
from kgtrain.data.formats.text import MAX_LINE_BYTES
from kgtrain.errors import InputError

BATCH_ROWS = 2**17


class TableColumns:
    """The columns that were chosen from a table."""

    def __init__(self, header: Header, report: FileReport, chooser: Chooser) -> None:
        self._header, self._report, self._rows = header, report, 0
        report.detected["header"] = list(header.names)
        selection = chooser.choose(header)
        self.required, self.positions = selection.required, selection.positions
        names = {role: header.name(column) for role, column in (selection.required | selection.optional).items()}
        report.note_columns(names, len(names) if chooser.keeps_others else header.width)

    def piece(self, columns: dict[int, pa.Array], place: Callable[[int], str] | None = None) -> Piece:
        """The table's next rows, checked. Without `place`, a message counts the rows from 1."""
        first, columns = self._rows + 1, {position: _without_views(values) for position, values in columns.items()}
        piece = Piece(columns, place or (lambda row: f"{self._report.path}, row {first + row}"))
        texts = {position: piece.text(position) for position in self.required.values()}
        for position, names in texts.items():
            if (row := pc.index(names, "").as_py()) >= 0:
                raise InputError(f"{piece.place(row)}: {self._header.name(position)} is empty. Mend or remove the row.")
        sizes = np.sum([pc.binary_length(names).to_numpy() for names in texts.values()], axis=0)
        if len(too_long := np.flatnonzero(sizes > MAX_LINE_BYTES)):
            what, key = ("triple", "data.columns") if "head" in self.required else ("id", "data.node_columns")
            raise InputError(
                f"{piece.place(int(too_long[0]))}: the {what} is longer than the limit of "
                f"{MAX_LINE_BYTES // 2**20} MiB. Check {key}."
            )
        self._rows += len(sizes)
        return piece._replace(columns=columns | texts)


def _without_views(values: pa.Array) -> pa.Array:
    """Polars gives its text as views, which Arrow cannot filter or take rows from."""
    if pa.types.is_dictionary(values.type):
        return pa.DictionaryArray.from_arrays(
            values.indices, _without_views(values.dictionary), ordered=values.type.ordered
        )
    return values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values


def is_table(source: object) -> bool:
    """Arrow's tables and all data frames have columns. A pandas Series of triples has none."""
    return isinstance(source, pa.RecordBatchReader) or hasattr(type(source), "columns")


def memory_pieces(source: Any, report: FileReport, chooser: Chooser) -> Pieces:
    report.detected["format"] = "table"
    try:
        table = pa.table(source)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"cannot read this {type(source).__name__} as a table: {'; '.join(map(str, error.args))}. "
            "Each column needs a name of its own and values of one type, such as text."
        ) from None
    # pandas gives its index as the last columns.
    index = (table.schema.pandas_metadata or {}).get("index_columns", ())
    table = table.drop_columns([name for name in index if name in table.column_names])
    chosen = TableColumns(Header.of(table.column_names, report.path), report, chooser)
    for batch in table.to_batches(BATCH_ROWS):
        yield chosen.piece({position: batch[position] for position in chosen.positions})
