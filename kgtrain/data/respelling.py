"""Names that a further input spells otherwise than the run: with a spreadsheet's guard, or as `12.0` for `12`."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.layouts import TYPE_MARK
from kgtrain.data.formats.spreadsheets import unguarded
from kgtrain.data.formats.table import joined
from kgtrain.errors import InputError
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph, find_ids
from kgtrain.kg.removed import are_removed

# Gives an (n,) mask of those names that a run has, or has removed.
AreKnown = Callable[[pa.LargeStringArray], np.ndarray]
_WHOLE_NUMBER = rf"^(.*{TYPE_MARK})?-?\d+(\.0)?$"


def are_entities_of(graph: KnowledgeGraph, names: pa.LargeStringArray) -> np.ndarray:
    return (find_ids(names, graph.entities) >= 0) | are_removed(names, graph.removed)


def are_relations_of(graph: KnowledgeGraph, names: pa.LargeStringArray) -> np.ndarray:
    return find_ids(names, graph.relations) >= 0


def without_guards(names: pa.LargeStringArray, are_known: AreKnown) -> pa.LargeStringArray:
    """Columns that were cut from results have lost their header, and kept their guards."""
    if (bare := unguarded(names)).equals(names):
        return names
    return pc.if_else(~are_known(names) & are_known(bare), bare, names)


def check_numbers(
    names: pa.LargeStringArray, are_known: AreKnown, config: DataConfig, columns: Iterable[np.ndarray] | None = None
) -> None:
    """Refuse a column of whole numbers in which a new name is a known one but for a `.0`, as pandas writes it.

    Among other text, `2.0` is a version or a title. `columns` has positions among the names, which else are one column.
    """
    is_number = pc.match_substring_regex(names, _WHOLE_NUMBER).to_numpy(zero_copy_only=False)
    if config.ids is False or not is_number.any():
        return
    for column in [np.arange(len(names))] if columns is None else columns:
        if is_number[column].all() and len(new := (each := names.take(np.unique(column))).filter(~are_known(each))):
            others = pc.if_else(pc.ends_with(new, ".0"), pc.utf8_slice_codeunits(new, 0, -2), joined(new, ".0"))
            if len(clashes := np.flatnonzero(are_known(others))):
                raise InputError(
                    f"the input has {new[clashes[0]].as_py()!r} where the run has {others[clashes[0]].as_py()!r}. "
                    "Write the ids alike. In pandas, astype('Int64') keeps whole numbers whole. If these really "
                    "differ, set data.ids=false."
                )


def check_numbers_of(new: KnowledgeGraph, old: KnowledgeGraph, config: DataConfig) -> None:
    """For the entities and the relations of a whole input."""
    check_numbers(new.entities, partial(are_entities_of, old), config, (new.train[:, end] for end in (HEAD, TAIL)))
    check_numbers(new.relations, partial(are_relations_of, old), config, [new.train[:, RELATION]])
