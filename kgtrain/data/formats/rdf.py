"""Reading N-Triples, N-Quads, Turtle, TriG and JSON-LD with pyoxigraph. A name is the whole IRI.

A statement about a literal makes no edge.
"""

import hashlib
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyoxigraph as rdf

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.edges import NamedTriples, TripleBatches
from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.text import TextBlock, count_lines, from_line, numbered_lines
from kgtrain.errors import InputError
from kgtrain.kg.graph import names_array

MAX_NESTING = 100
_NOT_IN_IRI = r"[ \t\r\n<]|^$"
_DIRECTIVE = re.compile(
    r"(@prefix|(?i:prefix))\s+[^\s:]*:\s*<|(@base|(?i:base))\s*<[^<>\s]*>\s*\.?$|@version\s"
    r"|(?i:version)\s+[\"'][\w.-]+[\"']\s*(#.*)?$"
)
# One term of a line. Public dumps break the standard in their literals, blank nodes' labels and backslashes.
_TERM = re.compile(r'<<\(|<[^>]*+>?|"(?:[^"\\]|\\.)*+(?:"(?:@[\w-]+)?)?|_:(?:#|\.*+[^\s<>.#])++|\s+')
_STRAY_BACKSLASH = re.compile(r"\\(?!(?:u|U0000)(?![dD][89a-fA-F])[\da-fA-F]{4}|U00(?:0[1-9a-fA-F]|10)[\da-fA-F]{4})")
_BATCH_STATEMENTS = 2**14
# By the last part of a predicate in RDFS, SKOS, schema.org, Dublin Core or OBO: 0 for a label, and 1 for a comment.
_TEXT_PARTS = dict.fromkeys(("label", "prefLabel", "name", "title"), 0)
_TEXT_PARTS |= dict.fromkeys(("comment", "description", "definition", "abstract", "IAO_0000115"), 1)
# The parser needs a base for relative IRIs. It is taken off again, so that no name depends on where the file lies.
# It lies some folders deep, so that `<a>`, `<../a>` and `</a>` stay different names.
_ROOT, _FOLDER, _DEPTH = "kgtrain://base/", "~kgtrain/", 20
_BASE = _ROOT + _FOLDER * _DEPTH
# What the parser makes up, at random, for a blank node without a label.
_MADE_UP = "[0-9a-f]{24,32}"


class _Statements:
    """The edges among some statements, and a count of the rest."""

    def __init__(self, quads: Iterable[rdf.Quad], blank_name: Callable[[str], str] = "_:{}".format) -> None:
        self.count, self.has_graphs, self.skipped = 0, False, Counter[str]()
        heads, relations, tails = [], [], []
        for quad in quads:
            self.count += 1
            head, tail = quad.subject, quad.object
            self.has_graphs = self.has_graphs or not isinstance(quad.graph_name, rdf.DefaultGraph)
            if isinstance(tail, rdf.Literal):
                self.skipped["literals skipped"] += 1
            elif isinstance(head, rdf.Triple) or isinstance(tail, rdf.Triple):
                self.skipped["statements about triples skipped"] += 1
            else:
                heads.append(head.value if isinstance(head, rdf.NamedNode) else blank_name(head.value))
                relations.append(quad.predicate.value)
                tails.append(tail.value if isinstance(tail, rdf.NamedNode) else blank_name(tail.value))
        self.names = [names_array(column) for column in (heads, relations, tails)]

    def rows(self, report: FileReport) -> NamedTriples:
        for what, count in self.skipped.items():
            report.count(what, count)
        return NamedTriples(*self.names)


def _has_suffix(path: Path, *suffixes: str) -> bool:
    return any(suffix.lower() in suffixes for suffix in path.suffixes)


def is_rdf(line: str, path: Path, config: DataConfig) -> bool:
    """`line` is the file's first statement. With data.columns, only N-Triples is more than text with spaces."""
    quad = _statement(line) if line.startswith(("<", "_:")) and line.count("<<") < 10 else None
    if config.columns:
        return quad is not None and isinstance(quad.graph_name, rdf.DefaultGraph)
    is_named = _has_suffix(path, ".ttl", ".trig", ".n3") and bool(re.match(r"[<\[(@{]|_:|(?i:graph)\s", line))
    return quad is not None or bool(_DIRECTIVE.match(line)) or (is_named and not re.fullmatch(r"(<\S*>\t?){3}", line))


def read_rdf(blocks: Iterator[TextBlock], report: FileReport) -> TripleBatches:
    """Turtle may start as N-Triples does, so it is known by the first line that is no whole statement."""
    report.detected["format"] = "n-triples"
    blocks = _check_nesting(blocks, report)
    for block in blocks:
        regular = _parse_block(block)
        statements, turtle_line = (regular, None) if regular else _parse_lines(block, report)
        if statements.has_graphs:
            report.detected["format"] = "n-quads"
        yield statements.rows(report)
        if turtle_line is not None:
            yield from _read_turtle(chain([from_line(block, turtle_line)], blocks), report)


