"""Writing names as text that reads back as the same names."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.graph import KnowledgeGraph, names_array, offsets_and_text
from kgtrain.data.readers.columns import ROLES, is_column_word
from kgtrain.data.readers.fields import PADDING

_LINES = 2**18
BREAKS_A_TSV = r"[\t\r\n]"
_NEEDS_QUOTES = rf'{BREAKS_A_TSV}|^["{PADDING}]|[{PADDING}]$'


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


def write_tables(stream: IO[bytes], tables: Iterable[pa.Table]) -> None:
    """As TSV under one header. Only a name with a tab or a line end is quoted, so that `cut` sees the others as is."""
    for number, table in enumerate(tables):
        if number == 0:
            stream.write(("\t".join(table.column_names) + "\n").encode())
        for batch in table.to_batches(_LINES):
            write_lines(stream, (quoted(column.cast(pa.large_string()), BREAKS_A_TSV) for column in batch.columns))
        stream.flush()


def with_labels(tables: Iterable[pa.Table], labels: Mapping[str, str]) -> Iterator[pa.Table]:
    """With a last column of display labels for each column of names. A name without a label stands for itself."""
    names, texts = names_array(list(labels)), names_array(list(labels.values()))
    for table in tables:
        for column in [field.name for field in table.schema if field.type == pa.large_string()]:
            found = texts.take(pc.index_in(table[column], names))
            table = table.append_column(f"{column}_label", pc.coalesce(found, table[column]))
        yield table


def write_splits(graph: KnowledgeGraph, folder: Path) -> None:
    """Plain TSV files, which any tool reads. Where that would change a name, quoted CSV files with a header."""
    is_plain = not any(
        pc.any(pc.match_substring_regex(names, _NEEDS_QUOTES)).as_py() for names in (graph.entities, graph.relations)
    )
    is_plain = is_plain and not any(_may_pass_for_header(graph, triples) for triples in graph.splits.values())
    delimiter = "\t" if is_plain else ","
    for split, triples in graph.splits.items():
        weights = graph.weights if split == "train" else None
        with (folder / f"{split}.{'tsv' if is_plain else 'csv'}").open("wb") as stream:
            if weights is not None or not is_plain:
                stream.write(delimiter.join([*ROLES, "weight"][: 3 + (weights is not None)]).encode() + b"\n")
            for piece in (slice(start, start + _LINES) for start in range(0, len(triples), _LINES)):
                names = [column if is_plain else quoted(column, "") for column in graph.names_of(triples[piece])]
                write_lines(stream, names if weights is None else [*names, pa.array(weights[piece])], delimiter)


def _may_pass_for_header(graph: KnowledgeGraph, triples: np.ndarray) -> bool:
    rows = zip(*(names.to_pylist() for names in graph.names_of(triples[:30])), strict=True)
    return any(sum(map(is_column_word, row)) >= 2 for row in rows)
