"""What headers mean: the layouts in which graphs are published, and the well-known names of single columns."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.table import TableHeader, joined
from kgtrain.errors import InputError, check_choice
from kgtrain.kg.graph import ROLES

PLAIN, OPENKE, TYPED, KGTRAIN_OUTPUT = "plain", "openke", "typed", "kgtrain"
RECBOLE, INTERACTS = "recbole", "interacts"  # the layout, and the relation of its pairs unless they are given another
TYPE_MARK, TYPED_NAMES = "::", "type::id"
DIRECTIONS = ("directed", "undirected", "mixed", "mutual")
_ID_SPACE = r"(\(.*\))?(\{.*\})?"
# How the output of `predict`, `dglke predict`, `score` and `eval --ranks` starts. Any columns may follow.
OUTPUT_TRIPLES = r"head\trel(ation)?\ttail\t(score|side\trank)(?![^\t\r\n])"
# How the vectors of `export --format tsv` start.
OUTPUT_VECTORS = r"name\t(type\t)?v0[\t\r\n]"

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
_INDEX = re.compile(r"|index|unnamed0|indexlevel\d+")
_MEASURE = re.compile(
    ".*(score|weight|confidence|probability|similarity|distance|correlation|pvalue|rating|timestamp|frequency)"
    "|prob|conf|count|strength|cost|time|date|year"
)
# What pandas, R, Polars and Spark call columns that have no names, and the number of the first.
_NUMBERINGS = (("", 0), ("V", 1), ("X", 1), ("column_", 1), ("column_", 0), ("_c", 0))


class KnownLayout(NamedTuple):
    """Each role has patterns for its column's name, separated by spaces. The first that fits just one name counts."""

    name: str
    needs: Mapping[str, str]  # by role. If the relation is not among them, it needs a well-known name.
    may_have: Mapping[str, str] = {}
    ids_are_per_type: bool = False  # So an entity's name is `type::id`.
    is_automatic: bool = True  # Otherwise only data.layout chooses it.


def _triple(head: str, relation: str, tail: str) -> dict[str, str]:
    return {"head": head, "relation": relation, "tail": tail}


def _ends(head: str, tail: str) -> dict[str, str]:
    return {"head": head, "tail": tail}


def _types(head: str, tail: str) -> dict[str, str]:
    return {"head_type": head, "tail_type": tail}


def _labels(head: str, tail: str) -> dict[str, str]:
    return {"head_label": f"{head}[_;](name|label)", "tail_label": f"{tail}[_;](name|label)"}


def _typed(head: str, tail: str, *, is_automatic: bool) -> KnownLayout:
    ids = _ends(f"{head} {head}_?id {head}_?(index|idx)", f"{tail} {tail}_?id {tail}_?(index|idx)")
    return KnownLayout(TYPED, ids | _types(f"{head}_?type", f"{tail}_?type"), _labels(head, tail), True, is_automatic)


# Files with `source_type` and its like mostly have distinct names anyway, which must not become `type::id`.
TYPED_ON_REQUEST = _typed("(source|src|subject|from|h)", "(target|dst|object|to|t)", is_automatic=False)
# Where several layouts fit, and agree on the head and the tail, the first is used.
EDGE_LAYOUTS = (
    _typed("head", "tail", is_automatic=True),
    TYPED_ON_REQUEST,
    KnownLayout("kgx", _triple("subject", "predicate edge_label", "object"), _labels("subject", "object")),
    KnownLayout("kgtk", _triple("node1", "relation predicate relationship label", "node2"), _labels("node1", "node2")),
    KnownLayout("neo4j", _ends(f".*:start_id{_ID_SPACE}", f".*:end_id{_ID_SPACE}"), {"relation": ".*:type"}, True),
    KnownLayout("primekg", _triple("x_index", "relation", "y_index"), _types("x_type", "y_type") | _labels("x", "y")),
    KnownLayout("primekg", _triple("x_id", "relation", "y_id") | _types("x_type", "y_type"), _labels("x", "y"), True),
    KnownLayout(RECBOLE, _triple("head_id:token", "relation_id:token", "tail_id:token")),
    KnownLayout(RECBOLE, _ends("user_id:token", "item_id:token"), ids_are_per_type=True),
    # Only in Gephi's capitals, since elsewhere the `type` beside `source` and `target` is the relation.
    KnownLayout(
        "gephi", _triple("(?-i:Source)", "relation(ship)? predicate label|kind", "target") | {"direction": "type"}
    ),
    KnownLayout("gephi", _triple("source", "label|kind", "target") | {"direction": "type"}, is_automatic=False),
    KnownLayout("sssom", _triple("subject_id", "predicate_id", "object_id"), _labels("subject", "object")),
    KnownLayout(PLAIN, _triple("head", "relation", "tail")),
    KnownLayout(PLAIN, _triple("h", "r", "t")),
    KnownLayout(PLAIN, _triple("s", "p", "o")),
)
LAYOUT_NAMES = (*dict.fromkeys(layout.name for layout in EDGE_LAYOUTS), OPENKE)

