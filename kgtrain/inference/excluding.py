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
from kgtrain.data.formats.triples import Triples
from kgtrain.data.lookup import NameLookup
from kgtrain.errors import InputError
from kgtrain.files import rereadable
from kgtrain.kg.graph import names_array, no_triples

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
    dialect, _ = min(
        lookup.readings(source, config), key=lambda each: (lookup.unknown_share(each[1]), -len(each[1][0]))
    )
    return lookup.triples(source, dialect).ids


def _of_file(path: Path, lookup: NameLookup, config: DataConfig) -> np.ndarray:
    lines = None
    with suppress(InputError):  # The reader of triples knows more formats than text, and says what is wrong.
        lines = [line for _, line in islice(read_lines(path), _SAMPLE_LINES)]
    if lines == []:
        return no_triples()
    if lines and _are_entities(lines, lookup, fields=2 if config.relation else 3):
        return lookup.listed(read_names(path))
    return _triples(path, lookup, config)


def _are_entities(lines: list[str], lookup: NameLookup, fields: int) -> bool:
    """`New York City` has the shape of a triple, so the graph's names decide first."""
    has_enough_fields = any(line.count(delimiter) + 1 >= fields for line in lines[:2] for delimiter in _DELIMITERS)
    return not has_enough_fields or bool((lookup.entity_ids(names_array(lines)) >= 0).any())
