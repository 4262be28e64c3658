"""Signs, in a graph that has been read, that its file was taken for something that it is not."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.console import log
from kgtrain.data.formats.layouts import DIRECTIONS, PLAIN, are_numbered, best_matches, known_roles, normalized
from kgtrain.data.formats.report import FileReport
from kgtrain.errors import InputError
from kgtrain.kg.graph import RELATION, KnowledgeGraph

_NUMBER = r"^[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?$"
_MARK = r"^(true|false|-?1|0)$"


def _all_match(names: pa.LargeStringArray, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(names, pattern, ignore_case=True)).as_py()


def are_scores(names: pa.LargeStringArray) -> bool:
    """Numbers, and not all of them whole."""
    return _all_match(names, _NUMBER) and not _all_match(names, r"^[-+]?\d+$")


def check_relations(graph: KnowledgeGraph, report: FileReport, config: DataConfig) -> None:
    """Refuse a column that only came to be the relation for want of a better one, and holds something else."""
    header, columns = report.detected.get("header"), report.detected.get("columns", {})
    if config.columns or not header or "relation" not in columns or report.detected["layout"] != PLAIN:
        return
    name = columns["relation"]
    if isinstance(name, int):
        name = ["", *header][name] if name <= len(header) else ""
    if not best_matches(header, "relation") and not are_numbered(header) and are_scores(graph.relations):
        found, remedy = "decimal numbers", f"and data.weight={name} if these are weights"
    elif normalized(name) == "type" and _all_match(graph.relations, f"^({'|'.join(DIRECTIONS)})$"):
        found, remedy = "directions", "or data.layout=gephi if a column named label holds the relation"
    elif normalized(name) == "label" and len(graph.relations) == 2 and _all_match(graph.relations, _MARK):
        found, remedy = "marks of true and false", f"or data.truth={name} if another column holds the relation"
    else:
        return
    raise InputError(
        f"{report.path}: the header is {', '.join(header):.200}, and {name!r} holds {found}, which are no relations. "
        f"Set data.relation to a name for a list of pairs, {remedy}. data.columns can insist on this reading."
    )


def check_header(graph: KnowledgeGraph, report: FileReport, config: DataConfig) -> None:
    """Refuse a header such as `source, feeds, target` if `feeds` is a relation, since it may well be a triple."""
    header = report.detected.get("header") or []
    if config.header is not None or report.detected.get("format") != "delimited" or len(header) != 3:
        return
    is_named = header[1] in config.columns
    if known_roles(header) == 2 and not is_named and pc.index(graph.relations, header[1]).as_py() >= 0:
        raise InputError(
            f"{report.path} starts with {', '.join(header):.200}, which looks like a header, but {header[1]!r:.60} "
            "is a relation too. Set data.header to true or false."
        )


def warn_of_unknown_header(graph: KnowledgeGraph, report: FileReport, config: DataConfig) -> None:
    """A header whose words are not well known reads as a triple whose names occur nowhere else."""
    if config.header is not None or report.detected.get("format") != "delimited" or report.detected["header"]:
        return
    (head, relation, tail), rest = graph.train[0], graph.train[1 : 2**20]
    if config.relation:
        is_odd = len(rest) > len(graph.entities)
    else:
        is_odd = len(rest) > 3 * len(graph.relations) and relation not in rest[:, RELATION]
    if is_odd and not np.isin(rest[:, ::2], [head, tail]).any():
        row = [graph.entities[head].as_py(), graph.relations[relation].as_py(), graph.entities[tail].as_py()]
        log.warning("%s starts with %s, read as a triple. If it is a header, set data.header=true.", report.path, row)
