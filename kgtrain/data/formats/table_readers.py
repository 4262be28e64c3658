"""Reading a table in whichever format it has: Parquet, JSON Lines, delimited text or a data frame.

The content of a file decides, not its name.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.delimited import read_delimited
from kgtrain.data.formats.layouts import best_matches, is_index, known_roles
from kgtrain.data.formats.lists import read_lines
from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.table import ColumnBatch, ColumnBatches, ColumnChooser, ColumnSelection, TableHeader, repeated
from kgtrain.data.formats.text import (
    MAX_LINE_BYTES,
    TextBlock,
    TextFile,
    first_statement,
    from_line,
    numbered_lines,
    opened,
)
from kgtrain.errors import InputError
from kgtrain.kg.graph import ROLES, names_array

BATCH_ROWS = 2**17

MAX_KEYS = 1000

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

# By its first line, each format that is not read, with a way to convert it.
_UNREAD = {
    r"format-version: |\[(Term|Typedef)\]$": "an OBO ontology (.obo). Convert it to Turtle, as with `robot convert`",
    r"(Prefix|Ontology)\(.*<": "OWL in functional syntax. Convert it to Turtle, as with `robot convert`",
    r"<\?xml\s|<(rdf:RDF|graphml|gexf)(\s+xmlns|>?$)": (
        "XML, such as RDF/XML, OWL, GraphML or GEXF. Convert it to Turtle, or export its edges as CSV"
    ),
    r"(?i)<!doctype html|<html[ >]": "a web page. Download the raw file instead",
    r"version https://git-lfs\.": "a pointer of Git LFS. Fetch the file itself with `git lfs pull`",
    r"graph\s*\[$": "GML. Export its edges as CSV",
    r"%%MatrixMarket ": "a Matrix Market file. Export its edges as CSV",
}


class TextStart(NamedTuple):
    """A text file whose first block has been read, to see what format it has."""

    first: TextBlock
    rest: Iterator[TextBlock]

    @property
    def blocks(self) -> Iterator[TextBlock]:
        return chain([self.first], self.rest)


def header_file(path: Path) -> Path | None:
    """For neo4j-admin, `edges.csv` or `edges-part1.csv` may have its header in `edges_header.csv`."""
    stem = re.sub(r"[-_]?(part[-_]?)?\d+$", "", path.name.split(".")[0])
    for header in (path.parent / f"{stem}{separator}header.csv" for separator in "_-"):
        if header.is_file() and header.stat().st_size < MAX_LINE_BYTES:
            lines = header.read_bytes().strip().splitlines()
            if len(lines) == 1 and re.search(rb"(?i):(start_)?id\b", lines[0]):
                return header
    return None


@contextmanager
def open_file(report: FileReport, config: DataConfig) -> Iterator[BufferedReader | TextStart]:
    """The file `report.path`: a stream if it is Parquet, and otherwise its text after `data.skip`."""
    with opened(report.path) as stream:
        if is_parquet(stream):
            yield stream
            return
        file = TextFile(report.path, stream, config.encoding)
        report.detected |= {"encoding": file.encoding, "compression": file.compression}
        report.count("lines skipped by data.skip", config.skip)
        blocks = (block for whole in file.blocks() if (block := from_line(whole, config.skip + 1)).data)
        first = next(blocks, TextBlock(b"", 1))
        if first.data and (header := header_file(report.path)):
            report.detected["header_file"] = header.name
            ((_, names),) = read_lines(header, config.encoding)
            first = TextBlock(f"{names}\n".encode() + first.data, first.line - 1)
        yield TextStart(first, blocks)


def read_table_file(
    file: BufferedReader | TextStart, config: DataConfig, report: FileReport, chooser: ColumnChooser
) -> ColumnBatches:
    if not isinstance(file, TextStart):
        return _read_parquet(file, report, chooser)
    partitions = {name: value for name, value in _partitions(report.path).items() if known_roles([name])}
    if partitions and not (config.relation or config.columns):
        partitioned = _PartitionedChooser(chooser, partitions)
        return map(partitioned.completed, _read_text(file, config, report, partitioned))
    return _read_text(file, config, report, chooser)


class _PartitionedChooser:
    """Adds a role that stands in a folder's name, as in `relation=treats/`, to a text file that is a column short."""

    def __init__(self, chooser: ColumnChooser, partitions: dict[str, str]) -> None:
        self._chooser, self._partitions = chooser, partitions
        self._added: dict[int, str] = {}  # by position, the value of each column that the file lacks
        self.least_fields = max(2, chooser.least_fields - len(partitions))
        self.named_columns, self.keeps_others = chooser.named_columns, chooser.keeps_others
        self.may_have_bare_header = chooser.may_have_bare_header

    def known_roles(self, fields: Sequence[str]) -> int:
        return self._chooser.known_roles(fields)

    def choose(self, header: TableHeader) -> ColumnSelection:
        stored, names = header.width, [*header.names, *[""] * (header.width - len(header.names))]
        self._added = {}
        is_short = len(header.used) < self._chooser.least_fields
        # In `type=x/`, a file with three columns more likely has its relation among them.
        added = [name for name in self._partitions if name not in names and (is_short or name not in ("type", "label"))]
        if not added or not (is_short or 0 < known_roles(names) < known_roles([*names, *added])):
            return self._chooser.choose(header)
        self._added = {position: self._partitions[name] for position, name in enumerate(added, stored)}
        selection = self._chooser.choose(header._replace(names=[*names, *added], used=[*header.used, *self._added]))
        for role, position in selection.required.items():
            if self._added.get(position) == "":
                raise InputError(f"{header.where}: the {role} in the folder's name is empty. Mend or remove the file.")
        return selection._replace(
            required={role: column for role, column in selection.required.items() if column < stored},
            optional={role: column for role, column in selection.optional.items() if column < stored},
            carried=[column for column in selection.carried if column < stored],
        )

    def completed(self, batch: ColumnBatch) -> ColumnBatch:
        rows = len(next(iter(batch.columns.values())))
        added = {position: repeated(value, rows) for position, value in self._added.items()}
        return batch._replace(columns=batch.columns | added)


