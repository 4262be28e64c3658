"""Reading a file of named vectors: word2vec or GloVe text, TSV, CSV, Parquet, or a folder of kgtrain's npy export."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kgtrain.data.graph import names_array
from kgtrain.data.readers.fields import split_rows
from kgtrain.data.readers.lists import read_lines
from kgtrain.data.readers.text import PARQUET_MAGIC, opened
from kgtrain.errors import InputError


class NamedVectors(NamedTuple):
    names: pa.LargeStringArray
    values: np.ndarray  # (names, width) float32


def read_vectors(path: Path) -> NamedVectors:
    try:
        vectors = _read_export(path) if path.is_dir() else _read_parquet(path) or _read_text(path)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, pa.ArrowException) as error:
        raise InputError(f"cannot read vectors from {path}: {error}. Each row is a name and its numbers.") from None
    names, values = vectors
    if values.ndim != 2 or not values.size or len(names) != len(values):
        raise InputError(f"{path} does not hold one vector for each name. Each row is a name and its numbers.")
    if not (is_finite := np.isfinite(values).all(1)).all():
        raise InputError(f"{path}: the vector of {names[int(is_finite.argmin())].as_py()!r} is not finite.")
    if len(counts := pc.value_counts(names)) < len(names):
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
        raise InputError(f"{path}: {repeated!r} has more than one vector. Keep one.")
    return vectors


def _read_export(folder: Path) -> NamedVectors:
    with (folder / "entities.tsv").open(encoding="utf-8", newline="") as stream:
        names = [row["name"] for row in csv.DictReader(stream, delimiter="\t")]
    return NamedVectors(names_array(names), np.load(folder / "entities.npy").astype(np.float32, copy=False))


def _read_parquet(path: Path) -> NamedVectors | None:
    """The first column names a vector, which is a column of lists, or else all the columns of floats."""
    with opened(path) as stream:
        if stream.read(5) != PARQUET_MAGIC + b"\x15":
            return None
        names, *columns = (column.combine_chunks() for column in pq.ParquetFile(stream).read().columns)
    if lists := [column for column in columns if "list" in str(column.type)]:
        if len(pc.unique(pc.list_value_length(lists[0]))) != 1:
            raise ValueError("its vectors differ in length")
        values = lists[0].flatten().to_numpy(zero_copy_only=False).reshape(len(names), -1)
    else:
        values = np.stack([c.to_numpy(zero_copy_only=False) for c in columns if pa.types.is_floating(c.type)], axis=1)
    return NamedVectors(names.cast(pa.large_string()), values.astype(np.float32))


def _are_numbers(fields: list[str]) -> bool:
    return all(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|-?inf", f, re.IGNORECASE) for f in fields)


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    delimiter = None
    for number, line in read_lines(path):
        if delimiter is None and re.fullmatch(r"\d+ \d+", line):
            delimiter = " "  # word2vec's count and width
            continue
        delimiter = delimiter or ("\t" if "\t" in line else max(",; ", key=line.count))
        if delimiter == " ":
            yield number, [field for field in line.split(" ") if field]
        elif re.match(rf'"([^"]|"")*"{delimiter}', line):
            yield number, next(split_rows(line, delimiter, True)).fields
        else:
            yield number, [field.strip() for field in line.rstrip(delimiter).split(delimiter)]


def _read_text(path: Path) -> NamedVectors:
    rows, names, values = _rows(path), [], bytearray()
    number, first = next(rows, (1, []))
    if len(first) > 1 and first == list(map(str, range(len(first)))):
        first = ["", *first]  # The header of a pandas index, whose empty first field was taken for padding.
    lead = 2 if first[1:2] == ["type"] else 1
    width = len(first) - lead
    # pandas calls the columns of an array 0, 1, 2 and so on.
    is_header = not _are_numbers(first[-1:]) or (width > 1 and first[1:] == list(map(str, range(width))))
    for number, fields in rows if is_header else chain([(number, first)], rows):  # noqa: B020
        if len(fields) != lead + width or width < 1:
            raise InputError(
                f"{path}, line {number}: expected a name and {max(1, width)} numbers, and found {len(fields)} fields. "
                "Separate them by tabs where names hold spaces."
            )
        try:
            values += np.array(fields[lead:], np.float32).tobytes()
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}. A row is a name and its numbers.") from None
        names.append(fields[0])
    return NamedVectors(names_array(names), np.frombuffer(values, np.float32).reshape(len(names), width))
