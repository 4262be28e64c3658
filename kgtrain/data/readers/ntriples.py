"""Reading N-Triples. A name is the whole IRI, and a statement about a literal is no edge."""

import re
from collections.abc import Iterator

from kgtrain.data.readers.rows import Batches, FileReport, NamedRows
from kgtrain.data.readers.text import TextBlock
from kgtrain.errors import InputError

_NODE = r"(?:<([^<>\s]+)>|(_:[^\s<>]*[^\s<>.]))"
_LITERAL = r'"(?:[^"\\]|\\.)*+"(?:@[\w-]+|\^\^<[^<>\s]+>)?'
_STATEMENT = re.compile(rf"{_NODE}\s*<([^<>\s]+)>\s*(?:{_NODE}|{_LITERAL})\s*\.\s*(?:#.*)?")
_ESCAPE = re.compile(
    r"\\u((?![dD][89a-fA-F])[\da-fA-F]{4})|\\U(00(?:0[1-9a-fA-F]|10|00(?![dD][89a-fA-F]))[\da-fA-F]{4})"
)


def _lines(block: TextBlock) -> Iterator[tuple[int, str]]:
    return enumerate((line.decode().strip() for line in block.data.splitlines()), block.line)


def is_ntriples(block: TextBlock) -> bool:
    first = next((line for _, line in _lines(block) if line and line[0] != "#"), "")
    return bool(_STATEMENT.fullmatch(first))


def _unescaped(iri: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1] or match[2], 16)), iri) if "\\" in iri else iri


def read_ntriples(blocks: Iterator[TextBlock], report: FileReport) -> Batches:
    report.detected["format"] = "n-triples"
    for block in blocks:
        triples = []
        for number, line in _lines(block):
            if not line or line[0] == "#":
                report.count("comment lines skipped" if line else "blank lines skipped")
            elif not (match := _STATEMENT.fullmatch(line)):
                raise InputError(
                    f"{report.path}, line {number}: this is not an N-Triples statement, `<head> <relation> <tail> .` "
                    "Mend the line, or convert Turtle and other RDF to N-Triples first."
                )
            elif tail := match[4] or match[5]:
                triples.append([_unescaped(name) for name in (match[1] or match[2], match[3], tail)])
            else:
                report.count("literals skipped")
        yield NamedRows.of(triples)
