"""Reading a file of named vectors: word2vec or GloVe text, TSV, CSV, Parquet, or a folder of kgtrain's npy export."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from kgtrain.data.formats.fields import PADDING, likeliest_delimiters, split_line
from kgtrain.data.formats.layouts import OUTPUT_VECTORS, is_index
from kgtrain.data.formats.lists import first_repeated
from kgtrain.data.formats.spreadsheets import unguarded
from kgtrain.data.formats.table_readers import is_parquet
from kgtrain.data.formats.text import MAX_LINE_BYTES, TextBlock, TextFile, numbered_lines, opened
from kgtrain.errors import InputError
from kgtrain.kg.graph import names_array

# The columns of kgtrain's export that hold no numbers.
_TEXT_COLUMNS = ("name", "type", "label")
_SAMPLE_BYTES, _ROWS_AT_ONCE = 2**18, 2**13


class NamedVectors(NamedTuple):
    names: pa.LargeStringArray
    values: np.ndarray  # (names, width) float32, mapped from a file
    are_words: bool = False  # The format cannot hold white space.

    def names_for(self, wanted: pa.LargeStringArray) -> pa.LargeStringArray:
        """The names as written, or with `as_word` undone if they are kgtrain's export and more of them then match."""
        if not (self.are_words and pc.any(pc.match_substring(self.names, "%")).as_py()):
            return self.names
        words = self.names.to_pylist()
        if list(map(as_word, decoded := list(map(unquote, words)))) != words:
            return self.names
        return max(self.names, names_array(decoded), key=lambda names: pc.sum(pc.is_in(wanted, names)).as_py())


def as_word(name: str) -> str:
    return re.sub(r"[\s%\0]", lambda match: quote(match[0]), name)


def read_vectors(path: Path, encoding: str | None = None) -> NamedVectors:
    if path.suffix == ".npy" or (path.is_dir() and not (path / "entities.tsv").exists()):
        raise InputError(
            f"{path} does not name its vectors. Give a folder with the array as entities.npy, and with entities.tsv, "
            "which has the header `name` and then each row's name."
        )
    try:
        vectors = _read_export(path) if path.is_dir() else _read_file(path, encoding)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, pa.ArrowException) as error:
        raise InputError(f"cannot read vectors from {path}: {error}. Each row is a name and its numbers.") from None
    names, values, _ = vectors
    if values.ndim != 2 or not values.size or len(names) != len(values):
        raise InputError(f"{path} does not hold one vector for each name. Each row is a name and its numbers.")
    blocks = (values[start : start + _ROWS_AT_ONCE] for start in range(0, len(values), _ROWS_AT_ONCE))
    if not (is_finite := np.concatenate([np.isfinite(block).all(1) for block in blocks])).all():
        name = names[int(is_finite.argmin())].as_py()
        raise InputError(f"{path}: the vector of {name!r} has a missing or infinite value. Mend it, or leave it out.")
    if names.null_count or pc.index(names, "").as_py() >= 0:
        raise InputError(f"{path}: a vector has no name. Each row is a name and its numbers.")
    if (name := first_repeated(names)) is not None:
        raise InputError(f"{path}: {name!r} has more than one vector. Keep one.")
    return vectors


def _read_file(path: Path, encoding: str | None) -> NamedVectors:
    with opened(path) as stream:
        if is_parquet(stream):
            file = pq.ParquetFile(stream, page_checksum_verification=True, buffer_size=2**20, pre_buffer=False)
            return _joined(map(_from_columns, _parquet_tables(file)))
        blocks = TextFile(path, stream, encoding).blocks()
        first = next(blocks, TextBlock(b"", 1))
        if re.match(OUTPUT_VECTORS.encode(), first.data):
            with tempfile.TemporaryFile() as copy:
                copy.writelines(block.data for block in chain([first], blocks))
                return _joined(map(_from_exported_rows, _read_exported_tsv(copy)))
        if re.match(rb"\s*\d+ \d+[ \t]*[\r\n]", first.data):  # word2vec's count and width
            return _read_text(path, islice(_rows(chain([first], blocks), " "), 1, None), are_words=True)
        sample = first.data[:_SAMPLE_BYTES].decode(errors="ignore")
        delimiter = likeliest_delimiters(sample, 2, is_row=lambda fields: _are_numbers(fields[-1:]))[0]
        return _read_text(path, _rows(chain([first], blocks), delimiter), are_words=delimiter == " ")


