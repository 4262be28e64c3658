"""The types and labels of entities, from their names, a file of types or a node table."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import SAMPLE, DataConfig
from kgtrain.console import counted, log
from kgtrain.data.downloads import data_set_folder
from kgtrain.data.formats.layouts import TYPE_MARK, typed_names
from kgtrain.data.formats.lists import read_pairs
from kgtrain.data.formats.nodes import NodeTable, read_nodes
from kgtrain.data.formats.report import note_reading
from kgtrain.data.formats.table import repeated
from kgtrain.errors import InputError
from kgtrain.kg.graph import EntityTypes, find_ids, names_array


class EntityDetails(NamedTuple):
    types: EntityTypes | None = None
    labels: pa.LargeStringArray | None = None  # (entities,) empty where an entity has none


def _node_table(config: DataConfig) -> NodeTable:
    assert config.nodes
    return read_nodes(data_set_folder(SAMPLE) / "nodes.tsv" if config.nodes == SAMPLE else Path(config.nodes), config)


def listed_details(
    entities: pa.LargeStringArray, config: DataConfig
) -> tuple[pa.LargeStringArray | None, pa.LargeStringArray | None]:
    """Each entity's type and label as far as the settings give them, and blank where they do not."""
    types = labels = None
    if config.nodes:
        table = _node_table(config)
        entity_of_row, rows = _rows_of(table, entities)
        note_reading([table.report])
        types, labels = (
            None if values is None else _column(table, values, what, entity_of_row, rows)
            for what, values in (("type", table.types), ("label", table.labels))
        )
    if given := _types_of_settings(entities, config):
        types = pc.if_else(given[1], "", given[0])
    return types, labels


def types_in_names(entities: pa.LargeStringArray) -> pa.LargeStringArray | None:
    """The type in each name, or None unless all are named `type::id`."""
    prefixes, has_none = _prefixes(entities, TYPE_MARK)
    return None if has_none.true_count else prefixes


def describe_entities(entities: pa.LargeStringArray, config: DataConfig) -> EntityDetails:
    """data.type_separator and data.types win over the types of data.nodes."""
    types = _given_types(entities, config)
    if not config.nodes:
        if config.node_columns:
            raise InputError("data.node_columns describes a node table, and there is none. Set data.nodes.")
        return EntityDetails(types)
    table = _node_table(config)
    entity_of_row, rows = _rows_of(table, entities)
    if not (entity_of_row >= 0).any():
        raise InputError(
            f"no id in {config.nodes} is that of an entity: it has {table.ids[0].as_py()!r:.60}, and the triples have "
            f"{entities[0].as_py()!r:.60}. Set data.node_columns to its id, label and type columns."
        )
    table.report.count("entities without a row", int((rows < 0).sum()))
    note_reading([table.report])

    if types is None and table.types is not None:
        of_each = _completed_from_names(_column(table, table.types, "type", entity_of_row, rows), entities)
        remedy = " Add them, set data.type_separator, or leave the types out, as in data.node_columns=id,name,_"
        _check_all_typed(entities, pc.equal(of_each, ""), f"no type in {config.nodes} (data.nodes)", remedy)
        types = EntityTypes.of(of_each)
    labels = None if table.labels is None else _column(table, table.labels, "label", entity_of_row, rows)
    return EntityDetails(types, labels)


