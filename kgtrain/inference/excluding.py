"""The entities and triples that a user hides from `predict`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.lists import read_lines, read_names
from kgtrain.data.formats.triples import Triples, read_triples
from kgtrain.data.lookup import NameLookup
from kgtrain.errors import InputError
from kgtrain.files import rereadable
from kgtrain.kg.graph import ROLES, names_array, no_triples

# A file, a table, or a list of entities' names, of triples and of `Path`s.
Exclusions: TypeAlias = Triples | Iterable[str | Sequence[str] | os.PathLike[str]]
_SAMPLE_LINES = 1000
_DELIMITERS = "\t,;| "


class Excluded(NamedTuple):
    entities: np.ndarray  # ascending ids
    triples: np.ndarray  # (n, 3)

    @classmethod
    def read(cls, source: Exclusions | None, lookup: NameLookup, config: DataConfig) -> "Excluded":
        """`config` says how the run's input was written."""
        entities, triples = [np.empty(0, np.int64)], [no_triples()]
        for ids in () if source is None else _ids(source, lookup, config):
            (entities if ids.ndim == 1 else triples).append(ids)
        return cls(np.unique(np.concatenate(entities)), np.concatenate(triples))


def _ids(source: Any, lookup: NameLookup, config: DataConfig) -> Iterator[np.ndarray]:
    """(n,) entities, and (n, 3) triples."""
    if isinstance(source, str | os.PathLike):
        with rereadable(Path(source)) as copy:
            yield _of_file(copy, lookup, config)
    elif hasattr(source, "columns"):
        if len(source.columns) == 1:
            yield lookup.listed(pa.table(source).column(0).cast(pa.large_string()).to_pylist())
        elif len(source):
            yield _triples(source, lookup, config)
    else:
        items = source.to_pylist() if isinstance(source, pa.Array | pa.ChunkedArray) else list(source)
        yield lookup.listed([item for item in items if isinstance(item, str)])
        for path in (item for item in items if isinstance(item, os.PathLike)):
            yield from _ids(path, lookup, config)
        if triples := [item for item in items if not isinstance(item, str | os.PathLike)]:
            yield _triples(triples, lookup, config)


def _triples(source: Triples, lookup: NameLookup, config: DataConfig) -> np.ndarray:
    """They come from the same system as the run's, or from kgtrain's own results. The graph's names decide."""
    readings = lookup.readings(source, config)
    misfits = [(lookup.unknown_share(columns), -len(columns[0])) for _, columns in readings]
    dialect, columns = readings[misfits.index(min(misfits))]
    plain, plain_columns = readings[-1]
    # The run may read its columns backwards.
    if plain == DataConfig() and misfits[-1] == min(misfits) and columns != plain_columns:
        if not _names_the_roles(source):
            raise InputError(
                "the triples to exclude make sense both as plain triples and as the run's input was read. "
                "Give them the header head, relation, tail."
            )
        dialect = plain
    return lookup.triples(source, dialect).ids


def _names_the_roles(source: Triples) -> bool:
    """A list of triples has their order by definition."""
    batches, report = read_triples(source, DataConfig())
    next(iter(batches), None)
    return isinstance(source, list) or {*ROLES} <= {*(report.detected.get("header") or ())}


def _of_file(path: Path, lookup: NameLookup, config: DataConfig) -> np.ndarray:
    lines = None
    with suppress(InputError):  # The reader of triples knows more formats than text, and says what is wrong.
        lines = [line for _, line in islice(read_lines(path), _SAMPLE_LINES)]
    if lines == []:
        return no_triples()
    if lines and _are_entities(lines, lookup, may_be_pairs=bool(config.relation)):
        return lookup.listed(read_names(path))
    return _triples(path, lookup, config)


def _are_entities(lines: list[str], lookup: NameLookup, *, may_be_pairs: bool) -> bool:
    """`New York City` has the shape of a triple, so the graph's names decide first."""

    def has_entity(names: list[str]) -> bool:
        return bool((lookup.entity_ids(names_array(names)) >= 0).any())

    rows = [line.split(delimiter) for line in lines[:2] for delimiter in _DELIMITERS]
    has_edge = any(len(row) >= 3 or (may_be_pairs and len(row) == 2 and has_entity(row)) for row in rows)
    return not has_edge or has_entity(lines)
