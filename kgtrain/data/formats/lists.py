"""Files with one name on each line: alone, with a value such as its type, or with its id."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.formats.fields import PADDING, likeliest_delimiters, split_line
from kgtrain.data.formats.text import TextFile, numbered_lines, opened
from kgtrain.errors import InputError
from kgtrain.kg.graph import names_array

_ID_LIMIT = 10**10
_SAMPLE_LINES = 1000


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number and without its padding."""
    with opened(path) as stream:
        for number, padded in numbered_lines(TextFile(path, stream, encoding).blocks()):
            if line := padded.strip(PADDING):
                yield number, line


def read_names(path: Path) -> list[str]:
    """One name on each line. The empty cells that a spreadsheet adds after a tab are padding."""
    if names := [line for _, line in read_lines(path)]:
        return names
    raise InputError(f"{path} is empty. It should have one name on each line.")


def read_pairs(path: Path, what: str, encoding: str | None = None) -> dict[str, str]:
    """A name and its `what` on each line, separated by a tab, or else as in CSV. A header is just one more pair."""
    pairs: dict[str, str] = {}
    lines = read_lines(path, encoding)
    start = list(islice(lines, _SAMPLE_LINES))
    sample = "\n".join(line for _, line in start)
    delimiter = likeliest_delimiters(sample, 2, is_row=lambda fields: len(fields) == 2)[0]
    for number, line in chain(start, lines):
        fields = split_line(line, delimiter, quoting=delimiter != "\t")
        if len(fields) != 2 or not fields[0] or delimiter == " ":  # `New York` is one name, and no pair.
            raise InputError(f"{path}, line {number}: expected a name and its {what}, separated by a tab or a comma.")
        if pairs.setdefault(fields[0], fields[1]) != fields[1]:
            raise InputError(f"{path}, line {number}: {fields[0]!r} has another {what} above. Keep one.")
    return pairs


def _as_ids(texts: pa.LargeStringArray, count: int) -> np.ndarray:
    """(n,) each text as an id below `count`, or -1."""
    is_number = pc.match_substring_regex(texts, r"^(0|[1-9][0-9]{0,9})$")
    ids = pc.if_else(is_number, texts, "-1").cast(pa.int64()).to_numpy()
    return np.where(ids < count, ids, -1)


def are_all_ids(texts: pa.LargeStringArray) -> bool:
    return bool((_as_ids(texts, 2**31) >= 0).all())


class IdMap(NamedTuple):
    ids: np.ndarray  # ascending
    names: pa.LargeStringArray

    @property
    def is_from_zero(self) -> bool:
        """Whether the ids count from 0, without gaps."""
        return bool(self.ids[-1] == len(self.ids) - 1)

    def positions(self, texts: pa.LargeStringArray) -> np.ndarray:
        """(n,) the position of each id, or -1."""
        ids = _as_ids(texts, self.ids[-1] + 1)
        positions = np.searchsorted(self.ids, ids)
        return np.where(self.ids[positions] == ids, positions, -1)


def _in_id_order(ids: list[str], names: list[str]) -> IdMap | None:
    numbers = _as_ids(names_array(ids), _ID_LIMIT)
    order = np.argsort(numbers)
    if numbers[order[0]] < 0 or not np.diff(numbers[order]).all():
        return None
    return IdMap(numbers[order], names_array(names).take(order))


def _readings(lines: list[str], delimiter: str) -> list[IdMap]:
    """The maps that result if the ids stand first, and if they stand last.

    Where the names are numbers too, the ids are the column that counts the lines, so that map comes first.
    """
    firsts, lasts = [line.partition(delimiter) for line in lines], [line.rpartition(delimiter) for line in lines]
    id_first = [parts[0].strip() for parts in firsts], [parts[2].strip() for parts in firsts]
    id_last = [parts[2].strip() for parts in lasts], [parts[0].strip() for parts in lasts]
    pairs = sorted((id_first, id_last), key=lambda pair: pair[0] != list(map(str, range(len(lines)))))
    if delimiter == "\t" and all(line.count("\t") > 1 for line in lines):  # A temporal graph has dates after the id.
        leading = [line.split("\t", 2) for line in lines]
        pairs.append(([fields[1].strip() for fields in leading], [fields[0].strip() for fields in leading]))
    return [reading for ids, names in pairs if (reading := _in_id_order(ids, names))]


def _has_id(fields: list[str]) -> bool:
    return any(field.isdecimal() for field in (*fields[:2], fields[-1]))


def _best_reading(lines: list[str], path: Path) -> IdMap:
    delimiters = likeliest_delimiters("\n".join(lines[:_SAMPLE_LINES]), 2, is_row=_has_id, quoting=False)
    delimiters = [delimiter for delimiter in delimiters if delimiter in lines[-1]]  # none, in a list of names alone
    readings = [reading for delimiter in delimiters for reading in _readings(lines, delimiter)]
    if from_zero := [reading for reading in readings if reading.is_from_zero]:
        return from_zero[0]
    if delimiters != ["\t"]:  # In a list of names such as `Apollo 11` and `Apollo 13`, the numbers are no ids.
        readings = [reading for reading in readings if first_repeated(reading.names) is None]
    from_one = [reading for reading in readings if reading.ids[0] == 1 and reading.ids[-1] == len(lines)]
    fitting = from_one if from_one or delimiters == [" "] else readings
    if len(fitting) > 1 and not fitting[0].names.equals(fitting[1].names):
        raise InputError(f"{path}: either column could hold the ids. Number them from 0, without gaps.")
    if fitting:
        return fitting[0]
    if delimiters == ["\t"]:
        raise InputError(f"{path}: neither column holds a different whole number on each line. Mend the map.")
    return IdMap(np.arange(len(lines)), names_array(lines))


def first_repeated(names: pa.LargeStringArray) -> str | None:
    distinct = pc.value_counts(names)
    repeated = distinct.field("values").filter(pc.greater(distinct.field("counts"), 1))
    return repeated[0].as_py() if len(repeated) else None


def read_id_map(path: Path, encoding: str | None = None) -> IdMap:
    """A line is an id and a name in either order, or a name alone. A count may stand first."""
    lines = [line for _, line in read_lines(path, encoding)]
    lines = lines[1:] if lines[:1] == [str(len(lines) - 1)] and not lines[-1].isdecimal() else lines
    if not lines:
        raise InputError(f"{path} is empty. A map has an id and a name on each line.")
    result = _best_reading(lines, path)
    if (repeated := first_repeated(result.names)) is not None:
        raise InputError(f"{path}: {repeated!r} has more than one id. Make the names distinct.")
    return result


def read_map(path: Path, encoding: str | None = None) -> pa.LargeStringArray:
    """The names of an embedding table's rows, from a map whose ids count from 0."""
    if not (result := read_id_map(path, encoding)).is_from_zero:
        raise InputError(f"{path}: neither column holds each id from 0 to {len(result.ids) - 1} once. Mend the map.")
    return result.names