def _rows_of(table: NodeTable, entities: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
    """(rows,) the entity of each row, and (entities,) the row that counts for each entity. Both have -1 for none."""
    entity_of_row, rows = _entity_of_each_row(table, entities), np.full(len(entities), -1)
    rows[entity_of_row[entity_of_row >= 0]] = np.flatnonzero(entity_of_row >= 0)
    table.report.count("rows ignored, as no triple has their id", int((entity_of_row < 0).sum()))
    return entity_of_row, rows


def _column(
    table: NodeTable, values: pa.LargeStringArray, what: str, entity_of_row: np.ndarray, rows: np.ndarray
) -> pa.LargeStringArray:
    _check_agreement(table, values, what, entity_of_row, rows)
    return values.take(pa.array(rows, mask=rows < 0)).fill_null("")


def _entity_of_each_row(table: NodeTable, entities: pa.LargeStringArray) -> np.ndarray:
    """(rows,) with -1 for none. Where ids count in each type, an entity is named `type::id`."""
    entity_of_row = find_ids(table.ids, entities)
    types = repeated(table.id_space, len(entity_of_row)) if table.id_space else table.types
    if types is not None and len(unknown := np.flatnonzero(entity_of_row < 0)):
        entity_of_row[unknown] = find_ids(typed_names(types.take(unknown), table.ids.take(unknown)), entities)
    return entity_of_row


def _completed_from_names(types: pa.LargeStringArray, entities: pa.LargeStringArray) -> pa.LargeStringArray:
    """Hetionet's table lacks some entities. Where every listed one is named `type::id`, the others' names tell."""
    is_missing = pc.equal(types, "")
    if not 0 < is_missing.true_count < len(entities):
        return types
    prefixes = types_in_names(entities)
    if prefixes is None or not pc.all(pc.or_(is_missing, pc.equal(prefixes, types))).as_py():
        return types
    log.info(
        "The node table has no type for %s. They get the type before %s in their names, as all the others have.",
        *(counted(is_missing.true_count, "entity", "entities"), TYPE_MARK),
    )
    return prefixes


def _prefixes(entities: pa.LargeStringArray, separator: str) -> tuple[pa.LargeStringArray, pa.BooleanArray]:
    """What stands before the separator in each name, and whether the name lacks it."""
    parts = pc.split_pattern(entities, separator, max_splits=1)
    return pc.list_element(parts, 0), pc.less(pc.list_value_length(parts), 2)


def _check_agreement(
    table: NodeTable, values: pa.LargeStringArray, what: str, entity_of_row: np.ndarray, rows: np.ndarray
) -> None:
    """`rows` has the row that counts for each entity. Its other rows must say the same."""
    others = np.flatnonzero((entity_of_row >= 0) & (rows[entity_of_row] != np.arange(len(entity_of_row))))
    repeats, chosen = values.take(others), values.take(rows[entity_of_row[others]])
    if (first := pc.index(pc.not_equal(repeats, chosen), True).as_py()) >= 0:
        raise InputError(
            f"{table.report.path}: {table.ids[others[first]].as_py()!r:.60} has rows with the {what}s "
            f"{repeats[first].as_py()!r:.60} and {chosen[first].as_py()!r:.60}. Keep one, or check data.node_columns."
        )


def _types_of_settings(
    entities: pa.LargeStringArray, config: DataConfig
) -> tuple[pa.LargeStringArray, pa.Array | np.ndarray, str] | None:
    """By data.type_separator or data.types: each entity's type, whether it has none, and what it then lacks."""
    if config.type_separator:
        types, is_missing = _prefixes(entities, config.type_separator)
        lack = f"no {config.type_separator!r} in their names (data.type_separator)"
    elif config.types:
        pairs = read_pairs(Path(config.types), "type", config.encoding)
        positions = find_ids(entities, names_array(list(pairs)))
        types, is_missing = names_array([*pairs.values(), ""]).take(positions % (len(pairs) + 1)), positions < 0
        lack = f"no line in {config.types} (data.types)"
    else:
        return None
    return types, is_missing, lack


def _given_types(entities: pa.LargeStringArray, config: DataConfig) -> EntityTypes | None:
    if not (given := _types_of_settings(entities, config)):
        return None
    types, is_missing, lack = given
    _check_all_typed(entities, is_missing, lack)
    return EntityTypes.of(types)


def _check_all_typed(entities: pa.LargeStringArray, is_missing: pa.Array, lack: str, remedy: str = "") -> None:
    if len(missing := entities.filter(is_missing)):
        examples = ", ".join(map(repr, missing[:3].to_pylist()))
        raise InputError(
            f"{len(missing):,} of the entities have {lack}, such as {examples}. Each needs a type.{remedy}"
        )
