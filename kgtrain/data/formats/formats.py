"""From a text file to the reader of its format. The content decides, not the file's name."""

import re
from collections.abc import Iterator
from io import BufferedReader
from itertools import chain
from typing import NamedTuple

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.delimited import delimited_pieces
from kgtrain.data.formats.json_lines import is_json, json_pieces
from kgtrain.data.formats.pieces import Chooser, Pieces
from kgtrain.data.formats.rows import FileReport
from kgtrain.data.formats.text import TextBlock, TextFile, first_statement, from_line
from kgtrain.errors import InputError

# By its first line, each format that is not read, with a way to convert it.
_UNREAD = {
    r"format-version: |\[(Term|Typedef)\]$": "an OBO ontology (.obo). Convert it to Turtle, as with `robot convert`",
    r"(Prefix|Ontology)\(.*<": "OWL in functional syntax. Convert it to Turtle, as with `robot convert`",
    r"<\?xml\s|<(rdf:RDF|graphml|gexf)(\s+xmlns|>?$)": (
        "XML, such as RDF/XML, OWL, GraphML or GEXF. Convert it to Turtle, or export its edges as CSV"
    ),
    r"(?i)<!doctype html|<html[ >]": "a web page. Download the raw file instead",
    r"version https://git-lfs\.": "a pointer of Git LFS. Fetch the file itself with `git lfs pull`",
    r"graph\s*\[$": "GML. Export its edges as CSV",
    r"%%MatrixMarket ": "a Matrix Market file. Export its edges as CSV",
}


class Text(NamedTuple):
    first: TextBlock
    rest: Iterator[TextBlock]

    @property
    def blocks(self) -> Iterator[TextBlock]:
        return chain([self.first], self.rest)


def open_text(stream: BufferedReader, config: DataConfig, report: FileReport) -> Text | None:
    """None for an empty file."""
    file = TextFile(report.path, stream, config.encoding)
    report.detected |= {"encoding": file.encoding, "compression": file.compression}
    report.count("lines skipped by data.skip", config.skip)
    blocks = (block for whole in file.blocks() if (block := from_line(whole, config.skip + 1)).data)
    first = next(blocks, None)
    return Text(first, blocks) if first else None


def text_pieces(text: Text, config: DataConfig, report: FileReport, chooser: Chooser) -> Pieces:
    if config.delimiter is None:
        line = first_statement(text.first)
        if is_json(line):
            return json_pieces(text.blocks, report, chooser)
        for pattern, description in _UNREAD.items():
            if re.match(pattern, line) and line.count("\t") < 2:
                raise InputError(f"{report.path} is in a format that kgtrain does not read: {description}.")
    return delimited_pieces(text.blocks, config, report, chooser)
