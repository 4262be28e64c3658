"""Reading TSV, CSV and their kin. The start of a file gives its dialect and its header.

pyarrow then parses each regular block. Any other block is mended or refused row by row.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.fields import (
    PADDING,
    TITLE_ROWS,
    Quoting,
    TextRow,
    delimiter_name,
    is_comment,
    likeliest_delimiters,
    sample_rows,
    split_rows,
)
from kgtrain.data.formats.layouts import OUTPUT_TRIPLES, are_numbered
from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.spreadsheets import unguarded
from kgtrain.data.formats.table import ColumnBatch, ColumnBatches, ColumnChooser, ColumnSelection, TableHeader
from kgtrain.data.formats.text import FIRST_LINE, MAX_LINE_BYTES, TextBlock, count_lines, from_line
from kgtrain.errors import InputError
from kgtrain.kg.graph import names_array

_EXCEL_HINT = re.compile(r'"?sep=([^\r\n])"?(?=[\r\n])')
_PREAMBLE = re.compile(r'(?:"?#[^\r\n]*+[\r\n]++)++([^\r\n]*)')

_FURTHER_FIELDS = "rows whose further fields are ignored"


class Dialect(NamedTuple):
    delimiter: str
    quoting: Quoting
    header: TextRow | None
    first_line: int  # the first line of data
    width: int  # fields in a row, without those that are always empty at its end
    columns: TableHeader
    is_guarded: bool  # It is kgtrain's output, with an apostrophe before each formula.


def read_delimited(
    blocks: Iterator[TextBlock], config: DataConfig, report: FileReport, chooser: ColumnChooser
) -> ColumnBatches:
    for first in blocks:
        skipped = 0 if config.header is False else _preamble_lines(first.data.decode(), chooser)
        top = from_line(first, first.line + skipped)
        if dialect := _detect_dialect(report.path, top.data.decode(), top.line, config, chooser):
            break
    else:
        return
    report.detected |= {
        "format": "delimited",
        "delimiter": delimiter_name(dialect.delimiter),
        "quoting": dialect.quoting is True,
        "header": dialect.header and dialect.header.fields,
    }
    report.count("lines above the header skipped", dialect.header.line - first.line if dialect.header else 0)
    selection = chooser.choose(dialect.columns)
    numbers = {role: column + 1 for role, column in (selection.required | selection.optional).items()}
    report.note_columns(numbers, len(numbers) if chooser.keeps_others else dialect.width)
    parser, unfinished = _Parser(dialect, selection, config, report), TextBlock(b"", 0)
    for block in chain([from_line(first, dialect.first_line)], blocks):
        block = TextBlock(unfinished.data + block.data, unfinished.line) if unfinished.data else block
        fast = parser.read_with_arrow(block)
        batch, unfinished = (fast, TextBlock(b"", 0)) if fast else parser.read_row_by_row(block, is_last=False)
        yield parser.as_meant(batch)
    yield parser.as_meant(parser.read_row_by_row(unfinished, is_last=True)[0])


def _preamble_lines(text: str, chooser: ColumnChooser) -> int:
    """How many lines of comments stand above a header, as SSSOM's metadata does. They may hold any delimiter."""
    if not (match := _PREAMBLE.match(text)):
        return 0
    delimiter = likeliest_delimiters(match[1], 2, is_header=lambda fields: chooser.known_roles(fields) == 3)[0]
    if delimiter != " " and any(chooser.known_roles(row.fields) == 3 for row in split_rows(match[1], delimiter, True)):
        return len(text[: match.start(1)].encode().splitlines())
    return 0


def _detect_delimiter(path: Path, text: str, line: int, config: DataConfig, chooser: ColumnChooser) -> str:
    best, *tied = likeliest_delimiters(
        text,
        chooser.least_fields,
        is_header=lambda fields: chooser.known_roles(fields) >= 2,
        quoting=config.quoting is not False,
    )
    if tied:
        raise InputError(
            f"{path}, line {sample_rows(text, best, False, line)[0].line}: both {delimiter_name(best)} and "
            f"{delimiter_name(tied[0])} could separate the fields. Set data.delimiter."
        )
    return best


