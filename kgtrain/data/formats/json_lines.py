"""Reading JSON Lines. The standard library parses them, since pyarrow would turn some names into dates or floats."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from kgtrain.data.formats.pieces import Chooser, Header, Pieces
from kgtrain.data.formats.rows import FileReport
from kgtrain.data.formats.tables import TableColumns
from kgtrain.data.formats.text import TextBlock
from kgtrain.errors import InputError
from kgtrain.kg.graph import names_array

MAX_KEYS = 1000


class _Decimal(float):
    """A number that remembers how it was written."""

    def __init__(self, text: str) -> None:
        self.text = text


_DECODER = json.JSONDecoder(parse_float=_Decimal, parse_constant=lambda _: None)  # NaN is a missing value.


class _Records(NamedTuple):
    values: list[dict[Any, Any]]  # An array's keys are its positions.
    lines: list[int]


def is_json(line: str) -> bool:
    """Whether a file that starts with this line is JSON, well-formed or not. A name may start with a bracket too."""
    if not line.startswith(("{", "[")):
        return False
    try:
        _DECODER.decode(line)
    except (ValueError, RecursionError):
        return "\t" not in line and bool(re.match(r'[\[{\s]+$|[\[\s]*\{\s*"[^"]*"\s*:|\[\s*\[\s*"', line))
    return True


def json_pieces(blocks: Iterator[TextBlock], report: FileReport, chooser: Chooser) -> Pieces:
    """A key may first turn up on any line, as KGX's `negated` does."""
    report.detected["format"] = "json lines"
    batches: Iterable[_Records] = (_parse(block, report) for block in blocks)
    keys: dict[Any, None] = {}
    if chooser.keeps_others:  # Every piece must then have every column.
        batches = list(batches)
        for records in batches:
            _add_keys(keys, records, report)
    chosen, known = None, 0
    for records in (records for records in batches if records.values):
        _add_keys(keys, records, report)
        names = list(keys)
        if chosen is None or len(names) > known:
            header = Header([] if 0 in keys else names, range(len(names)), str(report.path))
            earlier, chosen, known = chosen, TableColumns(header, report, chooser), len(names)
            if earlier and earlier.required != chosen.required:
                raise InputError(
                    f"{report.path}: keys that turn up after line {records.lines[0]} change which are the head, the "
                    f"relation and the tail: {header.described}. Set data.columns."
                )
        required = chosen.required.values()
        columns = {n: _column(records, names[n], report, is_name=n in required) for n in chosen.positions}
        yield chosen.piece(columns, lambda row, lines=records.lines: f"{report.path}, line {lines[row]}")  # type: ignore[misc]


def _parse(block: TextBlock, report: FileReport) -> _Records:
    records = _Records([], [])
    for number, raw in enumerate(block.data.splitlines(), block.line):
        if not (line := raw.decode().strip("\ufeff \t")):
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


def _column(records: _Records, key: Any, report: FileReport, *, is_name: bool) -> pa.LargeStringArray:
    values = [record.get(key) for record in records.values]
    if not set(map(type, values)) <= {str, type(None)}:
        for line, value in zip(records.lines, values, strict=True) if is_name else ():
            if isinstance(value, list | dict):
                raise InputError(f"{report.path}, line {line}: {key} holds a list or an object. It should be one name.")
        values = list(map(_text, values))
    try:
        return names_array(values)  # type: ignore[arg-type]
    except UnicodeError as error:
        line = records.lines[values.index(getattr(error, "object", None))]
        raise InputError(f"{report.path}, line {line}: {key} holds half of a surrogate pair. Mend the line.") from None


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.text if isinstance(value, _Decimal) else json.dumps(value, ensure_ascii=False)
