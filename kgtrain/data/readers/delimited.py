"""Reading TSV, CSV and their kin. pyarrow parses each regular block; any other is mended or refused row by row."""

import re
from collections.abc import Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from kgtrain.config.schema import DataConfig
from kgtrain.data.readers.columns import ROLES
from kgtrain.data.readers.dialect import Dialect, delimiter_name, detect_dialect, is_comment
from kgtrain.data.readers.fields import PADDING, Row, split_rows
from kgtrain.data.readers.rows import Batches, FileReport, NamedRows, are_weights, parse_weight
from kgtrain.data.readers.text import MAX_LINE_BYTES, TextBlock, count_lines
from kgtrain.errors import InputError

_FIRST_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|\Z)")


def from_line(block: TextBlock, line: int) -> TextBlock:
    """The block without its lines before `line`."""
    start, number = 0, block.line
    while number < line and start < len(block.data) and (match := _FIRST_LINE.match(block.data, start)):
        start, number = match.end(), number + 1
    return TextBlock(block.data[start:], number)


def read_delimited(blocks: Iterator[TextBlock], config: DataConfig, report: FileReport, needs_weight: bool) -> Batches:
    for first in blocks:
        if dialect := detect_dialect(report.path, first.data.decode(), first.line, config, needs_weight=needs_weight):
            break
    else:
        return
    report.detected |= {
        "format": "delimited",
        "delimiter": delimiter_name(dialect.delimiter),
        "quoting": dialect.quoting is True,
        "header": dialect.header and dialect.header.fields,
        "columns": {role: column + 1 for role, column in dialect.layout._asdict().items() if column is not None},
    }
    report.count("lines above the header skipped", dialect.header.line - first.line if dialect.header else 0)
    report.count("other columns ignored", dialect.width - len(report.detected["columns"]))
    parser, unfinished = _Parser(dialect, config, report), TextBlock(b"", 0)
    for block in chain([from_line(first, dialect.first_line)], blocks):
        block = TextBlock(unfinished.data + block.data, unfinished.line) if unfinished.data else block
        fast = parser.at_once(block)
        rows, unfinished = (fast, TextBlock(b"", 0)) if fast else parser.row_by_row(block, is_last=False)
        yield rows
    yield parser.row_by_row(unfinished, is_last=True)[0]


class _Parser:
    def __init__(self, dialect: Dialect, config: DataConfig, report: FileReport) -> None:
        self.dialect, self.config, self.report = dialect, config, report
        self.names = dialect.layout[:3]
        self._padding = PADDING.replace(dialect.delimiter, "")
        mark = f"\\x{{{ord(dialect.delimiter):x}}}"
        field = rf'(?:"(?:[^"\r\n]|"")*"|[^"{mark}\r\n]*)'
        self._regular_quoting = rf"\A(?:{field}[{mark}\r\n])*{field}\z"

    def at_once(self, block: TextBlock) -> NamedRows | None:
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
        weights = None
        if dialect.layout.weight is not None:
            try:
                weights = columns[dialect.layout.weight].cast(pa.float32()).to_numpy()
            except pa.ArrowInvalid:
                return None
            if not are_weights(weights):
                return None
        self.report.count("padded fields trimmed", padded)
        self.report.count("blank lines skipped", count_lines(data) + (data[-1] not in b"\r\n") - len(table))
        self.report.count("empty last columns dropped", len(columns) > dialect.width and not self.report.triples)
        heads, relations, tails = (columns[position] for position in self.names)
        return NamedRows(heads, relations, tails, weights)

    def _parse(self, data: bytes) -> pa.Table | None:
        dialect, first = self.dialect, _FIRST_LINE.match(data)
        if not (first and data and dialect.delimiter.isascii()) or data.startswith("\ufeff".encode()):
            return None
        line = first[0].rstrip(b"\r\n")
        trailing = len(line) - len(line.rstrip(dialect.delimiter.encode()))
        names = list(map(str, range(dialect.width + trailing)))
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
        """No name is missing, no spare column is filled, and the header does not recur."""
        dialect = self.dialect
        shortest_and_longest = [pc.min_max(pc.binary_length(column)).as_py() for column in columns]
        # With runs of spaces, an empty field anywhere shifts those after it.
        filled = list(range(dialect.width) if dialect.delimiter == " " else self.names)
        if dialect.header is None:
            filled.append(dialect.width - 1)
        if any(shortest_and_longest[position]["min"] == 0 for position in filled):
            return False
        if any(
            shortest_and_longest[position]["max"] for position in (*dialect.unused, *range(dialect.width, len(columns)))
        ):
            return False
        return (
            not dialect.header or not pc.any(pc.is_in(columns[self.names[1]], pa.array(dialect.header.fields))).as_py()
        )

    def row_by_row(self, block: TextBlock, *, is_last: bool) -> tuple[NamedRows, TextBlock]:
        """The rows, and the rest of the block from a quote that the next block may close."""
        dialect, text = self.dialect, block.data.decode()
        triples, weights, rest = [], [], TextBlock(b"", 0)
        for row in split_rows(text, dialect.delimiter, dialect.quoting, block.line):
            if row.is_open and not is_last and len(text) - row.start < MAX_LINE_BYTES:
                rest = TextBlock(text[row.start :].encode(), row.line)
                break
            if not row.fields or is_comment(row.fields):
                self.report.count("comment lines skipped" if row.fields else "blank lines skipped", row.lines)
            elif dialect.header and row.fields == dialect.header.fields:
                self.report.count("repeated headers skipped")
            else:
                fields = self._checked(row)
                self.report.count("padded fields trimmed", row.padded)
                triples.append([fields[position] for position in self.names])
                if dialect.layout.weight is not None:
                    weights.append(parse_weight(fields[dialect.layout.weight], f"{self.report.path}, line {row.line}"))
        return NamedRows.of(triples, None if dialect.layout.weight is None else weights), rest

    def _checked(self, row: Row) -> list[str]:
        dialect = self.dialect
        fields = row.fields + [""] * (dialect.width - len(row.fields))
        is_short = len(row.fields) < dialect.width and dialect.header is None
        if len(fields) > dialect.width or any(fields[position] for position in dialect.unused):
            problem = (
                f"{len(fields)} fields where {dialect.width - len(dialect.unused)} are expected, separated by "
                f"{delimiter_name(dialect.delimiter)}. Mend the line, or set data.delimiter if that is wrong"
            )
        elif missing := [role for role, position in zip(ROLES, self.names, strict=True) if not fields[position]]:
            problem = f"the {missing[0]} is empty or missing. Mend or remove the line"
            if row.line < 10 and len(row.fields) == 1:
                problem += f"; data.skip={row.line} skips a title"
        elif is_short:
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
        least = self.dialect.width if self.dialect.quoting == "needed" else 2
        return ("\n" in field or "\r" in field) and field.count(self.dialect.delimiter) >= least