def _is_all_quoted(rows: list[TextRow], chooser: ColumnChooser) -> bool:
    """Whether every field but the numbers is in quotes, as R and some exporters write a TSV."""

    def texts(row: TextRow) -> int:
        return sum(bool(field) and not re.fullmatch(r"[-+.\deE]+", field) for field in row.fields)

    full = [row for row in rows if len(row.fields) >= chooser.least_fields]
    if full and chooser.may_have_bare_header and chooser.known_roles(full[0].fields) >= 2:
        full = full[1:]
    return bool(full) and all(row.quoted >= max(chooser.least_fields, texts(row)) for row in full)


def _is_numbering(rows: list[TextRow]) -> bool:
    """Whether the first row only numbers the columns. Among other numbers, `0 1 2` is a triple like any other."""
    first, rest = rows[0].fields, rows[1:]
    if not (rest and are_numbered(first)):
        return False
    has_numbers = any(field.isdecimal() for row in rest for field in row.fields)
    is_reused = any(field in first for row in rest for field in row.fields)
    return not first[0] or not (has_numbers if first[0] == "0" else is_reused)


def _recurs_as_data(row: TextRow, below: list[TextRow]) -> bool:
    """Whether a row such as `source, feeds, target` is a triple, since other triples have all its names."""
    names = {field for other in below if other.fields != row.fields for field in other.fields}
    return len(row.fields) == 3 and names.issuperset(row.fields)


def _shape_hint(widths: Collection[int]) -> str:
    """What a file without a header may be, if its rows have these numbers of fields."""
    if min(widths) >= 3 and max(widths) > 3 and all(width % 2 for width in widths):
        return " If pairs of qualifiers follow the triples, as in WD50K, data.columns=1,2,3 leaves them out."
    if len(widths) > 3:
        return (
            " If this is an adjacency list, with a node and its neighbours on each line, "
            "write one pair on each line instead, and set data.relation."
        )
    return ""


def _find_header(path: Path, rows: list[TextRow], config: DataConfig, chooser: ColumnChooser) -> int | None:
    """The position of the header in `rows`, if there is one. What stands above it is a title."""
    if config.header is False:
        return None
    if _is_numbering(rows):
        return 0
    wanted = {name.lower() for name in chooser.named_columns}
    for position, row in enumerate(rows[:TITLE_ROWS]):
        is_full = sum(map(bool, row.fields)) >= chooser.least_fields
        is_named = bool(wanted) and wanted <= {field.lower() for field in row.fields}
        # In a file of one line, `h r t` is a triple and no header.
        roles = 0 if len(rows) == 1 and max(map(len, row.fields)) == 1 else chooser.known_roles(row.fields)
        if not (is_named or roles >= 2 or (config.header and is_full)):
            continue
        if roles == 2 and not (is_named or config.header) and _recurs_as_data(row, rows[position + 1 :]):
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


def _detect_dialect(path: Path, text: str, line: int, config: DataConfig, chooser: ColumnChooser) -> Dialect | None:
    """`text` starts at `line`. None if it holds no row."""
    hint, is_output, least = _EXCEL_HINT.match(text), re.match(OUTPUT_TRIPLES, text), chooser.least_fields
    stated = hint[1] if hint else "\t" if is_output else None
    delimiter = config.delimiter or stated or _detect_delimiter(path, text, line, config, chooser)
    quoting: Quoting | None = config.quoting
    if quoting is None and is_output:
        quoting = "needed"
    elif quoting is None:
        quoting = delimiter != "\t" or _is_all_quoted(sample_rows(text, delimiter, True, line), chooser)
    rows = [row for row in sample_rows(text, delimiter, quoting, line) if not (hint and row.line == line)]
    if not rows:
        return None
    position = _find_header(path, rows, config, chooser)
    header, data = (None, rows) if position is None else (rows[position], rows[position + 1 :])
    # Among equally common widths, the one nearest a triple's wins. A stray delimiter is then reported at its line.
    widths = Counter(len(row.fields) for row in data or rows[-1:])
    width = max(widths, key=lambda size: (size >= least, widths[size], -abs(size - least)))
    if chooser.keeps_others and config.columns and all(map(str.isdecimal, config.columns)):
        width = max(widths)  # The rows may be ragged, and their further fields are wanted.
    names = header.fields if header else []
    names = unguarded(names_array(names)).to_pylist() if is_output else names
    if names and len(widths) == 1 and width == len(names) + 1 and _starts_with_row_numbers(data):
        names = ["", *names]  # R leaves out the name of its index column.
    width = len(names) or width
    used = {column for row in data if len(row.fields) == width for column, field in enumerate(row.fields) if field}
    used = set(range(width)) if len(used) < least else used | {column for column, name in enumerate(names) if name}
    where = f"{path}, line {(header or rows[0]).line}"
    columns = TableHeader(names, sorted(used), where, "" if header else _shape_hint(widths))
    first_line = header.line + 1 if header else line + bool(hint)
    return Dialect(delimiter, quoting, header, first_line, width, columns, bool(is_output))