def _read_text(file: TextStart, config: DataConfig, report: FileReport, chooser: ColumnChooser) -> ColumnBatches:
    if config.delimiter is None:
        line = first_statement(file.first)
        if _is_json(line):
            return _read_json_lines(file.blocks, report, chooser)
        for pattern, description in _UNREAD.items():
            if re.match(pattern, line) and line.count("\t") < 2:
                raise InputError(f"{report.path} is in a format that kgtrain does not read: {description}.")
    return read_delimited(file.blocks, config, report, chooser)


def is_table(source: object) -> bool:
    """Arrow's tables and all data frames have columns. A pandas Series of triples has none."""
    return isinstance(source, pa.RecordBatchReader) or hasattr(type(source), "columns")


def read_table_in_memory(source: Any, report: FileReport, chooser: ColumnChooser) -> ColumnBatches:
    report.detected["format"] = "table"
    try:
        table = pa.table(source)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"cannot read this {type(source).__name__} as a table: {'; '.join(map(str, error.args))}. "
            "Each column needs a distinct name and values of one type, such as text."
        ) from None
    table = _with_wanted_index(table, chooser)
    chosen = _TypedTable(TableHeader.of(table.column_names, report.path), report, chooser)
    for batch in table.to_batches(BATCH_ROWS):
        yield chosen.checked({position: batch[position] for position in chosen.positions})


def _pandas_index(schema: pa.Schema) -> list[Any]:
    """The levels of a frame's index: the name of a column, which stands last, or a description of a range."""
    return (schema.pandas_metadata or {}).get("index_columns", [])


