"""Splitting delimited text into rows of fields, in plain Python. This defines what the fast path must match."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

# Around an unquoted field these are not part of the name. A byte order mark starts each file that `cat` joined.
PADDING = " \t\xa0\u202f\u3000\ufeff"
# The names that kgtrain quotes in a TSV, since they would not read back otherwise.
NEEDS_QUOTES = rf'[\t\r\n]|^["{PADDING}]|[{PADDING}]$'
# With "needed", quotes around any other name are part of it.
Quoting = bool | Literal["needed"]
_LINE_END = re.compile(r"\r\n?|\n")


class Row(NamedTuple):
    fields: list[str]  # without empty ones at the end, so a blank row has none
    line: int
    start: int  # its offset in the text
    padded: int  # how many of its fields were trimmed
    quoted: int = 0  # how many of its fields were in quotes
    is_open: bool = False  # a quote is not closed by the end of the text
    lines: int = 1  # A run of blank lines, or of comments, is one row.


def _trimmed(fields: list[str]) -> list[str]:
    while fields and not fields[-1]:
        fields.pop()
    return fields


def split_rows(text: str, delimiter: str, quoting: Quoting, line: int = 1) -> Iterator[Row]:
    """A space as the delimiter stands for any run of spaces. A quote that encloses no whole field is a character."""
    separator, padding = re.escape(delimiter), f"[{PADDING.replace(delimiter, '')}]*+"
    lead = f"[{PADDING}]*+" if delimiter == " " else padding
    opening = rf'{lead}"((?:[^"]++|"")*+)'
    field = re.compile(rf'(?:{opening}"{padding}|{lead}([^{separator}\r\n]*+))({separator}|\r\n?|\n|\Z)')
    unclosed = re.compile(opening + r"\Z")
    comment = rf'#[^{separator}"\r\n]*+'
    runs = re.compile(rf"[{PADDING}{separator}\r\n]+(?<=[\r\n])|(?:{comment}(?:\r\n?|\n)){{2,}}+")
    position = 0
    while position < len(text):
        if run := runs.match(text, position):
            count = run[0].count("\n") + run[0].count("\r") - run[0].count("\r\n")
            yield Row(["#"] if "#" in run[0].replace(delimiter, "") else [], line, position, 0, lines=count)
            position, line = run.end(), line + count
            continue
        end = _LINE_END.search(text, position)
        whole = text[position : end.start() if end else len(text)]
        if not (quoting and '"' in whole):
            parts = whole.split(delimiter)
            fields = [part.strip(PADDING) for part in parts]
            padded = sum(map(str.__ne__, parts, fields))
            yield Row(list(filter(None, fields)) if delimiter == " " else _trimmed(fields), line, position, padded)
            position, line = end.end() if end else len(text), line + 1
            continue
        start, fields, padded, quoted, is_open = position, [], 0, 0, False
        while match := field.match(text, position):
            enclosed, plain, ending = match.groups()
            if quoting == "needed" and enclosed is not None and not re.search(NEEDS_QUOTES, enclosed):
                enclosed, plain = None, f'"{enclosed}"'
            is_open |= enclosed is None and plain.startswith('"') and bool(unclosed.match(text, position))
            fields.append(plain.strip(PADDING) if enclosed is None else enclosed.replace('""', '"'))
            written = match[0].removesuffix(ending)
            padded += delimiter != " " and written != written.strip(PADDING)
            quoted, position = quoted + (enclosed is not None), match.end()
            if ending != delimiter:
                break
        yield Row(_trimmed(fields), line, start, padded, quoted, is_open)
        line += len(_LINE_END.findall(text, start, position))