def _parquet_tables(file: pq.ParquetFile) -> Iterator[pa.Table]:
    """pandas stores an index of evenly spaced ids only as a range. One that has a name becomes the first column."""
    levels, done = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ()), 0
    ranges = [level for level in levels if isinstance(level, dict) and level["name"] is not None]
    for batch in file.iter_batches(_ROWS_AT_ONCE):
        table, rows = pa.table(batch), np.arange(done, done := done + len(batch))
        for level in ranges:
            table = table.add_column(0, str(level["name"]), pa.array(level["start"] + level["step"] * rows))
        yield table


def _joined(parts: Iterable[NamedVectors]) -> NamedVectors:
    """The values go to a nameless file, so that a set of any size is mapped and not held."""
    names, widths = [names_array([])], set()
    with tempfile.TemporaryFile() as stream:
        for part in parts:
            stream.write(np.ascontiguousarray(part.values, np.float32).data)
            names.append(part.names)
            widths.add(part.values.shape[1])
        stream.flush()
        if len(widths) > 1:
            raise ValueError("its vectors differ in length")
        values = np.memmap(stream, np.float32, "r").reshape(-1, *widths) if stream.tell() else np.empty((0, 0), "f4")
    return NamedVectors(pa.concat_arrays(names), np.asarray(values))


def _read_exported_tsv(stream: BinaryIO) -> csv.CSVStreamingReader:
    stream.seek(0)
    header = stream.readline().decode().split()
    types = {name: pa.large_string() if name in _TEXT_COLUMNS else pa.float32() for name in header}
    parsing = csv.ParseOptions(delimiter="\t", newlines_in_values=True)
    reading = csv.ReadOptions(block_size=16 * MAX_LINE_BYTES)
    stream.seek(0)
    return csv.open_csv(stream, reading, parsing, csv.ConvertOptions(column_types=types))


def _from_exported_rows(rows: pa.RecordBatch) -> NamedVectors:
    numbers = [rows[name].to_numpy(zero_copy_only=False) for name in rows.column_names if name not in _TEXT_COLUMNS]
    return NamedVectors(unguarded(rows["name"]), np.stack(numbers, axis=1))


def _read_export(folder: Path) -> NamedVectors:
    with (folder / "entities.tsv").open("rb") as stream:
        names = unguarded(_read_exported_tsv(stream).read_all()["name"].combine_chunks())
    values = np.load(folder / "entities.npy", mmap_mode="r")
    if values.dtype != np.float32 and values.ndim == 2:
        starts = range(0, len(values), _ROWS_AT_ONCE)
        values = _joined(NamedVectors(names[:0], values[start : start + _ROWS_AT_ONCE]) for start in starts).values
    return NamedVectors(names, np.asarray(values))


