"""Writing a model's vectors, with their names, in formats that other tools read."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from torch import Tensor

from kgtrain.console import counted, log
from kgtrain.data.formats.fields import NEEDS_QUOTES
from kgtrain.data.formats.spreadsheets import guarded
from kgtrain.data.formats.vectors import as_word
from kgtrain.data.writing import quoted, write_lines
from kgtrain.errors import InputError, check_choice
from kgtrain.exporting.dglke_layout import write_dglke
from kgtrain.files import new_folder, new_output
from kgtrain.kg.graph import KnowledgeGraph, names_array
from kgtrain.models import Model
from kgtrain.models.ensemble import Ensemble
from kgtrain.models.tables import Index
from kgtrain.runs.arrays import write_array
from kgtrain.tables.store import row_blocks

_BLOCK_FLOATS = 2**20
_NEEDS_QUOTES = rf'{NEEDS_QUOTES}|"|^\s|\s$'


class VectorSet(NamedTuple):
    names: pa.LargeStringArray
    values: np.ndarray  # (all names, width)
    types: pa.DictionaryArray | None = None
    chosen: np.ndarray | None = None  # the rows to write; None for all
    names_file: str | None = None  # beside an array; None where the names are only row numbers
    labels_of: Callable[[np.ndarray], pa.LargeStringArray] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.names if self.chosen is None else self.chosen), self.values.shape[1]

    def blocks(self) -> Iterator["VectorBlock"]:
        for rows in row_blocks(*self.shape, _BLOCK_FLOATS):
            ids = np.arange(rows.start, rows.stop) if self.chosen is None else self.chosen[rows]
            before = {"name": self.names.take(ids)} | (
                {} if self.types is None else {"type": self.types.take(ids).dictionary_decode()}
            )
            yield VectorBlock(before, self.values[ids], {"label": self.labels_of(ids)} if self.labels_of else {})


class VectorBlock(NamedTuple):
    """Some rows of a set, with the columns of text that stand before and after their values."""

    before: dict[str, pa.Array]
    values: np.ndarray
    after: dict[str, pa.Array]


def vector_sets(model: Model, graph: KnowledgeGraph, tables: Mapping[str, Tensor]) -> dict[str, VectorSet]:
    """Each table with one row a name. Reciprocal rows form a set of their rows, and phases are in radians."""
    types = (
        None if graph.types is None else pa.DictionaryArray.from_arrays(graph.types.ids, names_array(graph.types.names))
    )
    sets = {}
    for name, table in model.scoring_tables.items():
        if not table.exported_as:
            continue
        values = tables[name].numpy().view()
        values.flags.writeable = False
        if table.export_scale != 1:
            values = values * np.float32(table.export_scale)
        if table.indexed_by is Index.ENTITY:
            labels_of = None if graph.labels is None else graph.labels_of
            sets[table.exported_as] = VectorSet(graph.entities, values, types, None, "entities.tsv", labels_of)
        elif table.indexed_by is Index.NOTHING:
            sets[table.exported_as] = VectorSet(names_array([str(row) for row in range(len(values))]), values)
        else:
            prefixes = ("", "inverse_") if table.indexed_by is Index.DIRECTED_RELATION else ("",)
            for side, prefix in enumerate(prefixes):
                rows = values[side :: len(prefixes)]
                sets[prefix + table.exported_as] = VectorSet(graph.relations, rows, names_file="relations.tsv")
    return sets


def _as_text(values: np.ndarray, delimiter: str) -> pa.Array:
    """Each row as the shortest decimals that read back as the same floats."""
    numbers = pa.array(values.ravel()).cast(pa.large_string())
    rows = pa.LargeListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], numbers)
    return pc.binary_join(rows, pa.scalar(delimiter, pa.large_string()))


def _write_tsv(stream: IO[bytes], vectors: VectorSet, *, with_values: bool = True) -> None:
    columns = ["name"] if vectors.types is None else ["name", "type"]
    if with_values:
        columns += [f"v{n}" for n in range(vectors.shape[1])]
    if vectors.labels_of:
        columns.append("label")
    stream.write("\t".join(columns).encode() + b"\n")
    for before, values, after in vectors.blocks():
        first, last = ([quoted(guarded(each), _NEEDS_QUOTES) for each in texts.values()] for texts in (before, after))
        write_lines(stream, [*first, _as_text(values, "\t"), *last] if with_values else [*first, *last])


def _write_parquet(stream: IO[bytes], vectors: VectorSet) -> None:
    tables = (
        pa.table(before | {"vector": pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])} | after)
        for before, values, after in vectors.blocks()
    )
    first = next(tables)
    with pq.ParquetWriter(stream, first.schema, use_dictionary=["type"]) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _write_word2vec(stream: IO[bytes], vectors: VectorSet) -> None:
    stream.write("{} {}\n".format(*vectors.shape).encode())
    escaped = 0
    for texts, values, _ in vectors.blocks():
        names = texts["name"].to_pylist()
        words = list(map(as_word, names))
        escaped += sum(map(str.__ne__, names, words))
        write_lines(stream, [names_array(words), _as_text(values, " ")], " ")
    if escaped:
        log.warning(
            "word2vec cannot hold white space, so in %s it and %% are percent-encoded, as in New%%20York.",
            counted(escaped, "name"),
        )


def _write_npy(folder: Path, sets: Mapping[str, VectorSet]) -> None:
    for name, vectors in sets.items():
        write_array(folder / f"{name}.npy", vectors.shape, (block.values for block in vectors.blocks()))
        if vectors.names_file and not (folder / vectors.names_file).exists():
            with (folder / vectors.names_file).open("wb") as stream:
                _write_tsv(stream, vectors, with_values=False)


_FILE_WRITERS: dict[str, Callable[[IO[bytes], VectorSet], None]] = {
    "tsv": _write_tsv,
    "parquet": _write_parquet,
    "word2vec": _write_word2vec,
}
FORMATS = ("npy", *_FILE_WRITERS, "dglke")


def export(
    model: Model,
    graph: KnowledgeGraph,
    tables: Mapping[str, Tensor],
    out: Path,
    format: str,
    table: str | None,
    entities: np.ndarray | None,
) -> None:
    """A folder gets every table and a file the entities, unless `table` names one. `entities` are the ids to write."""
    sets = vector_sets(model, graph, tables)
    sets["entities"] = sets["entities"]._replace(chosen=entities)
    check_choice("the format", format, FORMATS)
    if table and table not in sets:
        raise InputError(f"this model has no table {table!r}. It has {', '.join(sets)}.")
    if format == "dglke" and isinstance(model, Ensemble):
        raise InputError("DGL-KE has no ensembles. Export one of the runs that this one was made of.")
    if format == "dglke" and (table or entities is not None):
        raise InputError("DGL-KE's layout holds a whole model, so it cannot go with --table or --type.")
    if entities is not None and table not in (None, "entities"):
        raise InputError(f"--type selects entities, so it cannot go with --table {table}.")
    with (new_output if format in _FILE_WRITERS else new_folder)(out) as partial:
        if format == "dglke":
            write_dglke(partial, out, model.config, graph, {name: vectors.values for name, vectors in sets.items()})
        elif format == "npy":
            _write_npy(partial, {table: sets[table]} if table else sets)
        else:
            with partial.open("wb") as stream:
                _FILE_WRITERS[format](stream, sets[table or "entities"])
