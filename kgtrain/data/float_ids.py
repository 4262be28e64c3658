"""Ids that a data frame wrote as floats: pandas does so for a column of whole numbers that once had a gap."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.console import counted, log
from kgtrain.data.entity_details import EntityDetails
from kgtrain.data.numbering import Numbered
from kgtrain.kg.graph import HEAD, RELATION, TAIL, find_ids, pieces


def merge_float_ids(numbered: Numbered) -> Numbered:
    """Give `12.0` and `12` one id, where the input has both. The triples are renumbered in place."""
    (entities, relations), (types, labels) = numbered.names, numbered.details
    entities, entity_ids = _merged(entities, numbered.splits, (HEAD, TAIL))
    relations, _ = _merged(relations, numbered.splits, (RELATION,))
    if entity_ids is not None:
        firsts = np.unique(entity_ids, return_index=True)[1]
        types = None if types is None else types._replace(ids=types.ids[firsts])
        labels = None if labels is None else labels.take(firsts)
    return numbered._replace(names=(entities, relations), details=EntityDetails(types, labels))


def _merged(
    names: pa.LargeStringArray, splits: dict[str, np.ndarray], columns: tuple[int, ...]
) -> tuple[pa.LargeStringArray, np.ndarray | None]:
    """The names, and the new id of each old one if any were merged.

    Among other text, a name such as `2.0` is a version or a title. So all names must be whole numbers, or else one
    column of a split must hold nothing but such floats.
    """
    if not pc.any(pc.ends_with(names, ".0")).as_py():
        return names, None
    is_float = pc.match_substring_regex(names, r"^-?\d+\.0$").to_numpy(zero_copy_only=False)
    whole = pc.if_else(is_float, pc.utf8_slice_codeunits(names, 0, -2), names)
    if not len(twins := np.flatnonzero(is_float)[find_ids(whole.filter(is_float), names) >= 0]):
        return names, None
    filled = (triples[:, column] for triples in splits.values() if len(triples) for column in columns)
    if not (pc.all(pc.match_substring_regex(whole, r"^-?\d+$")).as_py() or any(is_float[ids].all() for ids in filled)):
        return names, None
    log.warning(
        "the triples write %s in two ways, such as %s and %s, which are taken for one name. "
        "If they differ, set data.ids=false.",
        *(counted(len(twins), "number"), names[twins[0]].as_py(), whole[twins[0]].as_py()),
    )
    encoded = whole.dictionary_encode()
    new_ids = encoded.indices.to_numpy()
    for triples in splits.values():
        for piece in pieces(triples):
            piece[:, columns] = new_ids[piece[:, columns]]
    return encoded.dictionary, new_ids
