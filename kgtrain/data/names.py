"""Giving names ids, and finding the ids of names."""

from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.rows import names_array


class Numbering(Protocol):
    """Ids from 0, in order of first appearance."""

    def __len__(self) -> int: ...

    def add(self, *columns: pa.LargeStringArray) -> np.ndarray: ...

    def names(self) -> pa.LargeStringArray: ...


class PlainNumbering:
    """The reference for `NameTable`, and its stand-in where numba cannot start."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, *columns: pa.LargeStringArray) -> np.ndarray:
        rows = zip(*(column.to_pylist() for column in columns), strict=True)
        ids = [self._ids.setdefault(name, len(self._ids)) for row in rows for name in row]
        return np.array(ids, np.int32).reshape(-1, len(columns))

    def names(self) -> pa.LargeStringArray:
        return names_array(list(self._ids))


def new_numbering() -> Numbering:
    try:
        from kgtrain.data.name_table import NameTable
    except ImportError:
        return PlainNumbering()
    return NameTable()


def find_ids(wanted: pa.LargeStringArray, names: pa.LargeStringArray) -> np.ndarray:
    """(n,) the position of each wanted name in the distinct `names`, or -1."""
    if 8 * len(wanted) > len(names):
        return pc.index_in(wanted, names).fill_null(-1).to_numpy().astype(np.int64)
    # The hash table is built over the few, and the many only pass by it.
    present = pc.indices_nonzero(pc.is_in(names, wanted)).cast(pa.int64())
    return present.take(pc.index_in(wanted, names.take(present))).fill_null(-1).to_numpy().copy()