def _named_ranges(schema: pa.Schema, rows: int) -> dict[str, range]:
    """The levels of an index that are consecutive numbers. pandas stores those in its metadata alone."""
    levels = (level for level in _pandas_index(schema) if isinstance(level, dict) and level["name"] is not None)
    ranges = {str(level["name"]): range(level["start"], level["stop"], level["step"]) for level in levels}
    return {name: numbers for name, numbers in ranges.items() if len(numbers) == rows and name not in schema.names}


def _with_index(index: list[str], others: list[str], chooser: ColumnChooser) -> list[str]:
    """The columns to choose among. A named index is one too, unless the others make a whole row without it."""
    if len(others) < chooser.least_fields:
        return [*index, *others]
    every, roles = [*others, *index], chooser.known_roles(others)
    is_wanted = chooser.known_roles(every) > roles or (roles and not best_matches(others, "head"))
    return every if is_wanted or any(_is_asked_for(name, chooser) for name in index) else others


def _is_asked_for(name: str, chooser: ColumnChooser) -> bool:
    return name.lower() in ROLES or name in chooser.named_columns


def _with_wanted_index(table: pa.Table, chooser: ColumnChooser) -> pa.Table:
    levels = [level for level in _pandas_index(table.schema) if level in table.column_names]
    named = {name: pa.array(numbers) for name, numbers in _named_ranges(table.schema, len(table)).items()}
    named |= {level: table[level] for level in levels if not is_index(level)}
    rest = table.drop_columns(levels)
    if (names := _with_index(list(named), rest.column_names, chooser)) == rest.column_names:
        return rest
    is_first = rest.num_columns < chooser.least_fields
    return pa.table([*named.values(), *rest.columns] if is_first else [*rest.columns, *named.values()], names=names)


class _TypedTable:
    """The chosen columns of a table whose values have types, and so need no parsing, only checks."""

    def __init__(self, header: TableHeader, report: FileReport, chooser: ColumnChooser) -> None:
        self._header, self._report, self._rows = header, report, 0
        report.detected["header"] = list(header.names)
        selection = chooser.choose(header)
        self.required, self.positions = selection.required, selection.positions
        names = {role: header.name(column) for role, column in (selection.required | selection.optional).items()}
        report.note_columns(names, len(names) if chooser.keeps_others else header.width)

    def checked(self, columns: dict[int, pa.Array], place: Callable[[int], str] | None = None) -> ColumnBatch:
        """The table's next rows, checked. Without `place`, a message counts the rows from 1."""
        first, columns = self._rows + 1, {position: _without_views(values) for position, values in columns.items()}
        batch = ColumnBatch(columns, place or (lambda row: f"{self._report.path}, row {first + row}"))
        texts = {position: self._names(batch, position) for position in self.required.values()}
        for position, names in texts.items():
            if (row := pc.index(names, "").as_py()) >= 0:
                raise InputError(f"{batch.place(row)}: {self._header.name(position)} is empty. Mend or remove the row.")
        sizes = np.sum([pc.binary_length(names).to_numpy() for names in texts.values()], axis=0)
        if len(too_long := np.flatnonzero(sizes > MAX_LINE_BYTES)):
            what, key = ("triple", "data.columns") if "head" in self.required else ("id", "data.node_columns")
            raise InputError(
                f"{batch.place(int(too_long[0]))}: the {what} is longer than the limit of "
                f"{MAX_LINE_BYTES // 2**20} MiB. Check {key}."
            )
        self._rows += len(sizes)
        return batch._replace(columns=columns | texts)

    def _names(self, batch: ColumnBatch, position: int) -> pa.LargeStringArray:
        """A whole number has one name whatever its column's type. Arrow would write `1e+15` or `12.00`."""
        texts, values = batch.text(position), batch.columns[position]
        if pa.types.is_dictionary(values.type) and pa.types.is_floating(values.type.value_type):
            values = values.dictionary_decode()
        if pa.types.is_decimal(values.type):
            return pc.replace_substring_regex(texts, r"\.0+$", "")
        if not pa.types.is_floating(values.type):
            return texts
        numbers = values.to_numpy(zero_copy_only=False)
        if len(rounded := np.flatnonzero(np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1))):
            raise InputError(
                f"{batch.place(int(rounded[0]))}: {self._header.name(position)} holds {texts[rounded[0]].as_py()} as a "
                "float, which is too large to keep all its digits. Store the ids as integers or text."
            )
        is_whole = numbers == np.floor(numbers)
        integers = pa.array(np.where(is_whole, numbers, 0).astype(np.int64))
        return pc.if_else(is_whole, integers.cast(pa.large_string()), texts)


