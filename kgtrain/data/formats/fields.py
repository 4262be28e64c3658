"""Delimited text as rows of fields: which delimiter it has, and splitting at it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import Literal, NamedTuple

from kgtrain.config.values import DELIMITER_WORDS

# Around an unquoted field these are not part of the name. A byte order mark starts each file that `cat` joined.
PADDING = " \t\xa0\u202f\u3000\ufeff"
# The names that kgtrain quotes in a TSV, since they would not read back otherwise.
NEEDS_QUOTES = rf'[\t\r\n]|^["{PADDING}]|[{PADDING}]$'
# With "needed", only such names are unquoted. Quotes around any other name are part of it.
Quoting = bool | Literal["needed"]
_LINE_END = re.compile(r"\r\n?|\n")
_PUNCTUATION = ",;|"
_QUOTED_FIELD = re.compile(r'(?<![^,;|\r\n]) *"(?:[^"]|"")*+" *(?![^,;|\r\n])')
_SAMPLE_ROWS = 1000
TITLE_ROWS = 30  # A header is looked for in this many rows.


class TextRow(NamedTuple):
    fields: list[str]  # without empty ones at the end, so a blank row has none
    line: int
    start: int  # its offset in the text
    padded: int  # how many of its fields were trimmed
    quoted: int = 0  # how many of its fields were in quotes
    is_open: bool = False  # a quote is not closed by the end of the text
    lines: int = 1  # A run of blank lines, or of comments, is one row.


def _without_empty_end(fields: list[str]) -> list[str]:
    while fields and not fields[-1]:
        fields.pop()
    return fields


def split_rows(text: str, delimiter: str, quoting: Quoting, line: int = 1) -> Iterator[TextRow]:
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
            yield TextRow(["#"] if "#" in run[0].replace(delimiter, "") else [], line, position, 0, lines=count)
            position, line = run.end(), line + count
            continue
        end = _LINE_END.search(text, position)
        whole = text[position : end.start() if end else len(text)]
        if not (quoting and '"' in whole):
            parts = whole.split(delimiter)
            fields = [part.strip(PADDING) for part in parts]
            padded = sum(map(str.__ne__, parts, fields))
            yield TextRow(
                list(filter(None, fields)) if delimiter == " " else _without_empty_end(fields), line, position, padded
            )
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
        yield TextRow(_without_empty_end(fields), line, start, padded, quoted, is_open)
        line += len(_LINE_END.findall(text, start, position))


def split_line(line: str, delimiter: str, *, quoting: bool) -> list[str]:
    """The fields of a line that is not blank."""
    if quoting and '"' in line:
        return next(split_rows(line, delimiter, True)).fields
    return [field.strip(PADDING) for field in line.rstrip(delimiter).split(delimiter)]


def delimiter_name(delimiter: str) -> str:
    return next((word for word, character in DELIMITER_WORDS.items() if character == delimiter), repr(delimiter))


def is_comment(fields: list[str]) -> bool:
    """Only a line with no delimiter, since a name may begin with #."""
    return len(fields) == 1 and fields[0].startswith("#")


def sample_rows(text: str, delimiter: str, quoting: Quoting, line: int = 1) -> list[TextRow]:
    """The first rows that are neither blank nor comments."""
    rows = split_rows(text, delimiter, quoting, line)
    return list(islice((row for row in rows if row.fields and not is_comment(row.fields)), _SAMPLE_ROWS))


def _has_tab_between_fields(text: str) -> bool:
    unquoted = _QUOTED_FIELD.sub("x", text[: 2**16])  # A tab inside CSV's quotes is part of a name.
    return any(sum(map(bool, row.fields)) > 1 for row in sample_rows(unquoted, "\t", False))


def likeliest_delimiters(
    text: str,
    least_fields: int,
    *,
    is_row: Callable[[list[str]], bool] | None = None,
    is_header: Callable[[list[str]], bool] | None = None,
    quoting: bool = True,
) -> list[str]:
    """The delimiter of a file that starts with this text. More than one if they fit equally well.

    A header decides first, then any tab between two fields, and then the delimiter that gives the most rows of one
    width. Spaces come last, since names often hold them.
    `is_row` tests a row's content. Only rows that pass it count, and a tab too must then fit the most rows.
    """

    @cache
    def rows(delimiter: str) -> list[list[str]]:
        return [row.fields for row in sample_rows(text, delimiter, quoting and delimiter != "\t")]

    @cache
    def share(delimiter: str, least: int = least_fields) -> float:
        """The share of the rows that have the commonest number of fields, if at least `least` are filled."""
        widths = Counter(len(row) for row in filter(is_row, rows(delimiter)) if sum(map(bool, row)) >= least)
        return max(widths.values(), default=0) / max(1, len(rows(delimiter)))

    for delimiter in f"\t{_PUNCTUATION}":
        has_header = is_header is not None and any(
            len(row) > 1 and is_header(row) for row in rows(delimiter)[:TITLE_ROWS]
        )
        if has_header and (delimiter == "\t" or not share("\t", 3)):
            return [delimiter]
    if share("\t") == 1:
        return ["\t"]
    best = max(map(share, _PUNCTUATION))
    if _has_tab_between_fields(text) and (is_row is None or share("\t") >= best):
        return ["\t"]
    tied = [delimiter for delimiter in _PUNCTUATION if share(delimiter) == best]
    if best and (len(tied) > 1 or best >= 0.5 or best >= share(" ") > 0):
        return tied
    # Two columns whose names hold spaces must fail as two columns, and not be cut at the spaces.
    of_pairs = max(_PUNCTUATION, key=lambda delimiter: share(delimiter, 2))
    return [of_pairs if share(of_pairs, 2) > 0.9 or not share(" ") else " "]
