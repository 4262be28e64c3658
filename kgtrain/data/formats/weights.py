"""A column of edge weights, as numbers or as people type them."""

import math
import re

import numpy as np
import pyarrow as pa

from kgtrain.data.formats.pieces import Piece
from kgtrain.errors import InputError

LARGEST_WEIGHT = 1e9


def read_weights(piece: Piece, position: int) -> np.ndarray:
    """(n,) float32"""
    values = piece.columns[position]
    is_numeric = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
    try:
        numbers = (values if is_numeric else piece.text(position)).cast(pa.float32(), safe=False)
    except pa.ArrowInvalid:
        pass
    else:
        weights = numbers.to_numpy(zero_copy_only=False)
        if ((weights >= 0) & (weights <= LARGEST_WEIGHT)).all():
            return weights
    texts = enumerate(piece.text(position).to_pylist())
    return np.array([_parse_weight(text, piece.place(row)) for row, text in texts], np.float32)


def _parse_weight(text: str, where: str) -> float:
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
