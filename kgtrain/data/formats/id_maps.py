"""Triples of integer ids, with the files that give those their names, as DGL-KE lays them out."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.formats.lists import read_lines
from kgtrain.errors import InputError
from kgtrain.kg.graph import HEAD, RELATION, TAIL, find_ids, names_array, pieces

_ID_LIMIT = 10**10


def _as_ids(texts: pa.LargeStringArray, count: int) -> np.ndarray:
    """(n,) each text as an id below `count`, or -1."""
    is_number = pc.match_substring_regex(texts, r"^(0|[1-9][0-9]{0,9})$")
    ids = pc.if_else(is_number, texts, "-1").cast(pa.int64()).to_numpy()
    return np.where(ids < count, ids, -1)


class IdMap(NamedTuple):
    ids: np.ndarray  # ascending
    names: pa.LargeStringArray

    @property
    def is_from_zero(self) -> bool:
        """And without gaps."""
        return bool(self.ids[-1] == len(self.ids) - 1)

    def positions(self, texts: pa.LargeStringArray) -> np.ndarray:
        """(n,) the position of each id, or -1."""
        ids = _as_ids(texts, self.ids[-1] + 1)
        positions = np.searchsorted(self.ids, ids)
        return np.where(self.ids[positions] == ids, positions, -1)


def _in_id_order(ids: list[str], names: list[str]) -> IdMap | None:
    numbers = _as_ids(names_array(ids), _ID_LIMIT)
    order = np.argsort(numbers)
    if numbers[order[0]] < 0 or not np.diff(numbers[order]).all():
        return None
    return IdMap(numbers[order], names_array(names).take(order))


def _readings(lines: list[str], mark: str) -> list[IdMap]:
    """With the ids first or last. Where the names are numbers too, the ids are the column that counts the lines."""
    firsts, lasts = [line.partition(mark) for line in lines], [line.rpartition(mark) for line in lines]
    id_first = [parts[0].strip() for parts in firsts], [parts[2].strip() for parts in firsts]
    id_last = [parts[2].strip() for parts in lasts], [parts[0].strip() for parts in lasts]
    pairs = sorted((id_first, id_last), key=lambda pair: pair[0] != list(map(str, range(len(lines)))))
    return [reading for ids, names in pairs if (reading := _in_id_order(ids, names))]


def _best_reading(lines: list[str], path: Path) -> IdMap:
    marks = ["\t"] if "\t" in lines[-1] else [mark for mark in ",;| " if mark in lines[-1]]
    readings = [(mark, reading) for mark in marks for reading in _readings(lines, mark)]
    if from_zero := [reading for _, reading in readings if reading.is_from_zero]:
        return from_zero[0]
    if marks != ["\t"]:  # In a list of names such as `Apollo 11` and `Apollo 13`, the numbers are no ids.
        readings = [(mark, reading) for mark, reading in readings if _repeated(reading.names) is None]
    from_one = [reading for _, reading in readings if reading.ids[0] == 1 and reading.ids[-1] == len(lines)]
    fitting = from_one or [reading for mark, reading in readings if mark != " "]
    if len(fitting) > 1 and not fitting[0].names.equals(fitting[1].names):
        raise InputError(f"{path}: either column could hold the ids. Number them from 0, without gaps.")
    if fitting:
        return fitting[0]
    if marks == ["\t"]:
        raise InputError(f"{path}: neither column holds a different whole number on each line. Mend the map.")
    return IdMap(np.arange(len(lines)), names_array(lines))


def _repeated(names: pa.LargeStringArray) -> str | None:
    distinct = pc.value_counts(names)
    repeated = distinct.field("values").filter(pc.greater(distinct.field("counts"), 1))
    return repeated[0].as_py() if len(repeated) else None


def read_id_map(path: Path, encoding: str | None = None) -> IdMap:
    """A line is an id and a name in either order, or a name alone. A count may stand first."""
    lines = [line for _, line in read_lines(path, encoding)]
    lines = lines[1:] if lines[:1] == [str(len(lines) - 1)] and not lines[-1].isdecimal() else lines
    if not lines:
        raise InputError(f"{path} is empty. A map has an id and a name on each line.")
    result = _best_reading(lines, path)
    if (repeated := _repeated(result.names)) is not None:
        raise InputError(f"{path}: {repeated!r} has more than one id. Make the names distinct.")
    return result


def read_map(path: Path, encoding: str | None = None) -> pa.LargeStringArray:
    """The names of a table's rows."""
    if not (result := read_id_map(path, encoding)).is_from_zero:
        raise InputError(f"{path}: neither column holds each id from 0 to {len(result.ids) - 1} once. Mend the map.")
    return result.names


def translate(
    splits: dict[str, np.ndarray],
    found: tuple[pa.LargeStringArray, pa.LargeStringArray],
    paths: tuple[Path, Path],
    maps: tuple[IdMap, IdMap],
    are_ids: bool | None,
) -> None:
    """Renumber in place. Each pair is of entities and relations: as `found` in the triples, and as in the maps."""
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


def are_all_ids(texts: pa.LargeStringArray) -> bool:
    return bool((_as_ids(texts, 2**31) >= 0).all())
