"""What every format's reader gives: batches of names, and an account of how the file was read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kgtrain.kg.graph import names_array

_IGNORED = "other columns ignored"


class Details(NamedTuple):
    """What a file of edges says about the entity at one end of each."""

    types: pa.LargeStringArray | None = None
    labels: pa.LargeStringArray | None = None
    are_types_kept: bool = True  # or only checked, for an id that has two


class NamedRows(NamedTuple):
    heads: pa.LargeStringArray
    relations: pa.LargeStringArray
    tails: pa.LargeStringArray
    weights: np.ndarray | None = None  # (n,) float32
    others: pa.Table | None = None  # the input's other columns, where they were asked for
    details: tuple[Details, Details] = Details(), Details()  # of the heads and of the tails

    @classmethod
    def of(cls, triples: Sequence[Sequence[str]]) -> "NamedRows":
        heads, relations, tails = (names_array([triple[column] for triple in triples]) for column in range(3))
        return cls(heads, relations, tails)

    def with_others(self, columns: Sequence[tuple[str, pa.Array]] = ()) -> "NamedRows":
        # The heads give the table its length, even if it is left with no column.
        names, arrays = zip(("", self.heads), *columns, strict=True)
        return self._replace(others=pa.table(list(arrays), names=list(names)).remove_column(0))


def repeated(text: str, count: int) -> pa.LargeStringArray:
    return pa.repeat(pa.scalar(text, pa.large_string()), count)


Batches = Iterator[NamedRows]


@dataclass
class FileReport:
    path: Path  # such as <table>, for what is in memory
    triples: int = 0
    detected: dict[str, Any] = field(default_factory=dict)  # the format, the encoding, the delimiter and so on
    counts: Counter[str] = field(default_factory=Counter)  # of each thing that was skipped or mended

    def count(self, what: str, count: int = 1) -> None:
        if count:
            self.counts[what] += count

    def note_columns(self, columns: dict[str, Any], width: int) -> None:
        """`columns` has the name or the number of each role's column."""
        self.detected["columns"] = columns
        self.counts.pop(_IGNORED, None)
        self.count(_IGNORED, width - len(columns))

    def ignore_column(self, role: str) -> None:
        del self.detected["columns"][role]
        self.count(_IGNORED)

    def as_json(self) -> dict[str, Any]:
        return {"path": str(self.path), "triples": self.triples, **self.detected, "counts": dict(self.counts)}