def _without_views(values: pa.Array) -> pa.Array:
    """Polars gives its text as views, which Arrow cannot filter or take rows from."""
    if pa.types.is_dictionary(values.type):
        return pa.DictionaryArray.from_arrays(
            values.indices, _without_views(values.dictionary), ordered=values.type.ordered
        )
    return values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values


def is_parquet(stream: BufferedReader) -> bool:
    """A name may begin with PAR1 too, but Parquet goes on with a byte that starts no text."""
    return stream.peek(5)[:5] in (b"PAR1\x15", b"PAR1\x26")


def _read_parquet(stream: BufferedReader, report: FileReport, chooser: ColumnChooser) -> ColumnBatches:
    report.detected["format"] = "parquet"
    try:
        file = pq.ParquetFile(stream, page_checksum_verification=True)
        stored = file.schema_arrow.names
        if len(stored) == chooser.least_fields:  # A frame's index is then one of the ends, and pandas stores it last.
            index = _pandas_index(file.schema_arrow)
            stored.sort(key=lambda name: is_index(name) or name not in index)
        ranges = _named_ranges(file.schema_arrow, file.metadata.num_rows)  # Most only number the rows.
        ranges = {name: numbers for name, numbers in ranges.items() if _is_asked_for(name, chooser)}
        partitions = {name: value for name, value in _partitions(report.path).items() if name not in stored}
        if len(stored) >= 3 and not known_roles(stored):
            partitions = {}  # The columns go by their positions, which one more would make ambiguous.
        names, start = _with_index(list(ranges), [*stored, *partitions], chooser), 0
        chosen = _TypedTable(TableHeader.of(names, report.path), report, chooser)
        wanted = {position: names[position] for position in chosen.positions}
        for batch in file.iter_batches(BATCH_ROWS, columns=[name for name in wanted.values() if name in stored]):
            columns = {name: repeated(value, len(batch)) for name, value in partitions.items()}
            rows = slice(start, start := start + len(batch))
            columns |= {name: pa.array(numbers[rows]) for name, numbers in ranges.items()}
            columns |= dict(zip(batch.column_names, batch.columns, strict=True))
            yield chosen.checked({position: columns[name] for position, name in wanted.items()})
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {report.path} as Parquet: {error}. Check the file, and data.columns.") from None


def _partitions(path: Path) -> dict[str, str]:
    """The columns that stand in the names of the folders just above the file, as in `relation=treats/`."""
    folders = takewhile(lambda name: "=" in name, reversed(path.absolute().parent.parts))
    pairs = reversed([map(unquote, name.split("=", 1)) for name in folders])
    return {key: "" if value == _NULL_PARTITION else value for key, value in pairs}


class _Decimal(float):
    """A number that remembers how it was written."""

    def __init__(self, text: str) -> None:
        self.text = text


_DECODER = json.JSONDecoder(parse_float=_Decimal, parse_constant=lambda _: None)  # NaN is a missing value.


class _Records(NamedTuple):
    values: list[dict[Any, Any]]  # An array's keys are its positions.
    lines: list[int]


