"""Triples of integer ids, with the files that map those ids to names, as DGL-KE and OpenKE lay them out."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from kgtrain.config.schema import DataConfig
from kgtrain.console import log
from kgtrain.data.dglke_names import COUNTED_MAPS
from kgtrain.data.formats.lists import IdMap, are_all_ids, read_id_map, read_lines
from kgtrain.data.numbering import Inputs, Numbered, read_numbered
from kgtrain.errors import InputError
from kgtrain.kg.graph import HEAD, RELATION, TAIL, find_ids, pieces

_Maps = tuple[Path, Path] | None  # of entities and of relations


def read_in_fitting_order(inputs: Inputs, config: DataConfig, maps: _Maps) -> Numbered:
    """Beside DGL-KE's counted maps, ids are head, tail, relation, unless only head, relation, tail fits the maps."""
    if not maps or maps[0].name != COUNTED_MAPS[0] or config.columns or not _starts_with_ids(inputs, config):
        return read_numbered(inputs, config)
    numbered = read_numbered(inputs, config.model_copy(update={"columns": ("htr",)}))
    if config.ids is False or not all(map(are_all_ids, numbered.names)):
        return numbered
    relations = read_id_map(Path(config.relations or maps[1]), config.encoding)
    if (relations.positions(numbered.names[1]) >= 0).all():
        return numbered
    other = read_numbered(inputs, config.model_copy(update={"columns": ("hrt",)}))
    return other if (relations.positions(other.names[1]) >= 0).all() else numbered


def _starts_with_ids(inputs: Inputs, config: DataConfig) -> bool:
    first_line = next(read_lines(Path(str(inputs["train"][0])), config.encoding), (0, "?"))[1]
    return all(field.isdecimal() for field in first_line.split())


def apply_maps(
    splits: dict[str, np.ndarray], found: tuple[pa.Array, pa.Array], found_maps: _Maps, config: DataConfig
) -> tuple[pa.Array, pa.Array] | None:
    """Renumber the triples in place, and give the maps' names. Maps that no setting names apply only to ids."""
    if config.entities and config.relations:
        paths = Path(config.entities), Path(config.relations)
    elif found_maps and config.ids is not False and all(map(are_all_ids, found[::-1])):
        paths = found_maps
    elif config.ids:
        raise InputError("data.ids needs triples of whole numbers, and the maps data.entities and data.relations.")
    else:
        if found_maps:
            log.info("Ignored %s and %s, since the triples hold names.", *(path.name for path in found_maps))
        return None
    maps = read_id_map(paths[0], config.encoding), read_id_map(paths[1], config.encoding)
    _renumber(splits, found, paths, maps, config.ids)
    log.info("Names and ids are those of %s and %s.", *(path.name for path in paths))
    return maps[0].names, maps[1].names


def _renumber(
    splits: dict[str, np.ndarray],
    found: tuple[pa.LargeStringArray, pa.LargeStringArray],
    paths: tuple[Path, Path],
    maps: tuple[IdMap, IdMap],
    are_ids: bool | None,
) -> None:
    """Each pair is for entities and for relations. `found` has the texts that stand in the triples."""
    by_id = [id_map.positions(texts) for texts, id_map in zip(found, maps, strict=True)]
    by_name = [find_ids(texts, id_map.names) for texts, id_map in zip(found, maps, strict=True)]
    if are_ids is None:
        id_share, name_share = (np.mean(np.concatenate(reading) >= 0) for reading in (by_id, by_name))
        if id_share == name_share == 1 and not all(map(np.array_equal, by_id, by_name)):
            raise InputError(
                f"the triples could hold the ids or the names of {paths[0]}. Set data.ids to true or false."
            )
        are_ids = bool(id_share >= name_share)
    entities, relations = by_id if are_ids else by_name
    for ids, texts, path, id_map in zip((entities, relations), found, paths, maps, strict=True):
        if (ids < 0).any():
            expected = f"an id from {id_map.ids[0]} to {id_map.ids[-1]} of" if are_ids else "a name in"
            raise InputError(
                f"the triples hold {texts[int(np.argmin(ids))].as_py()!r}, which is not {expected} {path}. "
                "Check data.columns, data.ids and that the map belongs to these triples."
            )
    for piece in (piece for triples in splits.values() for piece in pieces(triples)):
        for column, ids in ((HEAD, entities), (RELATION, relations), (TAIL, entities)):
            piece[:, column] = ids[piece[:, column]]
