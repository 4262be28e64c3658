"""Which columns hold the head, the relation, the tail and the weight."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kgtrain.config.schema import DataConfig
from kgtrain.errors import InputError, suggestion

ROLES = ("head", "relation", "tail")
# For each role, its well-known column names. An earlier one wins, so `source` beside `head` is just provenance.
_WELL_KNOWN = {
    "head": ("head", "subject", "subj", "source", "src", "from", "lhs", "start", "entity1", "node1"),
    "relation": (
        "relation",
        "predicate",
        "pred",
        "rel",
        "relationship",
        "property",
        "edge",
        "metaedge",
        "type",
        "label",
    ),
    "tail": ("tail", "object", "obj", "target", "dst", "dest", "destination", "to", "rhs", "end", "entity2", "node2"),
}
_SUFFIXES = ("", "id", "name", "entity", "node", "type", "label", "uri")
_INITIALS = ("hrt", "spo")
_WEIGHTS = ("weight", "edgeweight", "importance", "edgeimportance")
_INDEXES = ("", "index", "unnamed0", "indexlevel0")


class Columns(NamedTuple):
    """Positions from 0."""

    head: int
    relation: int
    tail: int
    weight: int | None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _best_matches(names: Sequence[str], role: str) -> list[int]:
    """The columns that have the best-known name for a role; more than one if they tie."""
    plain = list(map(_plain, names))
    initials = [letters[ROLES.index(role)] for letters in _INITIALS if set(letters) <= set(plain)]
    for word in (*_WELL_KNOWN[role], *initials):
        # `head_type` describes a head and is not one, while `edge_type` is the relation.
        suffixed = [word + suffix for suffix in _SUFFIXES[1:] if suffix != "type" or role == "relation"]
        for spellings in ([word], suffixed * (len(word) > 1)):
            if matches := [column for column, name in enumerate(plain) if name in spellings]:
                return matches
    return []


def known_roles(fields: Sequence[str]) -> int:
    """How many of head, relation and tail these fields name. A row with two or more is a header."""
    return sum(bool(_best_matches(fields, role)) for role in ROLES)


def named_columns(config: DataConfig) -> list[str]:
    """The header names that the settings refer to."""
    return [column for column in config.columns if not column.isdecimal()] if len(config.columns) == 3 else []


def _find(column: str, key: str, header: Sequence[str] | None, width: int, where: str) -> int:
    for names, wanted in ((header or (), column), ([name.lower() for name in header or ()], column.lower())):
        if names.count(wanted) == 1:
            return names.index(wanted)
    if column.isdecimal() and 1 <= int(column) <= width:
        return int(column) - 1
    if column.isdecimal():
        raise InputError(f"{where}: {key} asks for column {column}, but the columns count from 1 to {width}.")
    found = f"The header is {', '.join(header):.200}.{suggestion(column, header)}" if header else "There is no header."
    raise InputError(f"{where}: {key} asks for the column {column!r}, which is not there exactly once. {found}")


def _given_order(config: DataConfig, header: Sequence[str] | None) -> list[int] | None:
    """Where `data.columns` lists the roles in the file's order: `htr`, or `_,head,relation,tail` without a header."""
    words = [word.lower() for word in config.columns]
    if len(words) == 1 and sorted(words[0]) == sorted("hrt"):
        return [words[0].index(role[0]) for role in ROLES]
    if all(words.count(role) == 1 for role in ROLES) and (header is None or len(words) > 3):
        return [words.index(role) for role in ROLES]
    return None


def _weight_column(
    config: DataConfig, header: Sequence[str] | None, width: int, where: str, needed: bool
) -> int | None:
    if config.weight is None:
        names = config.columns if len(config.columns) > 3 else header or ()
        return next((column for column, name in enumerate(names[:width]) if _plain(name) in _WEIGHTS), None)
    if config.weight.lower() == "none":
        return None
    try:
        return _find(config.weight, "data.weight", header, width, where)
    except InputError:
        if needed:
            raise
        return None


def choose_layout(
    config: DataConfig, header: Sequence[str] | None, used: Sequence[int], where: str, *, needs_weight: bool
) -> Columns:
    """`used` lists the columns that hold anything. Only training files need the weights that the settings ask for."""
    width = max([len(header or ()), *(column + 1 for column in used)])
    weight = _weight_column(config, header, width, where, needs_weight)
    if config.columns:
        chosen = _given_order(config, header) or [
            _find(name, "data.columns", header, width, where) for name in config.columns
        ]
        if len(set(chosen)) != 3 or len(chosen) != 3 or max(chosen) >= width:
            raise InputError(f"{where}: data.columns must name three different columns: head, relation and tail.")
        return Columns(chosen[0], chosen[1], chosen[2], None if weight in chosen else weight)

    matches = [_best_matches(header or (), role) for role in ROLES]
    taken = [column for columns in matches for column in columns]
    free = [column for column in used if column != weight and column not in taken]
    if header and len(free) + len(taken) > 3:
        free = [column for column in free if column >= len(header) or _plain(header[column]) not in _INDEXES]
    if len(free) + len(taken) < 3:
        raise InputError(
            f"{where}: a triple needs a head, a relation and a tail, and this has {len(free) + len(taken)} columns. "
            "If the separator was missed, set data.delimiter."
        )
    if any(len(columns) > 1 for columns in matches) or (len(taken) < 3 and len(free) + len(taken) > 3):
        found = f"the header is {', '.join(header):.200}" if header else f"there are {len(used)} columns and no header"
        raise InputError(
            f"{where}: {found}, so which are the head, the relation and the tail is ambiguous. "
            "Set data.columns, such as data.columns=1,2,3, and data.weight if one holds weights."
        )
    head, relation, tail = (columns[0] if columns else free.pop(0) for columns in matches)
    return Columns(head, relation, tail, weight)