def _check_nesting(blocks: Iterable[TextBlock], report: FileReport) -> Iterator[TextBlock]:
    """Refuse deep nesting: the parser recurses into triples within triples, and would overflow its stack."""
    depth = 0
    for block in blocks:
        if not depth and b"<<(" not in block.data:
            yield block
            continue
        for bracket in re.finditer(rb"<<\(|\)>>", block.data):
            depth = depth + 1 if bracket[0] == b"<<(" else max(0, depth - 1)
            if depth > MAX_NESTING:
                raise InputError(
                    f"{report.path}, line {block.line + count_lines(block.data[: bracket.start()])}: triples are "
                    f"nested deeper than the limit of {MAX_NESTING}. Remove the statement."
                )
        yield block


def _parse(text: bytes | str) -> Iterator[rdf.Quad]:
    """The parser is lenient, since relative and ill-formed IRIs serve as names as well as any."""
    return rdf.parse(text, rdf.RdfFormat.N_QUADS, lenient=True)


def _parse_block(block: TextBlock) -> _Statements | None:
    """None unless each line is one statement. An IRI that lacks its `>` would otherwise swallow the next line."""
    try:
        statements = _Statements(_parse(block.data))
    except SyntaxError:
        return None
    if any(pc.any(pc.match_substring_regex(names, _NOT_IN_IRI)).as_py() for names in statements.names):
        return None
    lines = count_lines(block.data) + (block.data[-1] not in b"\r\n")
    if statements.count < lines:
        starts = [line.lstrip()[:1] for line in block.data.splitlines()]
        blank, comments = starts.count(b""), starts.count(b"#")
        statements.skipped.update({"blank lines skipped": blank, "comment lines skipped": comments})
        lines -= blank + comments
    return statements if statements.count == lines else None


def _parse_lines(block: TextBlock, report: FileReport) -> tuple[_Statements, int | None]:
    """The statements, up to the line at which Turtle starts."""
    quads, stop = [], None
    for number, padded in numbered_lines([block]):
        if not (line := padded.strip().lstrip("\ufeff")) or line.startswith("#"):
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
    return _Statements(quads), stop


def _conforming(term: re.Match[str]) -> str:
    """The term in a form that the parser accepts, with the same name. One beyond repair becomes `?`, which fails."""
    text = term[0]
    if text.startswith('"'):
        return '""' if re.fullmatch(r'"(?:[^"\\]|\\.)*+".*', text) else "?"
    if text.isspace():
        return " "
    iri = f"<{text}>" if text.startswith("_:") else text
    if text != "<<(" and re.search(_NOT_IN_IRI, iri[1:-1]):
        return "?"
    return _STRAY_BACKSLASH.sub(r"\\u005C", iri)


def _statement(line: str) -> rdf.Quad | None:
    try:
        quads = list(_parse(_TERM.sub(_conforming, line)))
    except SyntaxError:
        return None
    return quads[0] if len(quads) == 1 else None


class _DocumentStream(io.RawIOBase):
    """The text as the parser reads it, and the names of its blank nodes."""

    def __init__(self, start: list[TextBlock], blocks: Iterator[TextBlock]) -> None:
        self._blocks, self._rest = chain(start, blocks), io.BytesIO()
        self._labels: set[str] = set()  # labels in the file that only look made up by the parser
        self._numbers: dict[str, int] = {}
        # The nameless nodes of two files are different nodes.
        self._stem = hashlib.sha256(b"".join(word for block in start for word in block.data.split())).hexdigest()[:8]

    def read(self, size: int = -1) -> bytes:
        if data := self._rest.read(size):
            return data
        block = next(self._blocks, TextBlock(b"", 0))
        self._labels.update(map(bytes.decode, re.findall(f"_:({_MADE_UP})".encode(), block.data)))
        self._rest = io.BytesIO(block.data)
        return self._rest.read(size)

    def blank_name(self, label: str) -> str:
        if label in self._labels or not re.fullmatch(_MADE_UP, label):
            return f"_:{label}"
        return f"_:{self._stem}-{self._numbers.setdefault(label, len(self._numbers) + 1)}"


def _read_turtle(blocks: Iterator[TextBlock], report: FileReport) -> TripleBatches:
    report.detected["format"] = "turtle"
    return _read_document(blocks, report, rdf.RdfFormat.TRIG, "neither an N-Triples statement nor Turtle")


