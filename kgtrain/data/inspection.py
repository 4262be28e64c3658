"""What `kgtrain inspect` finds in a graph before any training."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted
from kgtrain.data.misreadings import are_scores
from kgtrain.data.reading import Reading
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph, pieces
from kgtrain.kg.leaks import held_out_leaks
from kgtrain.kg.timeline import all_times, span_of
from kgtrain.kg.twins import Twins

_SHOWN = 5


def inspect_graph(reading: Reading, config: DataConfig) -> dict[str, Any]:
    graph = reading.graph
    splits, degrees = graph.splits, graph.degrees[graph.degrees > 0]
    held_out = {split: triples for split, triples in splits.items() if split != "train" and len(triples)}
    twins = Twins.of(*splits.values())
    result: dict[str, Any] = {
        "triples": sum(map(len, splits.values())),
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "splits": {split: len(triples) for split, triples in splits.items()},
        "files": [{"split": split, **report.as_json()} for split, files in reading.reports.items() for report in files],
        "sample": [
            list(row)
            for row in zip(*(names.to_pylist() for names in graph.names_of(graph.train[:_SHOWN])), strict=True)
        ],
        "degrees": {
            "min": int(degrees.min()),
            "median": float(np.median(degrees)),
            "mean": float(degrees.mean()),
            "max": int(degrees.max()),
        },
        "top_entities": _commonest(graph.entities, graph.degrees),
        "top_relations": _commonest(graph.relations, graph.relation_counts),
        "duplicates": sum(reading.duplicates.values()),
        "self_loops": sum(
            int((piece[:, HEAD] == piece[:, TAIL]).sum()) for part in splits.values() for piece in pieces(part)
        ),
        "unseen_entities": int((graph.degrees == 0).sum()),
        "unseen_relations": int((graph.relation_counts == 0).sum()),
        "leaks": held_out_leaks(graph),
        "twins": [
            {"relations": graph.relations.take(relations).to_pylist(), "opposite": is_opposite}
            for *relations, is_opposite in twins.pairs
        ],
        "given_away": {split: int(twins.given_away(part, graph.train).sum()) for split, part in held_out.items()},
        "weights": None,
        "times": None,
        "types": None,
        "labels": None if graph.labels is None else pc.sum(pc.not_equal(graph.labels, "")).as_py(),
    }
    if graph.weights is not None:
        result["weights"] = {name: float(getattr(graph.weights, name)()) for name in ("min", "mean", "max")}
    if graph.times is not None:
        first, last = span_of(times := all_times(graph)) or (None, None)
        result["times"] = {"first": first, "last": last, "without": int(np.isnan(times).sum())}
    if graph.types is not None:
        result["types"] = dict(zip(graph.types.names, np.bincount(graph.types.ids).tolist(), strict=True))
    return result | {"warnings": [*column_warnings(graph), *type_warnings(graph, config), *_type_hints(graph)]}


def _commonest(names: Any, counts: np.ndarray) -> dict[str, int]:
    threshold = np.partition(counts, -min(_SHOWN, len(counts)))[-min(_SHOWN, len(counts))]
    top = np.flatnonzero(counts >= threshold)
    top = top[np.argsort(-counts[top], kind="stable")[:_SHOWN]]
    return dict(zip(names.take(top).to_pylist(), counts[top].tolist(), strict=True))


def column_warnings(graph: KnowledgeGraph) -> list[str]:
    """Relations are few, and are never entities. A column with such names is probably theirs."""
    sample = graph.train[:: max(1, len(graph.train) // 2**16)]
    distinct = [np.unique(column) for column in sample.T]
    fewest, other = sorted((HEAD, TAIL), key=lambda column: len(distinct[column]))
    is_few = len(distinct[RELATION]) > max(1.5 * len(distinct[fewest]), 3)
    if not is_few or np.isin(distinct[fewest], distinct[other]).mean() > 0.25:
        return []
    if fewest == TAIL and are_scores(graph.entities.take(distinct[TAIL])):
        return [
            "The tails are decimal numbers. If this is a list of pairs with scores, set data.relation to a name for "
            "their relation, and data.weight=3 or data.columns=1,2."
        ]
    role, order = ("head", "rht") if fewest == HEAD else ("tail", "htr")
    return [
        f"The columns look swapped: the relation column has more distinct names than the {role} column. "
        f"If the relation stands there, set data.columns={order}."
    ]


def type_warnings(graph: KnowledgeGraph, config: DataConfig) -> list[str]:
    """An export writes `Gene::` for every gene whose id is missing, which makes one hub of them all."""
    if not (separator := config.type_separator):
        return []
    position = pc.find_substring(graph.entities, separator).to_numpy()
    rest = pc.binary_length(graph.entities).to_numpy() - position - len(separator.encode())
    if not len(odd := graph.entities.filter((position == 0) | (rest == 0))):
        return []
    examples = ", ".join(map(repr, odd[:3].to_pylist()))
    return [f"Nothing stands on one side of {separator!r} in {counted(len(odd), 'name')}: {examples}. Check the ids."]


def _type_hints(graph: KnowledgeGraph) -> list[str]:
    if graph.types is None and pc.all(pc.match_substring(graph.entities[:10000], "::")).as_py():
        return ["The names seem to start with a type. To use it, set data.type_separator=::"]
    return []
