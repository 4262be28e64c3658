"""Working out, from the start of a delimited file, how it is written."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kgtrain.config.schema import DataConfig
from kgtrain.config.values import DELIMITER_WORDS
from kgtrain.data.formats.column_names import are_numbered
from kgtrain.data.formats.fields import Quoting, Row, split_rows
from kgtrain.data.formats.own_output import is_own_triples
from kgtrain.data.formats.pieces import Chooser, Header
from kgtrain.errors import InputError

_SAMPLE_ROWS = 1000
_TITLE_ROWS = 30
_EXCEL_HINT = re.compile(r'"?sep=([^\r\n])"?(?=[\r\n])')
_PREAMBLE = re.compile(r'(?:"?#[^\r\n]*+[\r\n]++)++([^\r\n]*)')


class Dialect(NamedTuple):
    delimiter: str
    quoting: Quoting
    header: Row | None
    first_line: int  # of the data
    width: int  # fields in a row, without those that are always empty at its end
    columns: Header


def delimiter_name(delimiter: str) -> str:
    return next((word for word, character in DELIMITER_WORDS.items() if character == delimiter), repr(delimiter))


def is_comment(fields: list[str]) -> bool:
    """Only a line with no delimiter, since a name may begin with #."""
    return len(fields) == 1 and fields[0].startswith("#")


def preamble_lines(text: str, chooser: Chooser) -> int:
    """How many lines of comments stand above a header, as SSSOM's metadata does. They may hold any delimiter."""
    if not (match := _PREAMBLE.match(text)):
        return 0
    for mark in "\t,;|":
        if any(chooser.known_roles(row.fields) == 3 for row in split_rows(match[1], mark, True)):
            return len(text[: match.start(1)].encode().splitlines())
    return 0


def _sample(text: str, delimiter: str, quoting: Quoting, line: int) -> list[Row]:
    rows = split_rows(text, delimiter, quoting, line)
    return list(islice((row for row in rows if row.fields and not is_comment(row.fields)), _SAMPLE_ROWS))


def _detect_delimiter(path: Path, text: str, line: int, config: DataConfig, chooser: Chooser) -> str:
    samples = {mark: _sample(text, mark, config.quoting is not False and mark != "\t", line) for mark in "\t,;| "}

    def share(mark: str, least: int) -> float:
        """Of the rows, those that have the commonest number of fields, if that is at least `least`."""
        widths = Counter(len(row.fields) for row in samples[mark] if sum(map(bool, row.fields)) >= least)
        return max(widths.values(), default=0) / max(1, len(samples[mark]))

    full = chooser.least_fields
    tops = {mark: samples[mark][:_TITLE_ROWS] for mark in "\t,;|"}
    headed = [mark for mark, rows in tops.items() if any(chooser.known_roles(row.fields) >= 2 for row in rows)]
    if headed and (headed[0] == "\t" or not share("\t", 3)):
        return headed[0]
    # A tab inside CSV's quotes is part of a name.
    unquoted = re.sub(r'(?<![^,;|\r\n]) *"(?:[^"]|"")*+" *(?![^,;|\r\n])', "x", text[: 2**16])
    if share("\t", full) == 1 or any(
        len(list(filter(None, row.fields))) > 1 for row in _sample(unquoted, "\t", False, 1)
    ):
        return "\t"
    best, second, _ = sorted(",;|", key=lambda mark: -share(mark, full))
    if share(best, full) == share(second, full) > 0:
        raise InputError(
            f"{path}, line {samples[best][0].line}: both {delimiter_name(best)} and {delimiter_name(second)} "
            "could separate the fields. Set data.delimiter."
        )
    if share(best, full) >= 0.5 or share(best, full) >= share(" ", full) > 0:
        return best
    # Two columns whose names hold spaces must fail as two columns, and not be cut at the spaces.
    pairs = max(",;|", key=lambda mark: share(mark, 2))
    return pairs if share(pairs, 2) > 0.9 or not share(" ", full) else " "