NODE_LAYOUTS = (
    KnownLayout("neo4j", {"id": f".*:id{_ID_SPACE}"}, {"label": "name(:string)? title(:string)?", "type": ".*:label"}),
    KnownLayout("primekg", {"id": "node_index"}, {"label": "node_name", "type": "node_type"}),
    KnownLayout("kgx", {"id": "id", "type": "category", "label": "name"}),
)


class LayoutMatch(NamedTuple):
    layout: KnownLayout
    columns: dict[str, int]  # by role


def _column(names: Sequence[str], patterns: str) -> int | None:
    for pattern in (re.compile(pattern, re.IGNORECASE) for pattern in patterns.split()):
        found = [position for position, name in enumerate(names) if pattern.fullmatch(name)]
        if len(found) == 1:
            return found[0]
    return None


def matches(layouts: Sequence[KnownLayout], names: Sequence[str]) -> list[LayoutMatch]:
    """The layouts that have all their needed columns among these names."""
    names = [re.sub("[ -]", "_", name[:200]) for name in names]
    found = []
    for layout in layouts:
        if all(_column(names, patterns) is not None for patterns in layout.needs.values()):
            columns = {role: _column(names, patterns) for role, patterns in {**layout.needs, **layout.may_have}.items()}
            found.append(LayoutMatch(layout, {role: column for role, column in columns.items() if column is not None}))
    return found


def find_layout(header: TableHeader, wanted: str | None) -> LayoutMatch | None:
    """The layout of a table of edges. `wanted` is data.layout."""
    found = matches(EDGE_LAYOUTS, header.names)
    if wanted:
        check_choice("data.layout", wanted, LAYOUT_NAMES)
        match = next((match for match in found if match.layout.name == wanted), None)
        if match is None and wanted != PLAIN:
            raise InputError(f"{header.where}: {header.described}, which does not fit data.layout={wanted}.")
        return match
    found = [match for match in found if match.layout.is_automatic]
    for other in found[1:]:
        first = found[0]
        is_alike = all(first.columns[end] == other.columns[end] for end in ("head", "tail"))
        if not is_alike and other.layout.name != first.layout.name:
            raise InputError(
                f"{header.where}: {header.described}, which fits both the {first.layout.name} and the "
                f"{other.layout.name} layout. Set data.layout to one of them, or set data.columns."
            )
    return found[0] if found else None


def id_space(name: str) -> str | None:
    """Neo4j's `:START_ID(Person)` holds ids that are distinct only among the persons. So does `user_id:token`."""
    match = re.search(r":(?:start_|end_)?id\((.+?)\)|^(user|item)_id:token$", name, re.IGNORECASE)
    return match[1] or match[2].lower() if match else None


def typed_names(types: pa.LargeStringArray, ids: pa.LargeStringArray) -> pa.LargeStringArray:
    """`type::id`, unless an id starts with its type already."""
    if pc.any(pc.match_substring(ids, TYPE_MARK)).as_py():
        starts = pc.list_element(pc.split_pattern(ids, TYPE_MARK, max_splits=1), 0)
        is_typed = pc.and_(pc.equal(starts, types), pc.not_equal(starts, ids))
        return pc.if_else(is_typed, ids, joined(types, TYPE_MARK, ids))
    return joined(types, TYPE_MARK, ids)


