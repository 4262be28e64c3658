"""Reading N-Triples, N-Quads and Turtle with pyoxigraph. A name is the whole IRI, and a literal makes no edge."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow.compute as pc
import pyoxigraph as rdf

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.rdf_terms import NOT_IN_IRI, Statements, check_nesting
from kgtrain.data.formats.rows import Batches, FileReport
from kgtrain.data.formats.text import TextBlock, count_lines, from_line
from kgtrain.data.formats.turtle import read_turtle
from kgtrain.errors import InputError

_DIRECTIVE = re.compile(r"(@prefix|(?i:prefix))\s+[^\s:]*:\s*<|(@base|(?i:base))\s*<[^<>\s]*>\s*\.?$|@version\s")
# Dumps break the standard in their literals, their blank nodes' labels and their backslashes.
_TERM = re.compile(r'<<\(|<[^>]*+>?|"(?:[^"\\]|\\.)*+(?:"(?:@[\w-]+)?)?|_:(?:#|\.*+[^\s<>.#])++|\s+')
_STRAY_BACKSLASH = re.compile(r"\\(?!(?:u|U0000)(?![dD][89a-fA-F])[\da-fA-F]{4}|U00(?:0[1-9a-fA-F]|10)[\da-fA-F]{4})")


def _has_suffix(path: Path, *suffixes: str) -> bool:
    return any(suffix.lower() in suffixes for suffix in path.suffixes)


def is_rdf(line: str, path: Path, config: DataConfig) -> bool:
    """`line` is the file's first statement. With data.columns, only N-Triples is more than text with spaces."""
    quad = _statement(line) if line.startswith(("<", "_:")) and line.count("<<") < 10 else None
    if config.columns:
        return quad is not None and isinstance(quad.graph_name, rdf.DefaultGraph)
    is_named = _has_suffix(path, ".ttl", ".trig", ".n3") and line.startswith(("<", "_:", "[", "(", "@"))
    return quad is not None or bool(_DIRECTIVE.match(line)) or (is_named and not re.fullmatch(r"(<\S*>\t?){3}", line))


def read_rdf(blocks: Iterator[TextBlock], report: FileReport) -> Batches:
    """Turtle may start as N-Triples does, so it is known by the first line that is no whole statement."""
    report.detected["format"] = "n-triples"
    blocks = check_nesting(blocks, report)
    for block in blocks:
        regular = _at_once(block)
        statements, turtle_line = (regular, None) if regular else _line_by_line(block, report)
        if statements.has_graphs:
            report.detected["format"] = "n-quads"
        yield statements.rows(report)
        if turtle_line is not None:
            yield from read_turtle(chain([from_line(block, turtle_line)], blocks), report)


def _parse(text: bytes | str) -> Iterator[rdf.Quad]:
    """Leniently, since relative and ill-formed IRIs serve as names as well as any."""
    return rdf.parse(text, rdf.RdfFormat.N_QUADS, lenient=True)


def _at_once(block: TextBlock) -> Statements | None:
    """None unless all is well. An IRI that lacks its `>` would otherwise swallow the next line."""
    try:
        statements = Statements(_parse(block.data))
    except SyntaxError:
        return None
    if any(pc.any(pc.match_substring_regex(names, NOT_IN_IRI)).as_py() for names in statements.names):
        return None
    lines = count_lines(block.data) + (block.data[-1] not in b"\r\n")
    if statements.count < lines:
        starts = [line.lstrip()[:1] for line in block.data.splitlines()]
        blank, comments = starts.count(b""), starts.count(b"#")
        statements.skipped.update({"blank lines skipped": blank, "comment lines skipped": comments})
        lines -= blank + comments
    return statements if statements.count == lines else None


def _line_by_line(block: TextBlock, report: FileReport) -> tuple[Statements, int | None]:
    """The statements, up to the line at which Turtle starts."""
    quads, stop = [], None
    for number, raw in enumerate(block.data.splitlines(), block.line):
        if not (line := raw.decode().strip().lstrip("\ufeff")) or line.startswith("#"):
            report.count("comment lines skipped" if line else "blank lines skipped")
        elif (quad := _statement(line)) is not None:
            quads.append(quad)
        elif _DIRECTIVE.match(line) or not _has_suffix(report.path, ".nt", ".nq"):
            stop = number
            break
        else:
            raise InputError(
                f"{report.path}, line {number}: this is not an N-Triples statement, `<head> <relation> <tail> .` "
                "Mend the line, or give the file the extension .ttl if it is Turtle."
            )
    return Statements(quads), stop


def _standard(term: re.Match[str]) -> str:
    """A term as the parser takes it, and with the same name. It takes no question mark."""
    text = term[0]
    if text.startswith('"'):
        return '""' if re.fullmatch(r'"(?:[^"\\]|\\.)*+".*', text) else "?"
    if text.isspace():
        return " "
    iri = f"<{text}>" if text.startswith("_:") else text
    if text != "<<(" and re.search(NOT_IN_IRI, iri[1:-1]):
        return "?"
    return _STRAY_BACKSLASH.sub(r"\\u005C", iri)


def _statement(line: str) -> rdf.Quad | None:
    try:
        quads = list(_parse(_TERM.sub(_standard, line)))
    except SyntaxError:
        return None
    return quads[0] if len(quads) == 1 else None
