"""Reading a text for each entity: from lines, from a node table's column, or from RDF's labels and comments."""

import re
from collections.abc import Sequence
from pathlib import Path

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.fields import likeliest_delimiters, split_rows
from kgtrain.data.formats.layouts import TYPE_MARK
from kgtrain.data.formats.nodes import columns_by_role, descriptions_in, read_nodes
from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.table_readers import TextStart, open_file
from kgtrain.data.formats.text import first_statement
from kgtrain.data.formats.triples import rdf_syntax
from kgtrain.errors import InputError

_SAMPLE_CHARACTERS = 2**18
_FORM = "A line has an entity, a tab and its description."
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
        elif not isinstance(file, TextStart) or line.startswith("{") or _is_node_table(line):
            found = _from_node_table(path, config)
        else:
            texts = _from_lines(path, "".join(block.data.decode() for block in file.blocks))
            found = [(name, text, None) for name, text in texts.items()]
    if not (found := [each for each in found if each[1].strip()]):
        raise InputError(f"{path} has no text (data.text). {_FORM}")
    return found


def _joined(parts: Sequence[str | None]) -> str:
    return ": ".join(filter(None, parts))


def _is_node_table(first_line: str) -> bool:
    """With two columns, it is read as lines if the names stand first."""
    header = re.split("\t" if "\t" in first_line else "[,;|]", first_line)
    roles, texts = columns_by_role(header), descriptions_in(header)
    if len(header) <= 2:
        return texts == [0] and roles["id"] == [1]
    return bool(texts or (roles["id"] and roles["label"])) and all(len(field.split()) <= 3 for field in header)


def _from_node_table(path: Path, config: DataConfig) -> list[Description]:
    is_the_runs = config.nodes and Path(config.nodes).resolve() == path.resolve()
    table = read_nodes(path, config if is_the_runs else DataConfig(encoding=config.encoding), needs_descriptions=True)
    names = [f"{table.id_space}{TYPE_MARK}{name}" if table.id_space else name for name in table.ids.to_pylist()]
    labels, texts, types = (
        [None] * len(names) if column is None else column.to_pylist()
        for column in (table.labels, table.descriptions, table.types)
    )
    return [(name, _joined(parts), kind) for name, kind, *parts in zip(names, types, labels, texts, strict=True)]


def _from_lines(path: Path, content: str) -> dict[str, str]:
    """A name may have no text. One in quotes may hold line ends, and further columns of a TSV are part of it."""
    delimiter, texts = likeliest_delimiters(content[:_SAMPLE_CHARACTERS], 2)[0], dict[str, str]()
    rows = (row for row in split_rows(content, delimiter, quoting=True) if len(row.fields) > 1)
    for number, row in enumerate(rows):
        (name, *parts), where = row.fields, f"{path}, line {row.line}"
        if not number and _is_header(name, parts):
            continue
        if delimiter == " " or not name:
            raise InputError(f"{where}: the {'tab' if name else 'name'} is missing. {_FORM}")
        if delimiter != "\t" and len(parts) > 1:
            raise InputError(f"{where}: expected two fields. Put a text that holds {delimiter!r} in double quotes.")
        if texts.setdefault(name, text := _joined(parts)) != text:
            raise InputError(f"{where}: {name!r} has another description above. Keep one.")
    return texts


def _is_header(name: str, parts: list[str]) -> bool:
    """pandas leaves its index unnamed. An entity may be called `name`, and have that as its text."""
    names_a_text = bool(descriptions_in(parts) or columns_by_role(["id", *parts])["label"])
    return name.lower() in ("", "id") or (names_a_text and parts != [name])
