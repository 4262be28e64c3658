"""Small files beside the triples: lists of names, and a value for each name."""

from collections.abc import Iterator
from pathlib import Path

from kgtrain.data.formats.fields import PADDING, split_rows
from kgtrain.data.formats.text import TextFile, opened
from kgtrain.errors import InputError


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number and without its padding."""
    with opened(path) as stream:
        for block in TextFile(path, stream, encoding).blocks():
            for number, raw in enumerate(block.data.splitlines(), block.line):
                if line := raw.decode().strip(PADDING):
                    yield number, line


def read_names(path: Path) -> list[str]:
    """One name on each line. The empty cells that a spreadsheet adds after a tab are padding."""
    if names := [line for _, line in read_lines(path)]:
        return names
    raise InputError(f"{path} is empty. It should have one name on each line.")


def read_pairs(path: Path, what: str, encoding: str | None = None) -> dict[str, str]:
    """A name and its `what` on each line, separated by a tab, or else as in CSV. A header is just one more pair."""
    pairs: dict[str, str] = {}
    delimiter = None
    for number, line in read_lines(path, encoding):
        delimiter = delimiter or next((mark for mark in "\t,;|" if len(_fields(line, mark)) == 2), "\t")
        fields = _fields(line, delimiter)
        if len(fields) != 2 or not fields[0]:
            raise InputError(f"{path}, line {number}: expected a name and its {what}, separated by a tab or a comma.")
        if pairs.setdefault(fields[0], fields[1]) != fields[1]:
            raise InputError(f"{path}, line {number}: {fields[0]!r} has another {what} above. Keep one.")
    return pairs


def _fields(line: str, delimiter: str) -> list[str]:
    if delimiter == "\t" or '"' not in line:
        return [field.strip(PADDING) for field in line.rstrip(delimiter).split(delimiter)]
    return next(split_rows(line, delimiter, True)).fields
