"""Choosing the columns of a table of edges: the head, the relation, the tail, and those that say more about them."""

from collections.abc import Collection
from typing import NamedTuple

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.layouts import (
    INTERACTS,
    KGTRAIN_OUTPUT,
    PLAIN,
    RECBOLE,
    TYPED_ON_REQUEST,
    LayoutMatch,
    best_matches,
    find_layout,
    is_index,
    is_measure,
    is_negation,
    is_output_header,
    is_weight,
    matches,
    normalized,
    role_matches,
)
from kgtrain.data.formats.table import TableHeader
from kgtrain.errors import InputError
from kgtrain.kg.graph import ROLES

_PAIRS_REMEDY = (
    "If this is a list of pairs, set data.relation to a name for their relation, and data.weight if they have weights."
)


class EdgeColumns(NamedTuple):
    """Positions from 0, by role."""

    triple: dict[str, int]  # without the relation, for a list of pairs
    weight: int | None
    layout: str = PLAIN
    details: dict[str, int] = {}  # noqa: RUF012 # the layout's other columns, such as head_type
    ids_are_per_type: bool = False
    relation: str | None = None  # of every row, for a list of pairs


def choose_columns(
    config: DataConfig, header: TableHeader, others: Collection[int | None], *, needs_weight: bool
) -> EdgeColumns:
    """`others` are the columns that data.truth and data.time name.

    Only training files need the weights that the settings ask for.
    """
    weight = _weight_column(config, header, needs_weight)
    if config.columns and not config.layout:
        triple = _given_columns(config, header)
        return EdgeColumns(triple, None if weight in triple.values() else weight, relation=config.relation)
    if is_output_header(header.names) and not (config.layout or config.relation):
        return EdgeColumns({role: position for position, role in enumerate(ROLES)}, weight, KGTRAIN_OUTPUT)

    match = find_layout(header, config.layout)
    if match and match.layout.name == RECBOLE and not config.columns:
        config = config.model_copy(update={"relation": _recbole_relation(config, match)})
    if config.columns:
        triple = _given_columns(config, header)
    elif match:
        triple = _layout_columns(config, header, match)
    else:
        triple = _well_known_columns(config, header, weight, others)
    weight = None if weight in triple.values() else weight
    if match is None:
        return EdgeColumns(triple, weight, relation=config.relation)
    details = {role: column for role, column in match.columns.items() if role not in ROLES}
    # data.types and data.type_separator give each name one type, so the names are distinct already.
    is_per_type = match.layout.ids_are_per_type and not (config.types or config.type_separator)
    return EdgeColumns(triple, weight, match.layout.name, details, is_per_type, config.relation)


def time_column(config: DataConfig, header: TableHeader) -> int | None:
    """A file of side facts may lack it. RecBole's `timestamp:float` also goes by its name alone."""
    if not (name := config.time_column):
        return None
    position = header.position(name)
    return header.position(f"{name}:float") if position is None else position


def _recbole_relation(config: DataConfig, match: LayoutMatch) -> str | None:
    """data.relation names the interactions, and is not meant for the facts that are linked to them."""
    if "relation" in match.columns:
        return None if config.links else config.relation
    return config.relation or INTERACTS


def unused_types(config: DataConfig, header: TableHeader, columns: EdgeColumns) -> dict[str, int]:
    """The type columns that only data.layout=typed would use. They still show if an id has two types."""
    if config.layout or config.columns or columns.layout == KGTRAIN_OUTPUT:
        return {}
    for match in matches([TYPED_ON_REQUEST], header.names):
        if all(match.columns[end] == columns.triple[end] for end in ("head", "tail")):
            return {role: match.columns[role] for role in ("head_type", "tail_type")}
    return {}


def _wanted_roles(config: DataConfig) -> tuple[str, ...]:
    return ("head", "tail") if config.relation else ROLES


def _weight_column(config: DataConfig, header: TableHeader, is_needed: bool) -> int | None:
    if config.weight is None:
        names = config.columns if len(config.columns) > 3 else header.names
        return next((column for column, name in enumerate(names[: header.width]) if is_weight(name)), None)
    if config.weight.lower() == "none":
        return None
    return header.find(config.weight, "data.weight") if is_needed else header.position(config.weight)


def _given_order(config: DataConfig, header: TableHeader) -> list[int] | None:
    """Where `data.columns` lists the roles in the file's order: `htr`, or `_,head,relation,tail` without a header."""
    words, roles = [word.lower() for word in config.columns], _wanted_roles(config)
    if len(words) == 1 and sorted(words[0]) == sorted(role[0] for role in roles):
        return [words[0].index(role[0]) for role in roles]
    if all(words.count(role) == 1 for role in roles) and (not header.names or len(words) > len(roles)):
        return [words.index(role) for role in roles]
    return None


