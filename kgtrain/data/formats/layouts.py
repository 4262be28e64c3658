"""The layouts in which graphs are published, each known by a whole set of column names."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.formats.pieces import Header, joined
from kgtrain.data.formats.rows import FileReport
from kgtrain.errors import InputError, check_choice

PLAIN, OPENKE, TYPED = "plain", "openke", "typed"
TYPE_MARK, TYPED_NAMES = "::", "type::id"
DIRECTIONS = ("directed", "undirected", "mixed", "mutual")
_ID_SPACE = r"(\(.*\))?(\{.*\})?"


class Layout(NamedTuple):
    """A column is given by patterns with spaces between them. The first that fits exactly one name counts."""

    name: str
    needs: Mapping[str, str]  # by role. Without a relation, a well-known name gives it.
    may_have: Mapping[str, str] = {}
    ids_are_per_type: bool = False  # So an entity's name is `type::id`.
    is_automatic: bool = True


def _triple(head: str, relation: str, tail: str) -> dict[str, str]:
    return {"head": head, "relation": relation, "tail": tail}


def _ends(head: str, tail: str) -> dict[str, str]:
    return {"head": head, "tail": tail}


def _types(head: str, tail: str) -> dict[str, str]:
    return {"head_type": head, "tail_type": tail}


def _labels(head: str, tail: str) -> dict[str, str]:
    return {"head_label": f"{head}[_;](name|label)", "tail_label": f"{tail}[_;](name|label)"}


def _typed(head: str, tail: str, *, is_automatic: bool) -> Layout:
    ids = _ends(f"{head} {head}_?id {head}_?(index|idx)", f"{tail} {tail}_?id {tail}_?(index|idx)")
    return Layout(TYPED, ids | _types(f"{head}_?type", f"{tail}_?type"), _labels(head, tail), True, is_automatic)


# Such files mostly have names that are distinct anyway, and those must stay as they are.
TYPED_ON_REQUEST = _typed("(source|src|subject|from|h)", "(target|dst|object|to|t)", is_automatic=False)
# Of the rows that agree on the head and the tail, the first is used.
EDGE_LAYOUTS = (
    _typed("head", "tail", is_automatic=True),
    TYPED_ON_REQUEST,
    Layout("kgx", _triple("subject", "predicate edge_label", "object"), _labels("subject", "object")),
    Layout("kgtk", _triple("node1", "relation predicate relationship label", "node2"), _labels("node1", "node2")),
    Layout("neo4j", _ends(f".*:start_id{_ID_SPACE}", f".*:end_id{_ID_SPACE}"), {"relation": ".*:type"}, True),
    Layout("primekg", _triple("x_index", "relation", "y_index"), _types("x_type", "y_type") | _labels("x", "y")),
    Layout("primekg", _triple("x_id", "relation", "y_id") | _types("x_type", "y_type"), _labels("x", "y"), True),
    Layout("recbole", _triple("head_id:token", "relation_id:token", "tail_id:token")),
    # Only in Gephi's capitals, since elsewhere the `type` beside `source` and `target` is the relation.
    Layout("gephi", _triple("(?-i:Source)", "relation(ship)? predicate label|kind", "target") | {"direction": "type"}),
    Layout("gephi", _triple("source", "label|kind", "target") | {"direction": "type"}, is_automatic=False),
    Layout("sssom", _triple("subject_id", "predicate_id", "object_id"), _labels("subject", "object")),
    Layout(PLAIN, _triple("head", "relation", "tail")),
    Layout(PLAIN, _triple("h", "r", "t")),
    Layout(PLAIN, _triple("s", "p", "o")),
)
LAYOUT_NAMES = (*dict.fromkeys(layout.name for layout in EDGE_LAYOUTS), OPENKE)

NODE_LAYOUTS = (
    Layout("neo4j", {"id": f".*:id{_ID_SPACE}"}, {"label": "name(:string)? title(:string)?", "type": ".*:label"}),
    Layout("primekg", {"id": "node_index"}, {"label": "node_name", "type": "node_type"}),
    Layout("kgx", {"id": "id", "type": "category", "label": "name"}),
)


class Match(NamedTuple):
    layout: Layout
    columns: dict[str, int]  # by role


def _column(names: Sequence[str], patterns: str) -> int | None:
    for pattern in (re.compile(pattern, re.IGNORECASE) for pattern in patterns.split()):
        found = [position for position, name in enumerate(names) if pattern.fullmatch(name)]
        if len(found) == 1:
            return found[0]
    return None


def matches(layouts: Sequence[Layout], names: Sequence[str]) -> list[Match]:
    """The layouts that have all their needed columns among these names."""
    names = [re.sub("[ -]", "_", name[:200]) for name in names]
    found = []
    for layout in layouts:
        if all(_column(names, patterns) is not None for patterns in layout.needs.values()):
            columns = {role: _column(names, patterns) for role, patterns in {**layout.needs, **layout.may_have}.items()}
            found.append(Match(layout, {role: column for role, column in columns.items() if column is not None}))
    return found


def find_layout(header: Header, wanted: str | None) -> Match | None:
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
    """Neo4j's `:START_ID(Person)` holds ids that are distinct only among the persons."""
    match = re.search(r":(?:start_|end_)?id\((.+?)\)", name, re.IGNORECASE)
    return match[1] if match else None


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
    """Whether the names were given their types by a header alone, in a layout whose ids may well be distinct."""
    return not wanted and (report.detected.get("layout"), report.detected.get("names")) == (TYPED, TYPED_NAMES)
