"""Names that a further input spells otherwise than the run has them: `12.0` for `12`, or with a spreadsheet's guard."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.spreadsheets import unguarded
from kgtrain.data.formats.table import joined

# Gives the run's id of each name, or -1.
Finder = Callable[[pa.LargeStringArray], np.ndarray]


def respelled(
    names: pa.LargeStringArray, find: Finder, columns: Iterable[np.ndarray], config: DataConfig
) -> pa.LargeStringArray:
    """The names as the run spells them. One that it has as it stands never changes.

    `columns` are those of the input, as positions among the names.
    """
    if not (is_new := find(names) < 0).any():
        return names
    if not (bare := unguarded(names)).equals(names):
        names = pc.if_else(is_new & (find(bare) >= 0), bare, names)
    # Among other text, a name such as `2.0` is a version or a title.
    is_number = pc.match_substring_regex(names, r"^-?\d+(\.0)?$").to_numpy(zero_copy_only=False)
    if config.ids is False or not (is_new & is_number).any() or not any(is_number[each].all() for each in columns):
        return names
    is_float = pc.ends_with(names, ".0").to_numpy(zero_copy_only=False)
    others = pc.if_else(is_float, pc.utf8_slice_codeunits(names, 0, -2), joined(names, ".0"))
    is_matched = is_new & is_number & (find(others) >= 0)
    # Where floats stand for the run's whole numbers, those of its new entities are whole numbers too.
    is_matched |= is_new & is_number & is_float & (is_matched & is_float).any()
    return pc.if_else(is_matched, others, names)


def example_of(names: pa.LargeStringArray, changed: pa.LargeStringArray) -> str:
    """The first name that was respelled, in words."""
    first = pc.index(pc.not_equal(names, changed), True).as_py()
    return f"{names[first].as_py()!r:.60} for {changed[first].as_py()!r:.60}"
