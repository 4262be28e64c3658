"""Vectors that say what entities are, such as fingerprints or encoded descriptions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy import ndarray

_BLOCK_FLOATS = 2**22


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """The vectors of one file or one encoder. Some entities have none."""

    rows: ndarray  # (entities,) each one's row among those of all parts, or -1
    parts: tuple[ndarray, ...]  # each (n, width) float32. They may be mapped from disk, and are never joined.
    encoder: str | None = None  # the fingerprint of the weights, for encoded texts

    @classmethod
    def in_order(cls, has: ndarray, values: ndarray, encoder: str | None = None) -> "FeatureSet":
        """With a row of `values` for each entity of the (entities,) mask."""
        return cls(np.where(has, has.cumsum() - 1, -1), (values,), encoder)

    @property
    def width(self) -> int:
        return self.parts[0].shape[1]

    @property
    def kind(self) -> dict[str, int | str | None]:
        """What another graph's set must share with it, for one network to read both."""
        return {"width": self.width, "encoder": self.encoder}

    @cached_property
    def has(self) -> ndarray:
        """(entities,) bool"""
        return self.rows >= 0

    def of(self, entities: ndarray) -> ndarray:
        """(n, width) with zeros for an entity that has none."""
        rows, values = self.rows[entities], np.zeros((len(entities), self.width), np.float32)
        for part in self.parts:
            is_here = (rows >= 0) & (rows < len(part))
            values[is_here], rows = part[rows[is_here]], rows - len(part)
        return values

    def blocks(self) -> Iterator[ndarray]:
        """The vectors of the entities that have one, in their order."""
        entities, size = np.flatnonzero(self.has), max(1, _BLOCK_FLOATS // self.width)
        return (self.of(entities[start : start + size]) for start in range(0, len(entities), size))

    def padded(self, entities: int) -> "FeatureSet":
        """For a graph that has grown to that many."""
        return replace(self, rows=np.pad(self.rows, (0, entities - len(self.rows)), constant_values=-1))

    def overlaid(self, other: "FeatureSet") -> "FeatureSet":
        """With the vectors of another set for the same entities, which win."""
        rows = np.where(other.has, other.rows + sum(map(len, self.parts)), self.rows)
        return replace(self, rows=rows, parts=self.parts + other.parts)