def _is_json(line: str) -> bool:
    """Whether a file that starts with this line is JSON, well-formed or not. A name may start with a bracket too."""
    if not line.startswith(("{", "[")):
        return False
    try:
        _DECODER.decode(line)
    except (ValueError, RecursionError):
        return "\t" not in line and bool(re.match(r'[\[{\s]+$|[\[\s]*\{\s*"[^"]*"\s*:|\[\s*\[\s*"', line))
    return True


def _read_json_lines(blocks: Iterator[TextBlock], report: FileReport, chooser: ColumnChooser) -> ColumnBatches:
    """The standard library parses the lines, since pyarrow would turn some names into dates or floats.

    A key may first turn up on any line, as KGX's `negated` does.
    """
    report.detected["format"] = "json lines"
    batches: Iterable[_Records] = (_parse_json(block, report) for block in blocks)
    keys: dict[Any, None] = {}
    if chooser.keeps_others:  # Every batch must then have every column.
        batches = list(batches)
        for records in batches:
            _add_keys(keys, records, report)
    chosen, known = None, 0
    for records in (records for records in batches if records.values):
        _add_keys(keys, records, report)
        names = list(keys)
        if chosen is None or len(names) > known:
            header = TableHeader([] if 0 in keys else names, range(len(names)), str(report.path))
            earlier, chosen, known = chosen, _TypedTable(header, report, chooser), len(names)
            if earlier and earlier.required != chosen.required:
                raise InputError(
                    f"{report.path}: keys that turn up after line {records.lines[0]} change which are the head, the "
                    f"relation and the tail: {header.described}. Set data.columns."
                )
        required = chosen.required.values()
        columns = {n: _json_column(records, names[n], report, is_name=n in required) for n in chosen.positions}
        yield chosen.checked(columns, lambda row, lines=records.lines: f"{report.path}, line {lines[row]}")  # type: ignore[misc]


def _parse_json(block: TextBlock, report: FileReport) -> _Records:
    records = _Records([], [])
    for number, padded in numbered_lines([block]):
        if not (line := padded.strip("\ufeff \t")):
            report.count("blank lines skipped")
            continue
        try:
            value = _DECODER.decode(line)
        except RecursionError:
            raise InputError(f"{report.path}, line {number}: the JSON is nested too deeply. Flatten it.") from None
        except ValueError as error:
            raise _not_json_lines(report, number, f"is no whole JSON value ({getattr(error, 'msg', error)})") from None
        if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            raise _not_json_lines(report, number, "is not one JSON object")
        records.values.append(value)
        records.lines.append(number)
    return records


def _not_json_lines(report: FileReport, line: int, problem: str) -> InputError:
    return InputError(
        f"{report.path}, line {line}: this {problem}. JSON Lines has one object on each line. "
        "Mend the line, or convert a JSON document, as with `jq -c '.[]'`."
    )


def _add_keys(keys: dict[Any, None], records: _Records, report: FileReport) -> None:
    keys.update(dict.fromkeys(chain.from_iterable(records.values)))
    if len(keys) > MAX_KEYS:
        raise InputError(
            f"{report.path}: the lines have more than the limit of {MAX_KEYS:,} different keys. "
            "Each line should be one row of a table, with the same keys as the others."
        )


def _json_column(records: _Records, key: Any, report: FileReport, *, is_name: bool) -> pa.LargeStringArray:
    values = [record.get(key) for record in records.values]
    if not set(map(type, values)) <= {str, type(None)}:
        for line, value in zip(records.lines, values, strict=True):
            if is_name and isinstance(value, list | dict):
                raise InputError(f"{report.path}, line {line}: {key} holds a list or an object. It should be one name.")
        values = list(map(_json_text, values))
    try:
        return names_array(values)  # type: ignore[arg-type]
    except UnicodeError as error:
        line = records.lines[values.index(getattr(error, "object", None))]
        raise InputError(f"{report.path}, line {line}: {key} holds half of a surrogate pair. Mend the line.") from None


def _json_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.text if isinstance(value, _Decimal) else json.dumps(value, ensure_ascii=False)