def without_types(names: pa.LargeStringArray) -> pa.LargeStringArray:
    return pc.list_element(pc.split_pattern(names, TYPE_MARK, max_splits=1), 1)


def has_optional_types(report: FileReport, wanted: str | None) -> bool:
    """Whether names became `type::id` without being asked for, so that they can be plain ids if none repeats."""
    return not wanted and (report.detected.get("layout"), report.detected.get("names")) == (TYPED, TYPED_NAMES)


def is_output_header(names: Sequence[str]) -> bool:
    return bool(re.match(OUTPUT_TRIPLES, "\t".join(names[:5])))


@lru_cache(maxsize=4096)  # Looking for a header asks about each field many times.
def normalized(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def is_weight(name: str) -> bool:
    return normalized(name) in _WEIGHTS


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(normalized(name)))


def is_negation(name: str) -> bool:
    return normalized(name) in NEGATIONS


def is_measure(name: str) -> bool:
    return bool(_MEASURE.fullmatch(normalized(name)))


def are_numbered(names: Sequence[str]) -> bool:
    """Whether these are the names of columns that nobody named, perhaps after an index column."""
    names = names[1:] if names and not names[0] else names
    numberings = ([f"{stem}{first + n}" for n in range(len(names))] for stem, first in _NUMBERINGS)
    return len(names) >= 2 and list(names) in numberings


def best_matches(names: Sequence[str], role: str) -> list[int]:
    """The columns that have the best-known name for a role; more than one if they tie."""
    keys = list(map(normalized, names))
    initials = [letters[ROLES.index(role)] for letters in _INITIALS if set(letters) <= set(keys)]
    words = *_WELL_KNOWN[role], *initials
    if not any(key.startswith(words) for key in keys):
        return []
    for word in words:
        # `head_type` describes a head and is not one, while `edge_type` is the relation.
        suffixed = [word + suffix for suffix in _SUFFIXES if suffix != "type" or role == "relation"]
        for spellings in ([word], suffixed if len(word) > 1 else []):
            if found := [column for column, name in enumerate(keys) if name in spellings]:
                return found
    return []


def _mirrored_pairs(keys: list[str]) -> list[tuple[int, int]]:
    """Columns such as `src_key` and `dst_key`. Those such as `from_date` and `to_date` describe an edge instead."""
    pairs = []
    for tail_word, head_word in {**_OPPOSITES, "tail": "head", "object": "subject"}.items():
        for tail, key in enumerate(keys):
            rest = key.removeprefix(tail_word)
            is_name = rest != key and rest != "type" and not is_measure(rest) and tail_word != "end"
            if is_name and head_word + rest in keys:
                pairs.append((keys.index(head_word + rest), tail))
    return pairs


def role_matches(names: Sequence[str]) -> dict[str, list[int]]:
    """The best matches of each role. A `source` is provenance where another column mirrors the tail's name."""
    found = {role: best_matches(names, role) for role in ROLES}
    keys = list(map(normalized, names))
    if found["relation"] and not (found["head"] or found["tail"]) and len(pairs := _mirrored_pairs(keys)) == 1:
        found["head"], found["tail"] = [pairs[0][0]], [pairs[0][1]]
    if len(found["tail"]) == 1 and all(keys[column].startswith("source") for column in found["head"]):
        tail = keys[found["tail"][0]]
        mirrors = [head + tail.removeprefix(word) for word, head in _OPPOSITES.items() if tail.startswith(word)]
        found["head"] = [column for column, name in enumerate(keys) if name in mirrors] or found["head"]
    return found


def known_roles(names: Sequence[str]) -> int:
    """How many of head, relation and tail these name."""
    return 3 if matches(EDGE_LAYOUTS, names) else sum(map(bool, role_matches(names).values()))