def _is_all_quoted(rows: list[Row], chooser: Chooser) -> bool:
    """As R and some exporters write a TSV: every field in quotes, but perhaps for numbers."""

    def texts(row: Row) -> int:
        return sum(bool(field) and not re.fullmatch(r"[-+.\deE]+", field) for field in row.fields)

    full = [row for row in rows if len(row.fields) >= chooser.least_fields]
    if full and chooser.may_have_bare_header and chooser.known_roles(full[0].fields) >= 2:
        full = full[1:]
    return bool(full) and all(row.quoted >= max(chooser.least_fields, texts(row)) for row in full)


def _is_numbering(rows: list[Row]) -> bool:
    """Whether the first row only numbers the columns. Among other numbers, `0 1 2` is a triple like any other."""
    first, rest = rows[0].fields, rows[1:]
    if not (rest and are_numbered(first)):
        return False
    has_numbers = any(field.isdecimal() for row in rest for field in row.fields)
    is_reused = any(field in first for row in rest for field in row.fields)
    return not first[0] or not (has_numbers if first[0] == "0" else is_reused)


def _find_header(path: Path, rows: list[Row], config: DataConfig, chooser: Chooser) -> int | None:
    """Its position in `rows`. What stands above it is a title."""
    if config.header is False:
        return None
    if _is_numbering(rows):
        return 0
    wanted = {name.lower() for name in chooser.named_columns}
    for position, row in enumerate(rows[:_TITLE_ROWS]):
        is_full = sum(map(bool, row.fields)) >= chooser.least_fields
        is_named = bool(wanted) and wanted <= {field.lower() for field in row.fields}
        # A lone `h r t` is a toy triple.
        roles = 0 if len(rows) == 1 and max(map(len, row.fields)) == 1 else chooser.known_roles(row.fields)
        if not (is_named or roles >= 2 or (config.header and is_full)):
            continue
        widths = {len(other.fields) for other in rows[position : position + 2]}
        above = [other for other in rows[:position] if len(other.fields) in widths and all(other.fields[-3:])]
        if not above:
            return position
        if is_named or roles == 3:
            raise InputError(
                f"{path}, line {row.line}: this looks like a header, but line {above[0].line} above it looks like "
                f"a triple. Set data.skip={row.line - 1} to start at the header, or data.header=false if all is data."
            )
    return None


def detect_dialect(path: Path, text: str, line: int, config: DataConfig, chooser: Chooser) -> Dialect | None:
    """`text` starts at `line`. None if it holds no row."""
    hint, is_own, least = _EXCEL_HINT.match(text), is_own_triples(text), chooser.least_fields
    stated = hint[1] if hint else "\t" if is_own else None
    delimiter = config.delimiter or stated or _detect_delimiter(path, text, line, config, chooser)
    quoting: Quoting | None = config.quoting
    if quoting is None and is_own:
        quoting = "needed"
    elif quoting is None:
        quoting = delimiter != "\t" or _is_all_quoted(_sample(text, delimiter, True, line), chooser)
    rows = [row for row in _sample(text, delimiter, quoting, line) if not (hint and row.line == line)]
    if not rows:
        return None
    position = _find_header(path, rows, config, chooser)
    header, data = (None, rows) if position is None else (rows[position], rows[position + 1 :])
    # On a tie the width nearest the least wins, so that a stray delimiter is reported at its own line.
    widths = Counter(len(row.fields) for row in data or rows[-1:])
    width = max(widths, key=lambda size: (size >= least, widths[size], -abs(size - least)))
    if chooser.keeps_others and config.columns and all(map(str.isdecimal, config.columns)):
        width = max(widths)  # The rows may be ragged, and their further fields are wanted.
    names = header.fields if header else []
    if names and len(widths) == 1 and width == len(names) + 1 and _counts_rows(data):
        names = ["", *names]  # R leaves out the name of its index column.
    width = len(names) or width
    used = {column for row in data if len(row.fields) == width for column, field in enumerate(row.fields) if field}
    used = set(range(width)) if len(used) < least else used | {column for column, name in enumerate(names) if name}
    columns = Header(names, sorted(used), f"{path}, line {(header or rows[0]).line}")
    return Dialect(delimiter, quoting, header, header.line + 1 if header else line + bool(hint), width, columns)


def _counts_rows(data: list[Row]) -> bool:
    firsts = [row.fields[0] for row in data]
    return all(first.isdecimal() for first in firsts) and len(set(firsts)) == len(firsts)
