"""Reading a text for each entity: from lines, from a node table's column, or from RDF's labels and comments."""

import re
from collections.abc import Sequence
from pathlib import Path

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.fields import PADDING
from kgtrain.data.formats.layouts import TYPE_MARK, normalized
from kgtrain.data.formats.lists import read_lines, read_pairs
from kgtrain.data.formats.nodes import descriptions_in, read_nodes
from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.table_readers import TextStart, open_file
from kgtrain.data.formats.text import first_statement
from kgtrain.data.formats.triples import rdf_syntax
from kgtrain.errors import InputError

_HEADER_WORDS = "description", "text", "definition", "label", "name"
# A name, its text, and its type if the file gives one.
Description = tuple[str, str, str | None]


def read_descriptions(path: Path, config: DataConfig) -> list[Description]:
    """Those that are not blank. A label comes first in its entity's text, and a colon follows it."""
    report, reading = FileReport(path), DataConfig(encoding=config.encoding)
    found: list[Description]
    with open_file(report, reading) as file:
        line = first_statement(file.first) if isinstance(file, TextStart) else ""
        if isinstance(file, TextStart) and (syntax := rdf_syntax(file, report, reading)):
            from kgtrain.data.formats import rdf

            found = [
                (name, _joined(parts), None) for name, parts in rdf.read_texts(file.blocks, report, syntax).items()
            ]
        elif not isinstance(file, TextStart) or line.startswith("{") or _is_header(line):
            found = _from_node_table(path, config)
        else:
            found = [(name, text, None) for name, text in _from_lines(path, "\t" in line, config.encoding).items()]
            found = found[1:] if found and normalized(found[0][1]) in _HEADER_WORDS else found
    if not (found := [each for each in found if each[1].strip()]):
        raise InputError(f"{path} has no text (data.text). A line has an entity, a tab and its description.")
    return found


def _joined(parts: Sequence[str | None]) -> str:
    return ": ".join(filter(None, parts))


def _is_header(line: str) -> bool:
    fields = re.split("[\t,;|]", line)
    return len(fields) > 2 and bool(descriptions_in(fields)) and all(len(field.split()) <= 3 for field in fields)


def _from_node_table(path: Path, config: DataConfig) -> list[Description]:
    is_the_runs = config.nodes and Path(config.nodes).resolve() == path.resolve()
    table = read_nodes(path, config if is_the_runs else DataConfig(encoding=config.encoding), needs_descriptions=True)
    names = [f"{table.id_space}{TYPE_MARK}{name}" if table.id_space else name for name in table.ids.to_pylist()]
    labels, texts, types = (
        [None] * len(names) if column is None else column.to_pylist()
        for column in (table.labels, table.descriptions, table.types)
    )
    return [(name, _joined(parts), kind) for name, kind, *parts in zip(names, types, labels, texts, strict=True)]


def _from_lines(path: Path, has_tabs: bool, encoding: str | None) -> dict[str, str]:
    """All after the first tab is the text, and a name may have none."""
    if not has_tabs:
        return read_pairs(path, "description", encoding)
    texts: dict[str, str] = {}
    for number, line in read_lines(path, encoding):
        name, _, text = (part.strip(PADDING) for part in line.partition("\t"))
        if text and texts.setdefault(name, text) != text:
            raise InputError(f"{path}, line {number}: {name!r} has another description above. Keep one.")
    return texts