def _starts_with_row_numbers(data: list[TextRow]) -> bool:
    firsts = [row.fields[0] for row in data]
    return all(first.isdecimal() for first in firsts) and len(set(firsts)) == len(firsts)


class _Parser:
    def __init__(self, dialect: Dialect, selection: ColumnSelection, config: DataConfig, report: FileReport) -> None:
        self.dialect, self.selection, self.config, self.report = dialect, selection, config, report
        # Unnamed columns that were empty in the sample, and so must be everywhere.
        self._unused = [] if selection.is_given else sorted({*range(dialect.width)} - {*dialect.columns.used})
        self._may_end_early = selection.is_given or dialect.header is not None
        self._padding = PADDING.replace(dialect.delimiter, "")
        delimiter = f"\\x{{{ord(dialect.delimiter):x}}}"
        field = rf'(?:"(?:[^"\r\n]|"")*"|[^"{delimiter}\r\n]*)'
        self._regular_quoting = rf"\A(?:{field}[{delimiter}\r\n])*{field}\z"

    def as_meant(self, batch: ColumnBatch) -> ColumnBatch:
        if not self.dialect.is_guarded:
            return batch
        return batch._replace(columns={position: unguarded(texts) for position, texts in batch.columns.items()})

    def read_with_arrow(self, block: TextBlock) -> ColumnBatch | None:
        """None unless the block is so regular that pyarrow is sure to read it as `read_row_by_row` would."""
        dialect, data = self.dialect, block.data
        has_quotes = dialect.quoting and b'"' in data
        if has_quotes and dialect.quoting == "needed":
            return None
        if has_quotes and not pc.match_substring_regex(pa.array([data]), self._regular_quoting)[0].as_py():
            return None
        if (table := self._parse(data)) is None:
            return None
        columns = [column.combine_chunks() for column in table.columns]
        padded = 0
        if not data.isascii() or any(character.encode() in data for character in self._padding if character.isascii()):
            for position, column in enumerate(columns):
                columns[position] = pc.utf8_trim(column, self._padding)
                padded += pc.sum(pc.not_equal(column, columns[position])).as_py()
        if (padded and has_quotes) or not self._is_regular(columns):
            return None
        self.report.count("padded fields trimmed", padded)
        self.report.count("blank lines skipped", count_lines(data) + (data[-1] not in b"\r\n") - len(table))
        self.report.count("empty last columns dropped", len(columns) > dialect.width and not self.report.triples)

        @cache
        def lines() -> list[int]:
            return [number for number, line in enumerate(data.splitlines(), block.line) if line]

        wanted = {position: columns[position] for position in self.selection.positions}
        return ColumnBatch(wanted, lambda row: f"{self.report.path}, line {lines()[row]}")

    def _parse(self, data: bytes) -> pa.Table | None:
        dialect, first = self.dialect, FIRST_LINE.match(data)
        if not (first and data and dialect.delimiter.isascii()) or data.startswith("\ufeff".encode()):
            return None
        line = first[0].decode().rstrip("\r\n")
        filled = len(next(split_rows(line, dialect.delimiter, dialect.quoting)).fields) if line else 0
        trailing = len(line) - len(line.rstrip(dialect.delimiter))
        names = list(map(str, range(max(dialect.width, filled + trailing))))
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                csv.ParseOptions(delimiter=dialect.delimiter, quote_char=dialect.quoting and '"'),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        return table if len(table) else None

    def _is_regular(self, columns: list[pa.Array]) -> bool:
        """No name is missing, no spare column is filled, and neither a comment nor the header is among the rows."""
        dialect, required = self.dialect, list(self.selection.required.values())
        shortest_and_longest = [pc.min_max(pc.binary_length(column)).as_py() for column in columns]
        # With runs of spaces, an empty field anywhere shifts those after it.
        filled = list(range(dialect.width) if dialect.delimiter == " " else required)
        if not self._may_end_early:
            filled.append(dialect.width - 1)
        if any(shortest_and_longest[position]["min"] == 0 for position in filled):
            return False
        if any(shortest_and_longest[spare]["max"] for spare in (*self._unused, *range(dialect.width, len(columns)))):
            return False
        if required == [0] and pc.any(pc.starts_with(columns[0], "#")).as_py():
            return False
        if dialect.header is None:
            return True
        return not pc.any(pc.equal(columns[required[0]], dialect.columns.names[required[0]])).as_py()

    def read_row_by_row(self, block: TextBlock, *, is_last: bool) -> tuple[ColumnBatch, TextBlock]:
        """The rows, and the rest of the block from a quote that the next block may close."""
        dialect, text = self.dialect, block.data.decode()
        rows, lines, rest = [], [], TextBlock(b"", 0)
        for row in split_rows(text, dialect.delimiter, dialect.quoting, block.line):
            if row.is_open and not is_last and len(text) - row.start < MAX_LINE_BYTES:
                rest = TextBlock(text[row.start :].encode(), row.line)
                break
            if not row.fields or is_comment(row.fields):
                self.report.count("comment lines skipped" if row.fields else "blank lines skipped", row.lines)
            elif dialect.header and row.fields == dialect.header.fields:
                self.report.count("repeated headers skipped")
            else:
                rows.append(self._checked(row))
                lines.append(row.line)
                self.report.count("padded fields trimmed", row.padded)
                self.report.count(_FURTHER_FIELDS, len(row.fields) > dialect.width)
        columns = {column: names_array([fields[column] for fields in rows]) for column in self.selection.positions}
        return ColumnBatch(columns, lambda row: f"{self.report.path}, line {lines[row]}"), rest

    def _checked(self, row: TextRow) -> list[str]:
        dialect, selection = self.dialect, self.selection
        fields = row.fields + [""] * (dialect.width - len(row.fields))
        is_long = len(fields) > dialect.width and not selection.is_ragged
        if is_long or any(fields[position] for position in self._unused):
            problem = (
                f"{len(fields)} fields where {dialect.width - len(self._unused)} are expected, separated by "
                f"{delimiter_name(dialect.delimiter)}. Mend the line, or set data.delimiter if that is wrong"
            )
            if dialect.header is None and "relation" in selection.required:
                problem += ". If more may follow a triple, give its positions, as in data.columns=1,2,3"
        elif missing := [role for role, position in selection.required.items() if not fields[position]]:
            problem = f"the {missing[0]} is empty or missing. Mend or remove the line"
            if row.line < 10 and len(row.fields) == 1 and "head" in selection.required:
                problem += f"; data.skip={row.line} skips a title"
            elif missing == ["relation"] and dialect.header:
                problem += ", or set data.relation if this is a list of pairs"
        elif len(row.fields) < dialect.width and not self._may_end_early:
            problem = f"{len(row.fields)} fields where {dialect.width} are expected. Mend or remove the line"
        elif self.config.quoting is None and any(map(self._holds_rows, fields)):
            problem = (
                "a quote opens here and closes lines later, around what look like other triples. "
                "Set data.quoting=false if quotes are part of names, or data.quoting=true if this is one name"
            )
        else:
            return fields
        raise InputError(f"{self.report.path}, line {row.line}: {problem}.{dialect.columns.hint}")

    def _holds_rows(self, field: str) -> bool:
        least = self.dialect.width if self.dialect.quoting == "needed" else max(2, self.dialect.width - 1)
        return ("\n" in field or "\r" in field) and field.count(self.dialect.delimiter) >= least
