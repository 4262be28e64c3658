"""Reading Turtle, and TriG, which is Turtle with named graphs."""

import hashlib
import io
import re
from collections.abc import Iterator
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc
import pyoxigraph as rdf

from kgtrain.data.formats.rdf_terms import Statements
from kgtrain.data.formats.rows import Batches, FileReport
from kgtrain.data.formats.text import TextBlock
from kgtrain.errors import InputError

_BATCH_STATEMENTS = 2**14
# The parser needs a base for relative IRIs. It is taken off again, so that no name depends on where the file lies.
_BASE = "kgtrain:/"
# What the parser makes up, at random, for a blank node without a label.
_MADE_UP = "[0-9a-f]{24,32}"


class _Source(io.RawIOBase):
    """The text as the parser reads it, and the names of its blank nodes."""

    def __init__(self, start: list[TextBlock], blocks: Iterator[TextBlock]) -> None:
        self._blocks, self._rest = chain(start, blocks), io.BytesIO()
        self._labels: set[str] = set()  # of the file's own, those that look made up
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


def read_turtle(blocks: Iterator[TextBlock], report: FileReport) -> Batches:
    report.detected["format"] = "turtle"
    start = list(islice(blocks, 2))  # The first block may be as short as a line.
    source = _Source(start, blocks)
    quads = rdf.parse(source, rdf.RdfFormat.TRIG, base_iri=_BASE, lenient=True)  # type: ignore[arg-type]
    try:
        while (statements := Statements(islice(quads, _BATCH_STATEMENTS), source.blank_name)).count:
            statements.names = [_without_base(names, report) for names in statements.names]
            yield statements.rows(report)
    except SyntaxError as error:
        line, problem = start[0].line + (error.lineno or 1) - 1, error.msg.partition(": ")[2] or error.msg
        raise InputError(
            f"{report.path}, line {line}: this is neither an N-Triples statement nor "
            f"Turtle ({problem:.200}). Mend the line, or the one before it."
        ) from None
    except MemoryError:
        raise InputError(f"{report.path}: a literal is longer than the limit of 16 MiB, or is never closed.") from None


def _without_base(names: pa.LargeStringArray, report: FileReport) -> pa.LargeStringArray:
    if len(broken := names.filter(pc.match_substring_regex(names, r"[\r\n<]"))):
        raise InputError(f"{report.path}: the IRI {broken[0].as_py()!r:.80} lacks its closing `>`. Mend it.")
    if not pc.any(pc.starts_with(names, _BASE)).as_py():
        return names
    # `<>` is the document itself.
    return pc.replace_substring_regex(pc.replace_substring_regex(names, f"^{_BASE}$", "<>"), f"^{_BASE}", "")
