"""Triples of integer ids, with the files that give those their names, as DGL-KE lays them out."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.graph import HEAD, RELATION, TAIL, find_ids, names_array, pieces
from kgtrain.data.readers.lists import read_lines
from kgtrain.errors import InputError


def _as_ids(texts: pa.LargeStringArray, count: int) -> np.ndarray:
    """(n,) each text as an id below `count`, or -1."""
    is_number = pc.match_substring_regex(texts, r"^(0|[1-9][0-9]{0,9})$")
    ids = pc.if_else(is_number, texts, "-1").cast(pa.int64()).to_numpy()
    return np.where(ids < count, ids, -1)


def _in_id_order(ids: list[str], names: list[str]) -> pa.LargeStringArray | None:
    numbers = _as_ids(names_array(ids), len(ids))
    order = np.argsort(numbers)
    return names_array(names).take(order) if np.array_equal(numbers[order], np.arange(len(ids))) else None


def read_map(path: Path, encoding: str | None = None) -> pa.LargeStringArray:
    """The names by id. A line is an id and a name in either order, or a name alone. A count may stand first."""
    lines = [line for _, line in read_lines(path, encoding)]
    lines = lines[1:] if lines[:1] == [str(len(lines) - 1)] and not lines[-1].isdecimal() else lines
    if not lines:
        raise InputError(f"{path} is empty. A map has an id and a name on each line.")
    readings = []
    for mark in (mark for mark in "\t,;| " if mark in lines[-1]):
        firsts, lasts = [line.partition(mark) for line in lines], [line.rpartition(mark) for line in lines]
        id_first = [parts[0].strip() for parts in firsts], [parts[2].strip() for parts in firsts]
        id_last = [parts[2].strip() for parts in lasts], [parts[0].strip() for parts in lasts]
        # Where the names are numbers too, the ids are the column that counts the lines.
        for ids, names in sorted((id_first, id_last), key=lambda pair: pair[0] != list(map(str, range(len(lines))))):
            if (ordered := _in_id_order(ids, names)) is not None:
                readings.append(ordered)
        if readings:
            break
        if mark == "\t":
            raise InputError(f"{path}: neither column holds each id from 0 to {len(lines) - 1} once. Mend the map.")
    result = readings[0] if readings else names_array(lines)
    if len(distinct := pc.value_counts(result)) < len(result):
        repeated = distinct.field("values").filter(pc.greater(distinct.field("counts"), 1))[0].as_py()
        raise InputError(f"{path}: {repeated!r} has more than one id. Make the names distinct.")
    return result


def translate(
    splits: dict[str, np.ndarray],
    found: tuple[pa.LargeStringArray, pa.LargeStringArray],
    paths: tuple[Path, Path],
    maps: tuple[pa.LargeStringArray, pa.LargeStringArray],
    are_ids: bool | None,
) -> None:
    """Renumber in place. Each pair is of entities and relations: as `found` in the triples, and as in the maps."""
    by_id = [_as_ids(texts, len(names)) for texts, names in zip(found, maps, strict=True)]
    by_name = [find_ids(texts, names) for texts, names in zip(found, maps, strict=True)]
    if are_ids is None:
        id_share, name_share = (np.mean(np.concatenate(reading) >= 0) for reading in (by_id, by_name))
        if id_share == name_share == 1 and not all(map(np.array_equal, by_id, by_name)):
            raise InputError(
                f"the triples could hold the ids or the names of {paths[0]}. Set data.ids to true or false."
            )
        are_ids = bool(id_share >= name_share)
    entities, relations = by_id if are_ids else by_name
    for ids, texts, path, names in zip((entities, relations), found, paths, maps, strict=True):
        if (ids < 0).any():
            expected = f"an id from 0 to {len(names) - 1} of" if are_ids else "a name in"
            raise InputError(
                f"the triples hold {texts[int(np.argmin(ids))].as_py()!r}, which is not {expected} {path}. "
                "Check data.columns, data.ids and that the map belongs to these triples."
            )
    for piece in (piece for triples in splits.values() for piece in pieces(triples)):
        for column, ids in ((HEAD, entities), (RELATION, relations), (TAIL, entities)):
            piece[:, column] = ids[piece[:, column]]


def are_all_ids(texts: pa.LargeStringArray) -> bool:
    return bool((_as_ids(texts, 2**31) >= 0).all())
