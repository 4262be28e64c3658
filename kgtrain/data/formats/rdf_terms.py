"""From the statements that pyoxigraph parses to names, for every RDF format."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import pyoxigraph as rdf

from kgtrain.data.formats.rows import FileReport, NamedRows
from kgtrain.data.formats.text import TextBlock, count_lines
from kgtrain.errors import InputError
from kgtrain.kg.graph import names_array

MAX_NESTING = 100
NOT_IN_IRI = r"[ \t\r\n<]|^$"


class Statements:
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

    def rows(self, report: FileReport) -> NamedRows:
        for what, count in self.skipped.items():
            report.count(what, count)
        return NamedRows(*self.names)


def check_nesting(blocks: Iterable[TextBlock], report: FileReport) -> Iterator[TextBlock]:
    """The parser recurses into triples within triples, and would overflow its stack."""
    depth = 0
    for block in blocks:
        for bracket in re.finditer(rb"<<\(|\)>>", block.data) if depth or b"<<(" in block.data else ():
            depth = depth + 1 if bracket[0] == b"<<(" else max(0, depth - 1)
            if depth > MAX_NESTING:
                raise InputError(
                    f"{report.path}, line {block.line + count_lines(block.data[: bracket.start()])}: triples are "
                    f"nested deeper than the limit of {MAX_NESTING}. Remove the statement."
                )
        yield block
