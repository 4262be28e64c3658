"""Triples of integer ids, with the files that map those ids to names, as DGL-KE and OpenKE lay them out."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from kgtrain.config.schema import DataConfig
from kgtrain.console import log
from kgtrain.data.dglke_names import COUNTED_MAPS
from kgtrain.data.formats.lists import IdMap, are_all_ids, read_id_map, read_lines
from kgtrain.data.numbering import Inputs, Numbered, read_numbered
from kgtrain.data.sources import MapFiles
from kgtrain.errors import InputError
from kgtrain.kg.graph import HEAD, RELATION, TAIL, find_ids, pieces

_COLUMNS = (HEAD, TAIL), (RELATION,)  # that hold entities, and relations


def read_in_fitting_order(inputs: Inputs, config: DataConfig, maps: MapFiles | None) -> Numbered:
    """Beside DGL-KE's counted maps, ids are head, tail, relation, unless only head, relation, tail fits the maps."""
    entity_map, relation_map = maps or (None, None)
    is_counted = entity_map is not None and entity_map.name == COUNTED_MAPS[0]
    if not (is_counted and relation_map) or config.columns or not _starts_with_ids(inputs, config):
        return read_numbered(inputs, config)
    numbered = read_numbered(inputs, config.model_copy(update={"columns": ("htr",)}))
    if config.ids is False or not all(map(are_all_ids, numbered.names)):
        return numbered
    relations = read_id_map(Path(config.relations or relation_map), config.encoding)
    if (relations.positions(numbered.names[1]) >= 0).all():
        return numbered
    other = read_numbered(inputs, config.model_copy(update={"columns": ("hrt",)}))
    return other if (relations.positions(other.names[1]) >= 0).all() else numbered


def _starts_with_ids(inputs: Inputs, config: DataConfig) -> bool:
    first_line = next(read_lines(Path(str(inputs["train"][0])), config.encoding), (0, "?"))[1]
    return all(field.isdecimal() for field in first_line.split())


def apply_maps(
    splits: dict[str, np.ndarray], found: tuple[pa.Array, pa.Array], found_maps: MapFiles | None, config: DataConfig
) -> tuple[pa.Array, pa.Array] | None:
    """Renumber the triples in place, and give the maps' names. Maps that no setting names apply only to ids."""
    named = {kind: Path(path) for kind, path in enumerate((config.entities, config.relations)) if path}
    unnamed = {kind: path for kind, path in enumerate(found_maps or ()) if path and kind not in named}
    if unnamed and (config.ids is False or not all(are_all_ids(found[kind]) for kind in unnamed)):
        log.info("Ignored %s, since the triples hold names.", _listed(unnamed))
        unnamed = {}
    if not (paths := dict(sorted((named | unnamed).items()))):
        if config.ids:
            raise InputError("data.ids needs triples of whole numbers, and the map data.entities or data.relations.")
        return None
    maps = {kind: (path, read_id_map(path, config.encoding)) for kind, path in paths.items()}
    _renumber(splits, found, maps, config.ids)
    log.info("Names and ids are those of %s.", _listed(paths))
    entities, relations = (maps[kind][1].names if kind in maps else texts for kind, texts in enumerate(found))
    return entities, relations


def _listed(paths: dict[int, Path]) -> str:
    return " and ".join(path.name for path in paths.values())


def _renumber(
    splits: dict[str, np.ndarray],
    found: tuple[pa.Array, pa.Array],
    maps: dict[int, tuple[Path, IdMap]],
    are_ids: bool | None,
) -> None:
    """`found` has the texts in the triples. Like `maps`, it has the entities at 0 and the relations at 1."""
    by_id = [id_map.positions(found[kind]) for kind, (_, id_map) in maps.items()]
    by_name = [find_ids(found[kind], id_map.names) for kind, (_, id_map) in maps.items()]
    if are_ids is None:
        id_share, name_share = (np.mean(np.concatenate(reading) >= 0) for reading in (by_id, by_name))
        if id_share == name_share == 1 and not all(map(np.array_equal, by_id, by_name)):
            path = maps[min(maps)][0]
            raise InputError(f"the triples could hold the ids or the names of {path}. Set data.ids to true or false.")
        are_ids = bool(id_share >= name_share)
    for ids, (kind, (path, id_map)) in zip(by_id if are_ids else by_name, maps.items(), strict=True):
        if (ids < 0).any():
            expected = f"an id from {id_map.ids[0]} to {id_map.ids[-1]} of" if are_ids else "a name in"
            raise InputError(
                f"the triples hold {found[kind][int(np.argmin(ids))].as_py()!r}, which is not {expected} {path}. "
                "Check data.columns, data.ids and that the map belongs to these triples."
            )
        for piece in (piece for triples in splits.values() for piece in pieces(triples)):
            for column in _COLUMNS[kind]:
                piece[:, column] = ids[piece[:, column]]
