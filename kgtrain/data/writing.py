"""Writing names as text that reads back as the same names."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log
from kgtrain.data.formats.fields import NEEDS_QUOTES
from kgtrain.data.formats.spreadsheets import formulas, guarded
from kgtrain.data.formats.triples import read_triples
from kgtrain.errors import InputError
from kgtrain.kg.graph import ROLES, SPLITS, KnowledgeGraph, names_array, offsets_and_text
from kgtrain.kg.timeline import times_of

_LINES = 2**18


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, pa.large_string())


def quoted(names: pa.LargeStringArray, pattern: str) -> pa.LargeStringArray:
    """The names, with those that match the pattern in CSV's quotes."""
    needed = pc.match_substring_regex(names, pattern)
    if not pc.any(needed).as_py():
        return names
    enclosed = pc.binary_join_element_wise(_text('"'), pc.replace_substring(names, '"', '""'), _text('"'), _text(""))
    return pc.if_else(needed, enclosed, names)


def write_lines(stream: IO[bytes], columns: Iterable[pa.Array], delimiter: str = "\t") -> None:
    """A line for each row of equally long columns, which are written as they are."""
    fields = pc.binary_join_element_wise(*(column.cast(pa.large_string()) for column in columns), _text(delimiter))
    if len(fields):
        stream.write(offsets_and_text(pc.binary_join_element_wise(fields, _text(""), _text("\n")))[1].data)


def warn_of_formulas(graph: KnowledgeGraph) -> None:
    """For files of a graph that other tools train on. Those would take a guard for a part of the name."""
    if names := formulas(graph.entities) | formulas(graph.relations):
        log.warning(
            "a spreadsheet would run %s as a formula, such as %r. These files are for other programs, and have the "
            "names as they are.",
            *(counted(len(names), "name"), min(names)[:80]),
        )


def _as_text(column: pa.Array) -> pa.LargeStringArray:
    """An empty cell is empty text. A user's column can hold values, such as lists, that Arrow has no text for."""
    try:
        return column.cast(pa.large_string()).fill_null("")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        values = column.to_pylist()
        return names_array(
            ["" if value is None else json.dumps(value, ensure_ascii=False, default=str) for value in values]
        )


def write_tables(stream: IO[bytes], tables: Iterable[pa.Table]) -> None:
    """As TSV under one header. Only a name that would not read back is quoted, so that `cut` sees the others as is."""
    for number, table in enumerate(tables):
        if number == 0:
            write_lines(stream, (_as_cells(names_array([name])) for name in table.column_names))
        for batch in table.to_batches(_LINES):
            write_lines(stream, map(_as_cells, batch.columns))
        stream.flush()


def _as_cells(column: pa.Array) -> pa.LargeStringArray:
    is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    return _as_text(column) if is_numeric else quoted(guarded(_as_text(column)), NEEDS_QUOTES)


def write_json_rows(stream: IO[bytes], tables: Iterable[pa.Table], key: str, **fields: object) -> None:
    """One JSON object, with the fields and then the rows under `key`. It is written as the rows come."""
    opening, separator = json.dumps({**fields, key: []}).removesuffix("]}"), ""
    for table in tables:
        # Through text, so that a score has the digits that the TSV shows.
        scores = table["score"].cast(pa.string()).cast(pa.float64())
        for batch in table.set_column(table.column_names.index("score"), "score", scores).to_batches(_LINES):
            if rows := json.dumps(batch.to_pylist())[1:-1]:
                stream.write((opening + separator + rows).encode())
                opening, separator = "", ", "
    stream.write(f"{opening}]}}\n".encode())
    stream.flush()


def write_nodes(graph: KnowledgeGraph, path: Path) -> None:
    """The entities' labels and types, as `data.nodes` reads them."""
    columns = {"id": graph.entities}
    if graph.labels is not None:
        columns["name"] = graph.labels
    if graph.types is not None:
        columns["type"] = graph.types.of_each
    pq.write_table(pa.table(columns), path)


def write_splits(graph: KnowledgeGraph, folder: Path, time_column: str = "time") -> None:
    """Plain TSV files, which any tool reads. Parquet, if those would read back as other triples."""
    paths = {split: folder / f"{split}.tsv" for split in SPLITS}
    for split, path in paths.items():
        _write_tsv(path, _named(graph, split, time_column))
    if all(_reads_back(path, graph, split) for split, path in paths.items()):
        warn_of_formulas(graph)
        return
    log.info("The splits are written as Parquet, since some names would not read back from plain TSV files.")
    for split, path in paths.items():
        path.unlink()
        with pq.ParquetWriter(path.with_suffix(".parquet"), next(_named(graph, split, time_column)).schema) as writer:
            for batch in _named(graph, split, time_column):
                writer.write_batch(batch)


def _named(graph: KnowledgeGraph, split: str, time_column: str) -> Iterator[pa.RecordBatch]:
    """A split's names, weights and times. An empty split gives one empty batch."""
    triples, weights = graph.splits[split], graph.weights if split == "train" else None
    times = (
        graph.times if split == "train" or graph.times is None else times_of(graph, triples).astype(graph.times.dtype)
    )
    others = {name: array for name, array in (("weight", weights), (time_column, times)) if array is not None}
    for piece in (slice(start, start + _LINES) for start in range(0, len(triples) or 1, _LINES)):
        columns = dict(zip(ROLES, graph.names_of(triples[piece]), strict=True))
        yield pa.record_batch(columns | {name: pa.array(others[name][piece], from_pandas=True) for name in others})


def _write_tsv(path: Path, batches: Iterable[pa.RecordBatch]) -> None:
    """Only weights and times need a header."""
    with path.open("wb") as stream:
        for number, batch in enumerate(batches):
            if number == 0 and batch.num_columns > len(ROLES):
                stream.write("\t".join(batch.column_names).encode() + b"\n")
            write_lines(stream, map(_as_text, batch.columns))


def _reads_back(path: Path, graph: KnowledgeGraph, split: str) -> bool:
    """A name can look like a header or like another format, and only the reader knows all the ways."""
    triples, start = graph.splits[split], 0
    try:
        for rows in read_triples(path, DataConfig())[0]:
            expected = graph.names_of(triples[start : (start := start + len(rows.heads))])
            if not all(map(pa.Array.equals, rows[:3], expected)):
                return False
    except InputError:
        return False
    return start == len(triples)