def _given_columns(config: DataConfig, header: TableHeader) -> dict[str, int]:
    if all(map(str.isdecimal, config.columns)) and not set(config.columns) <= set(header.names):
        header = TableHeader((), range(header.width), header.where)  # They are positions, though pandas has such names.
    roles = _wanted_roles(config)
    chosen = _given_order(config, header) or [header.find(name, "data.columns") for name in config.columns]
    if len(set(chosen)) == len(chosen) == len(roles) and max(chosen) < header.width:
        return dict(zip(roles, chosen, strict=True))
    if config.relation:
        raise InputError(f"{header.where}: with data.relation, data.columns must name two columns: head and tail.")
    raise InputError(
        f"{header.where}: data.columns must name three different columns: head, relation and tail. {_PAIRS_REMEDY}"
    )


def _layout_columns(config: DataConfig, header: TableHeader, match: LayoutMatch) -> dict[str, int]:
    relations = [match.columns["relation"]] if "relation" in match.columns else best_matches(header.names, "relation")
    if config.relation:
        _check_is_pairs(header, relations)
        return {end: match.columns[end] for end in ("head", "tail")}
    if not relations:
        raise _no_relation(header)
    if len(relations) > 1:
        raise _ambiguous(config, header)
    return {"head": match.columns["head"], "relation": relations[0], "tail": match.columns["tail"]}


def _well_known_columns(
    config: DataConfig, header: TableHeader, weight: int | None, others: Collection[int | None]
) -> dict[str, int]:
    """A role that no name gives goes to the next free column, if just enough are free."""
    roles = _wanted_roles(config)
    named = role_matches(["" if column in others else name for column, name in enumerate(header.names)])
    if config.relation:
        _check_is_pairs(header, named.pop("relation"))
    taken = [column for columns in named.values() for column in columns]
    unmarked = (column for column in header.used if not is_negation(header.name(column)))
    free = [column for column in unmarked if column not in (weight, *others, *taken)]
    if header.names and len(free) + len(taken) > len(roles):
        free = [column for column in free if column >= len(header.names) or not is_index(header.names[column])]
    count = len(free) + len(taken)
    if not config.relation and named["head"] and named["tail"] and not named["relation"]:
        if all(is_measure(header.name(column)) for column in free):
            raise _no_relation(header)
    elif count < len(roles):
        raise InputError(
            f"{header.where}: a triple needs a head, a relation and a tail, and this has {count} columns"
            f"{f' ({header.described})' if header.names else ''}. If the separator was missed, set data.delimiter. "
            f"{_PAIRS_REMEDY}{header.hint}"
        )
    has_tie = any(len(columns) > 1 for columns in named.values())
    if has_tie or len(taken) < len(roles) < count or _may_be_provenance(header, named, free):
        raise _ambiguous(config, header)
    return {role: named[role][0] if named[role] else free.pop(0) for role in roles}


def _may_be_provenance(header: TableHeader, named: dict[str, list[int]], free: list[int]) -> bool:
    """In `drug, relation, target, source` the head is more likely the first column than the last."""
    if not all(named.values()) or normalized(header.names[named["head"][0]]) != "source":
        return False
    others = [columns[0] for role, columns in named.items() if role != "head"]
    leading = [column for column in free if column < min(others) and normalized(header.name(column)) != "id"]
    return bool(leading) and named["head"][0] > max(others)


def _check_is_pairs(header: TableHeader, relations: list[int]) -> None:
    """A `type` or a `label` can be many things. Any other such name is surely the relation's."""
    if names := [
        header.names[column] for column in relations if normalized(header.names[column]) not in ("type", "label")
    ]:
        raise InputError(
            f"{header.where}: data.relation is for a list of pairs, and this has the column {names[0]!r}. "
            "Unset it, or set data.columns to the head and the tail alone."
        )


def _no_relation(header: TableHeader) -> InputError:
    return InputError(
        f"{header.where}: {header.described}, and no column holds a relation. {_PAIRS_REMEDY} "
        "Otherwise set data.columns."
    )


def _ambiguous(config: DataConfig, header: TableHeader) -> InputError:
    roles, example = ("head and the tail", "1,2") if config.relation else ("head, the relation and the tail", "1,2,3")
    return InputError(
        f"{header.where}: {header.described}, so which are the {roles} is ambiguous. Set data.columns, such as "
        f"data.columns={example}, and data.weight if one holds weights, or data.truth if one marks rows as false."
        f"{header.hint}"
    )
