"""What every format's reader gives: batches of names, and an account of how the file was read."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kgtrain.data.graph import names_array
from kgtrain.errors import InputError


class NamedRows(NamedTuple):
    heads: pa.LargeStringArray
    relations: pa.LargeStringArray
    tails: pa.LargeStringArray
    weights: np.ndarray | None = None  # (n,) float32

    @classmethod
    def of(cls, triples: Sequence[Sequence[str]], weights: Sequence[float] | None = None) -> "NamedRows":
        heads, relations, tails = (names_array([triple[column] for triple in triples]) for column in range(3))
        return cls(heads, relations, tails, None if weights is None else np.array(weights, np.float32))


Batches = Iterator[NamedRows]


@dataclass
class FileReport:
    path: Path
    triples: int = 0
    detected: dict[str, Any] = field(default_factory=dict)  # the format, the encoding, the delimiter and so on
    counts: Counter[str] = field(default_factory=Counter)  # of each thing that was skipped or mended

    def count(self, what: str, count: int = 1) -> None:
        if count:
            self.counts[what] += count

    def as_json(self) -> dict[str, Any]:
        return {"path": str(self.path), "triples": self.triples, **self.detected, "counts": dict(self.counts)}


LARGEST_WEIGHT = 1e9


def are_weights(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= LARGEST_WEIGHT)).all())


def parse_weight(text: str, where: str) -> float:
    """A decimal comma is accepted where it cannot be a thousands separator."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise InputError(
            f"{where}: the weight {text!r} could be {text.replace(',', '.')} or {text.replace(',', '')}. "
            "Write weights with a decimal point, or set data.weight=none."
        )
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value <= LARGEST_WEIGHT:
        raise InputError(
            f"{where}: the weight {text!r:.40} is not a number from 0 to {LARGEST_WEIGHT:.0e}. "
            "Correct it, or set data.weight to another column or to none."
        )
    return value
