"""Working out, from the start of a delimited file, how it is written."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kgtrain.config.schema import DataConfig
from kgtrain.config.values import DELIMITER_WORDS
from kgtrain.data.readers.columns import Columns, choose_layout, known_roles, named_columns
from kgtrain.data.readers.fields import Quoting, Row, split_rows
from kgtrain.errors import InputError

_SAMPLE_ROWS = 1000
_TITLE_ROWS = 30
_EXCEL_HINT = re.compile(r'"?sep=([^\r\n])"?(?=[\r\n])')


class Dialect(NamedTuple):
    delimiter: str
    quoting: Quoting
    header: Row | None
    first_line: int  # of the data
    width: int  # fields in a row, without those that are always empty at its end
    layout: Columns
    unused: tuple[int, ...]  # unnamed columns that were empty in the sample, and so must be everywhere


def delimiter_name(delimiter: str) -> str:
    return next((word for word, character in DELIMITER_WORDS.items() if character == delimiter), repr(delimiter))


def is_comment(fields: list[str]) -> bool:
    """Only a line with no delimiter, since a name may begin with #."""
    return len(fields) == 1 and fields[0].startswith("#")


def _is_own_output(text: str) -> bool:
    """`predict`, `score` and `eval --ranks` quote the few names that need it."""
    return bool(re.match(r"head\trelation\ttail\t(score(\trank|\thead_label|[\r\n])|side\trank)", text))


def _sample(text: str, delimiter: str, quoting: Quoting, line: int) -> list[Row]:
    rows = split_rows(text, delimiter, quoting, line)
    return list(islice((row for row in rows if row.fields and not is_comment(row.fields)), _SAMPLE_ROWS))


def _detect_delimiter(path: Path, text: str, line: int, config: DataConfig) -> str:
    samples = {mark: _sample(text, mark, config.quoting is not False and mark != "\t", line) for mark in "\t,;| "}

    def share(mark: str, least: int) -> float:
        """Of the rows, those that have the commonest number of fields, if that is at least `least`."""
        widths = Counter(len(row.fields) for row in samples[mark] if sum(map(bool, row.fields)) >= least)
        return max(widths.values(), default=0) / max(1, len(samples[mark]))

    headed = [mark for mark in "\t,;|" if any(known_roles(row.fields) >= 2 for row in samples[mark][:_TITLE_ROWS])]
    if headed and (headed[0] == "\t" or not share("\t", 3)):
        return headed[0]
    # A tab inside CSV's quotes is part of a name.
    unquoted = re.sub(r'(?<![^,;|\r\n]) *"(?:[^"]|"")*+" *(?![^,;|\r\n])', "x", text[: 2**16])
    if share("\t", 3) == 1 or any(len(list(filter(None, row.fields))) > 1 for row in _sample(unquoted, "\t", False, 1)):
        return "\t"
    best, second, _ = sorted(",;|", key=lambda mark: -share(mark, 3))
    if share(best, 3) == share(second, 3) > 0:
        raise InputError(
            f"{path}, line {samples[best][0].line}: both {delimiter_name(best)} and {delimiter_name(second)} "
            "could separate the fields. Set data.delimiter."
        )
    if share(best, 3) >= 0.5 or share(best, 3) >= share(" ", 3) > 0:
        return best
    # Two columns whose names hold spaces must fail as two columns, and not be cut at the spaces.
    pairs = max(",;|", key=lambda mark: share(mark, 2))
    return pairs if share(pairs, 2) > 0.9 or not share(" ", 3) else " "


def _is_all_quoted(rows: list[Row]) -> bool:
    """As R and some exporters write a TSV: every field in quotes, but perhaps for numbers."""

    def texts(row: Row) -> int:
        return sum(bool(field) and not re.fullmatch(r"[-+.\deE]+", field) for field in row.fields)

    full = [row for row in rows if len(row.fields) >= 3]
    return bool(full) and all(row.quoted >= max(3, texts(row)) for row in full)


def _find_header(path: Path, rows: list[Row], config: DataConfig) -> int | None:
    """Its position in `rows`. What stands above it is a title."""
    if config.header is False:
        return None
    wanted = {name.lower() for name in named_columns(config)}
    for position, row in enumerate(rows[:_TITLE_ROWS]):
        is_full = sum(map(bool, row.fields)) >= 3
        is_named = bool(wanted) and wanted <= {field.lower() for field in row.fields}
        # A lone `h r t` is a toy triple.
        roles = 0 if len(rows) == 1 and max(map(len, row.fields)) == 1 else known_roles(row.fields)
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


def detect_dialect(path: Path, text: str, line: int, config: DataConfig, *, needs_weight: bool) -> Dialect | None:
    """`text` starts at `line`. None if it holds no row."""
    hint = _EXCEL_HINT.match(text)
    stated = hint[1] if hint else "\t" if _is_own_output(text) else None
    delimiter = config.delimiter or stated or _detect_delimiter(path, text, line, config)
    quoting: Quoting | None = config.quoting
    if quoting is None:
        quoting = delimiter != "\t" or _is_all_quoted(_sample(text, delimiter, True, line))
        quoting = "needed" if _is_own_output(text) else quoting
    rows = [row for row in _sample(text, delimiter, quoting, line) if not (hint and row.line == line)]
    if not rows:
        return None
    position = _find_header(path, rows, config)
    header, data = (None, rows) if position is None else (rows[position], rows[position + 1 :])
    # On a tie the width nearest three wins, so that a stray delimiter is reported at its own line.
    widths = Counter(len(row.fields) for row in data or rows[-1:])
    width = max(widths, key=lambda size: (size >= 3, widths[size], -abs(size - 3)))
    names = header and header.fields
    if names and len(widths) == 1 and width == len(names) + 1 and _counts_rows(data):
        names = ["", *names]  # R leaves out the name of its index column.
    width = len(names) if names else width
    used = {column for row in data if len(row.fields) == width for column, field in enumerate(row.fields) if field}
    used = set(range(width)) if len(used) < 3 else used | {column for column, name in enumerate(names or ()) if name}
    where = f"{path}, line {(header or rows[0]).line}"
    layout = choose_layout(config, names, sorted(used), where, needs_weight=needs_weight)
    unused = tuple(column for column in range(width) if column not in used and not config.columns)
    return Dialect(delimiter, quoting, header, header.line + 1 if header else line + bool(hint), width, layout, unused)


def _counts_rows(data: list[Row]) -> bool:
    firsts = [row.fields[0] for row in data]
    return all(first.isdecimal() for first in firsts) and len(set(firsts)) == len(firsts)