def _from_columns(table: pa.Table) -> NamedVectors:
    """A vector is a column of lists, or else all the columns of numbers. Its name is text, or else a whole number."""
    # pandas writes its index last, and that holds the names unless it only numbers the rows.
    index = [name for name in (table.schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)]
    texts = [field.name for field in table.schema if re.match(r"(large_)?(string|binary)|dictionary", str(field.type))]
    integers = [field.name for field in table.schema if pa.types.is_integer(field.type)]
    first_integer = table.column_names[:1] if table.column_names[0] in integers else []
    in_index = (name for name in index if name in texts or (name in integers and not is_index(name)))
    if not (choices := [*in_index, *first_integer, *texts, *integers]):
        raise ValueError("no column holds names")
    names = table[choices[0]].combine_chunks()
    others = {choices[0], *index, *filter(_is_id, table.column_names)}
    columns = [column.combine_chunks() for column in table.drop_columns(list(others)).columns]
    if lists := [column for column in columns if "list" in str(column.type)]:
        if len(pc.unique(pc.list_value_length(lists[0]))) != 1:
            raise ValueError("its vectors differ in length")
        values = lists[0].flatten().to_numpy(zero_copy_only=False).reshape(len(names), -1)
    else:
        numbers = [column.cast(pa.float32(), safe=False) for column in columns if _holds_numbers(column.type)]
        if not numbers:
            raise ValueError("no column holds numbers")
        values = np.stack([column.to_numpy(zero_copy_only=False) for column in numbers], axis=1)
    return NamedVectors(names.cast(pa.large_string()), values.astype(np.float32))


def _holds_numbers(kind: pa.DataType) -> bool:
    """A fingerprint's bits are whole numbers or truth values."""
    checks = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal
    return any(check(kind) for check in checks)


def _is_id(column: str) -> bool:
    return bool(re.fullmatch(r"(?i)name|entity|(.*[_ ])?id", column)) or is_index(column)


def _are_numbers(fields: list[str]) -> bool:
    return all(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|-?inf", f, re.IGNORECASE) for f in fields)


def _rows(blocks: Iterable[TextBlock], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and its fields."""
    for number, padded in numbered_lines(blocks):
        if not (line := padded.strip(PADDING)).strip(delimiter):
            continue
        if delimiter == " ":  # Any other white space can be a word.
            yield number, [field for field in padded.rstrip(PADDING).split(" ") if field]
        else:
            yield number, split_line(line, delimiter, quoting=line.startswith('"'))


def _read_text(path: Path, rows: Iterator[tuple[int, list[str]]], *, are_words: bool) -> NamedVectors:
    first_line, first = next(rows, (1, []))
    if len(first) > 1 and first == list(map(str, range(len(first)))):
        first = ["", *first]  # The header of a pandas index, whose empty first field was taken for padding.
    if len(first) > 2 and not first[0] and _is_id(first[1]):  # pandas and R number the rows, before the names.
        first, rows = first[1:], ((number, fields[1:]) for number, fields in rows)
    lead = 2 if first[1:2] == ["type"] else 1
    width = len(first) - lead
    # pandas calls the columns of an array 0, 1, 2 and so on. From 1, they could well be an entity's values.
    starts = (0, 1) if first and first[0].lower() in ("", "id", "name", "entity") else (0,)
    is_numbering = width > 1 and first[1:] in (list(map(str, range(start, start + width))) for start in starts)
    if first and _are_numbers(first[-1:]) and not is_numbering:
        rows = chain([(first_line, first)], rows)
    batches = iter(lambda: list(islice(rows, max(1, _SAMPLE_BYTES // max(1, width)))), [])
    return _joined(_from_rows(path, batch, lead, width) for batch in batches)._replace(are_words=are_words)


def _from_rows(path: Path, rows: list[tuple[int, list[str]]], lead: int, width: int) -> NamedVectors:
    """Each has `lead` fields before its numbers."""
    values = np.empty((len(rows), max(0, width)), np.float32)
    for row, (number, fields) in zip(values, rows, strict=True):
        if len(fields) != lead + width or width < 1:
            raise InputError(
                f"{path}, line {number}: expected a name and {max(1, width)} numbers, and found {len(fields)} fields. "
                "Separate them by tabs where names hold spaces."
            )
        try:
            row[:] = np.array(fields[lead:], np.float32)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}. A row is a name and its numbers.") from None
    return NamedVectors(names_array([fields[0] for _, fields in rows]), values)
