"""Reading TSV, CSV and their kin. pyarrow parses each regular block; any other is mended or refused row by row."""

from collections.abc import Iterator
from functools import cache
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.dialect import Dialect, delimiter_name, detect_dialect, is_comment, preamble_lines
from kgtrain.data.formats.fields import PADDING, Row, split_rows
from kgtrain.data.formats.pieces import Chooser, Piece, Pieces, Selection
from kgtrain.data.formats.rows import FileReport
from kgtrain.data.formats.text import FIRST_LINE, MAX_LINE_BYTES, TextBlock, count_lines, from_line
from kgtrain.errors import InputError
from kgtrain.kg.graph import names_array

_FURTHER_FIELDS = "rows whose further fields are ignored"


def delimited_pieces(blocks: Iterator[TextBlock], config: DataConfig, report: FileReport, chooser: Chooser) -> Pieces:
    for first in blocks:
        skipped = 0 if config.header is False else preamble_lines(first.data.decode(), chooser)
        top = from_line(first, first.line + skipped)
        if dialect := detect_dialect(report.path, top.data.decode(), top.line, config, chooser):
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
        fast = parser.at_once(block)
        piece, unfinished = (fast, TextBlock(b"", 0)) if fast else parser.row_by_row(block, is_last=False)
        yield piece
    yield parser.row_by_row(unfinished, is_last=True)[0]


class _Parser:
    def __init__(self, dialect: Dialect, selection: Selection, config: DataConfig, report: FileReport) -> None:
        self.dialect, self.selection, self.config, self.report = dialect, selection, config, report
        # Unnamed columns that were empty in the sample, and so must be everywhere.
        self._unused = [] if selection.is_given else sorted({*range(dialect.width)} - {*dialect.columns.used})
        self._may_end_early = selection.is_given or dialect.header is not None
        self._padding = PADDING.replace(dialect.delimiter, "")
        mark = f"\\x{{{ord(dialect.delimiter):x}}}"
        field = rf'(?:"(?:[^"\r\n]|"")*"|[^"{mark}\r\n]*)'
        self._regular_quoting = rf"\A(?:{field}[{mark}\r\n])*{field}\z"

    def at_once(self, block: TextBlock) -> Piece | None:
        """None unless the block is so regular that pyarrow is sure to read it as `row_by_row` would."""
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
        if not data.isascii() or any(mark.encode() in data for mark in self._padding if mark.isascii()):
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
        return Piece(wanted, lambda row: f"{self.report.path}, line {lines()[row]}")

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

    def row_by_row(self, block: TextBlock, *, is_last: bool) -> tuple[Piece, TextBlock]:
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
        return Piece(columns, lambda row: f"{self.report.path}, line {lines[row]}"), rest

    def _checked(self, row: Row) -> list[str]:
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
        raise InputError(f"{self.report.path}, line {row.line}: {problem}.")

    def _holds_rows(self, field: str) -> bool:
        least = self.dialect.width if self.dialect.quoting == "needed" else max(2, self.dialect.width - 1)
        return ("\n" in field or "\r" in field) and field.count(self.dialect.delimiter) >= least