def read_json_ld(blocks: Iterator[TextBlock], report: FileReport) -> TripleBatches:
    report.detected["format"] = "json-ld"
    return _read_document(_check_json_nesting(blocks, report), report, rdf.RdfFormat.JSON_LD, "not JSON-LD")


def read_texts(blocks: Iterator[TextBlock], report: FileReport, syntax: str) -> dict[str, list[str]]:
    """By subject, its label and its comment, either of which may be empty. English or no language is preferred."""
    if syntax == "json-ld":
        blocks, kind = _check_json_nesting(blocks, report), rdf.RdfFormat.JSON_LD
    else:
        blocks = _check_nesting(blocks, report)
        kind = rdf.RdfFormat.N_QUADS if _has_suffix(report.path, ".nq") else rdf.RdfFormat.TRIG
    best: dict[str, list[tuple[bool, str]]] = {}

    def noting_texts(quads: Iterable[rdf.Quad], blank_name: Callable[[str], str]) -> Iterator[rdf.Quad]:
        for quad in quads:
            subject, text = quad.subject, quad.object
            part = _TEXT_PARTS.get(re.split("[#/]", quad.predicate.value)[-1])
            if part is not None and isinstance(text, rdf.Literal) and not isinstance(subject, rdf.Triple):
                name = _relative(subject.value) if isinstance(subject, rdf.NamedNode) else blank_name(subject.value)
                is_foreign, parts = (text.language or "en")[:2] != "en", best.setdefault(name, [(True, "")] * 2)
                if not parts[part][1] or is_foreign < parts[part][0]:
                    parts[part] = is_foreign, text.value
            yield quad

    for _ in _read_document(blocks, report, kind, "not RDF", noting_texts):
        pass
    return {name: [text for _, text in parts] for name, parts in best.items()}


def _check_json_nesting(blocks: Iterable[TextBlock], report: FileReport) -> Iterator[TextBlock]:
    """As with triples within triples, the parser would overflow its stack."""
    depth = 0
    for block in blocks:
        for bracket in re.sub(rb'"(?:[^"\\]|\\.)*+"?|[^"\[\]{}]+', b"", block.data):
            if (depth := depth + (1 if bracket in b"[{" else -1)) > MAX_NESTING:
                raise InputError(
                    f"{report.path}: the JSON is nested deeper than the limit of {MAX_NESTING}. Flatten it."
                )
        yield block


def _read_document(
    blocks: Iterator[TextBlock],
    report: FileReport,
    syntax: rdf.RdfFormat,
    complaint: str,
    watched: Callable[[Iterable[rdf.Quad], Callable[[str], str]], Iterator[rdf.Quad]] | None = None,
) -> TripleBatches:
    """For a syntax whose statements can span lines."""
    start = list(islice(blocks, 2))  # The first block may be as short as a line.
    source = _DocumentStream(start, blocks)
    parsed = rdf.parse(source, syntax, base_iri=_BASE, lenient=True)  # type: ignore[arg-type]
    quads = watched(parsed, source.blank_name) if watched else parsed
    try:
        while (statements := _Statements(islice(quads, _BATCH_STATEMENTS), source.blank_name)).count:
            statements.names = [_without_base(names, report) for names in statements.names]
            yield statements.rows(report)
    except SyntaxError as error:
        if "remote context" in error.msg:
            raise InputError(
                f"{report.path} has a remote @context, which kgtrain never fetches. Put the context into the file."
            ) from None
        line, problem = start[0].line + (error.lineno or 1) - 1, error.msg.partition(": ")[2] or error.msg
        raise InputError(
            f"{report.path}, line {line}: this is {complaint} ({problem:.200}). Mend the line, or the one before it."
        ) from None
    except MemoryError:
        raise InputError(f"{report.path}: a literal is longer than the limit of 16 MiB, or is never closed.") from None


def _without_base(names: pa.LargeStringArray, report: FileReport) -> pa.LargeStringArray:
    if len(broken := names.filter(pc.match_substring_regex(names, r"[\r\n<]"))):
        raise InputError(f"{report.path}: the IRI {broken[0].as_py()!r:.80} lacks its closing `>`. Mend it.")
    if not pc.any(pc.starts_with(names, "kgtrain://")).as_py():
        return names
    encoded = names.dictionary_encode()
    return names_array(list(map(_relative, encoded.dictionary.to_pylist()))).take(encoded.indices)


def _relative(iri: str) -> str:
    if iri.startswith(_BASE):
        return iri.removeprefix(_BASE) or "<>"  # the document itself
    if iri.startswith(_ROOT):
        depth = iri.count(_FOLDER)
        return ("../" * (_DEPTH - depth) if depth else "/") + iri.removeprefix(_ROOT + _FOLDER * depth)
    return iri.removeprefix("kgtrain:") if iri.startswith("kgtrain://") else iri
