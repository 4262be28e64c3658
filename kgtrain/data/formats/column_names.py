"""The well-known names of columns, for a header that is in no known layout."""

import re
from collections.abc import Sequence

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
# The name of the head that goes with each name of the tail.
_OPPOSITES = {
    "target": "source",
    "dst": "src",
    "dest": "src",
    "to": "from",
    "rhs": "lhs",
    "end": "start",
    "entity2": "entity1",
    "node2": "node1",
}
_SUFFIXES = ("id", "name", "entity", "node", "type", "label", "uri", "nodeid")
_INITIALS = ("hrt", "spo")
_WEIGHTS = ("weight", "edgeweight", "importance", "edgeimportance")
NEGATIONS = ("negated", "negatedboolean", "isnegated", "predicatemodifier")
_INDEXES = ("", "index", "unnamed0", "indexlevel0")
_MEASURE = re.compile(
    ".*(score|weight|confidence|probability|similarity|distance|correlation|pvalue|rating|timestamp|frequency)"
    "|prob|conf|count|strength|cost|time|date|year"
)
# What pandas, R, Polars and Spark call columns that have no names, and the number of the first.
_NUMBERINGS = (("", 0), ("V", 1), ("X", 1), ("column_", 1), ("column_", 0), ("_c", 0))


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def is_weight(name: str) -> bool:
    return plain(name) in _WEIGHTS


def is_index(name: str) -> bool:
    return plain(name) in _INDEXES


def is_negation(name: str) -> bool:
    return plain(name) in NEGATIONS


def is_measure(name: str) -> bool:
    return bool(_MEASURE.fullmatch(plain(name)))


def are_numbered(names: Sequence[str]) -> bool:
    """Whether these are the names of columns that nobody named, perhaps after an index column."""
    names = names[1:] if names and not names[0] else names
    numberings = ([f"{stem}{first + n}" for n in range(len(names))] for stem, first in _NUMBERINGS)
    return len(names) >= 2 and list(names) in numberings


def best_matches(names: Sequence[str], role: str) -> list[int]:
    """The columns that have the best-known name for a role; more than one if they tie."""
    plains = list(map(plain, names))
    initials = [letters[ROLES.index(role)] for letters in _INITIALS if set(letters) <= set(plains)]
    for word in (*_WELL_KNOWN[role], *initials):
        # `head_type` describes a head and is not one, while `edge_type` is the relation.
        suffixed = [word + suffix for suffix in _SUFFIXES if suffix != "type" or role == "relation"]
        for spellings in ([word], suffixed * (len(word) > 1)):
            if matches := [column for column, name in enumerate(plains) if name in spellings]:
                return matches
    return []


def role_matches(names: Sequence[str]) -> dict[str, list[int]]:
    """The best matches of each role. A `source` is provenance where another column mirrors the tail's name."""
    matches = {role: best_matches(names, role) for role in ROLES}
    plains = list(map(plain, names))
    if len(matches["tail"]) == 1 and all(plains[column].startswith("source") for column in matches["head"]):
        tail = plains[matches["tail"][0]]
        mirrors = [head + tail.removeprefix(word) for word, head in _OPPOSITES.items() if tail.startswith(word)]
        matches["head"] = [column for column, name in enumerate(plains) if name in mirrors] or matches["head"]
    return matches


def known_roles(names: Sequence[str]) -> int:
    """How many of head, relation and tail these name."""
    return sum(bool(best_matches(names, role)) for role in ROLES)
