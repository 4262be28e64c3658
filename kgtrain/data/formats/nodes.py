"""Reading a table of entities: an id, and any of a label and a type."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.layouts import NODE_LAYOUTS, PLAIN, id_space, matches, normalized
from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.table import ColumnBatch, ColumnSelection, TableHeader
from kgtrain.data.formats.table_readers import open_file, read_table_file
from kgtrain.errors import InputError
from kgtrain.kg.graph import names_array

_ROLES = ("id", "label", "type")
# For each role, groups of names. An earlier group wins, and two names of one group are a tie.
_WELL_KNOWN = {
    "id": (("id",), ("nodeid", "entityid", "identifier", "curie"), ("node", "entity", "iri", "uri")),
    "label": (("name", "label", "nodename", "nodelabel", "entityname", "entitylabel", "displayname"), ("title",)),
    "type": (("type", "kind", "category", "nodetype", "entitytype"), ("class",)),
}
# Grouped likewise. Neo4j writes `description:string`.
_DESCRIPTIONS = ("description", "descriptionstring"), ("text", "definition", "abstract", "summary", "gloss", "comment")
# How each layout lists several types, of which the first counts.
_TYPE_SEPARATORS = {"kgx": "|", "neo4j": ";"}
_REMEDY = "Set data.node_columns to the id, the label and the type, with _ for none, as in data.node_columns=1,2,_"


class NodeTable(NamedTuple):
    ids: pa.LargeStringArray
    labels: pa.LargeStringArray | None
    types: pa.LargeStringArray | None
    id_space: str | None
    report: FileReport
    descriptions: pa.LargeStringArray | None


def read_nodes(path: Path, config: DataConfig, *, needs_descriptions: bool = False) -> NodeTable:
    report = FileReport(path)
    chooser = _NodeChooser(config.node_columns, report, needs_descriptions)
    # The other settings describe the files of triples. A description with a line end is in quotes, in a TSV too.
    config = DataConfig(encoding=config.encoding, quoting=needs_descriptions or None)
    with open_file(report, config) as file:
        parts = [chooser.texts(batch) for batch in read_table_file(file, config, report, chooser)]
    if not any(len(part["id"]) for part in parts):
        key, wanted = ("data.text", "a description") if needs_descriptions else ("data.nodes", "a label or a type")
        raise InputError(f"{path} has no rows ({key}). Each should have an id, and {wanted}.")

    def column(role: str) -> pa.LargeStringArray | None:
        if role not in chooser.columns:
            return None
        # In JSON Lines, the first lines may all lack a key.
        arrays = (part[role] if role in part else names_array([""] * len(part["id"])) for part in parts)
        return pa.concat_arrays(list(arrays))

    return NodeTable(column("id"), column("label"), column("type"), chooser.id_space, report, column("description"))


def descriptions_in(names: Sequence[str]) -> list[int]:
    """The columns of a header that could hold descriptions."""
    return _first_named(names, _DESCRIPTIONS)


def _first_named(names: Sequence[str], groups: Sequence[Sequence[str]]) -> list[int]:
    """The columns whose names are in the first group that has any."""
    by_group = ([column for column, name in enumerate(names) if normalized(name) in group] for group in groups)
    return next(filter(None, by_group), [])


def columns_by_role(names: Sequence[str]) -> dict[str, list[int]]:
    """The columns of a header that could hold the id, the label and the type."""
    keys = list(map(normalized, names))
    found = {role: _first_named(names, groups) for role, groups in _WELL_KNOWN.items()}
    if not found["id"] and "name" in keys:  # The names are those of the triples, as in kgtrain's exports.
        found["id"] = [keys.index("name")]
        found["label"].remove(keys.index("name"))
    return found


class _NodeChooser:
    least_fields = 2
    keeps_others = False
    may_have_bare_header = True  # as Dataverse serves PrimeKG's

    def __init__(self, given: Sequence[str], report: FileReport, needs_descriptions: bool) -> None:
        self._needs_descriptions = needs_descriptions
        if len(given) > len(_ROLES) or given[:1] == ("_",):
            raise InputError(f"data.node_columns cannot be {','.join(given)}. {_REMEDY}")
        self._given = {role: name for role, name in zip(_ROLES, given, strict=False) if name not in ("_", "")}
        self.named_columns: Sequence[str] = [name for name in self._given.values() if not name.isdecimal()]
        self._report = report
        self.columns: dict[str, int] = {}
        self.id_space: str | None = None

    def known_roles(self, fields: Sequence[str]) -> int:
        if len(fields) > 1 and matches(NODE_LAYOUTS, fields):
            return 3
        return sum(map(bool, columns_by_role(fields).values())) + (
            self._needs_descriptions and bool(descriptions_in(fields))
        )

    def choose(self, header: TableHeader) -> ColumnSelection:
        match = next(iter(matches(NODE_LAYOUTS, header.names)), None)
        if self._given:
            self.columns = {role: header.find(name, "data.node_columns") for role, name in self._given.items()}
        elif match:
            self.columns = match.columns
        else:
            found = columns_by_role(header.names)
            if not found["id"] or any(len(columns) > 1 for columns in found.values()):
                raise InputError(f"{header.where}: {header.described}, so what each column holds is unclear. {_REMEDY}")
            self.columns = {role: columns[0] for role, columns in found.items() if columns}
        # The labels serve as texts, unless a further column might hold better ones.
        has_only_labels = "label" in self.columns and set(header.used) <= set(self.columns.values())
        if self._needs_descriptions and not has_only_labels:
            if len(found_texts := descriptions_in(header.names)) != 1:
                raise InputError(f"{header.where}: {header.described}, and data.text needs one column `description`.")
            self.columns = self.columns | {"description": found_texts[0]}
        self.id_space = id_space(header.name(self.columns["id"]))
        if len(self.columns) == 1 and not self.id_space:
            raise InputError(f"{header.where}: {header.described}, and none holds labels or types. {_REMEDY}")
        self._report.detected["layout"] = match.layout.name if match else PLAIN
        optional = {role: column for role, column in self.columns.items() if role != "id"}
        return ColumnSelection({"id": self.columns["id"]}, optional, is_given=bool(self._given))

    def texts(self, batch: ColumnBatch) -> dict[str, pa.LargeStringArray]:
        texts = {role: batch.text(column) for role, column in self.columns.items() if role != "type"}
        if "label" in texts:  # One of nothing but white space would be shown as an empty name.
            texts["label"] = pc.if_else(pc.utf8_is_space(texts["label"]), "", texts["label"])
        if "type" in self.columns:
            texts["type"] = self._first_types(batch, self.columns["type"])
        return texts

    def _first_types(self, batch: ColumnBatch, column: int) -> pa.LargeStringArray:
        values = batch.columns[column]
        if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
            batch = batch._replace(columns={column: pc.list_slice(values, 0, 1, return_fixed_size_list=True).values})
        types = batch.text(column).dictionary_encode()
        names = pc.replace_substring_regex(types.dictionary, r'^\[(?:"([^"]*)".*)?\]$', r"\1")  # a list in JSON
        if separator := _TYPE_SEPARATORS.get(self._report.detected["layout"]):
            names = pc.list_element(pc.split_pattern(names, separator, max_splits=1), 0)
        return names.take(types.indices)
