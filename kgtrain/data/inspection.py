"""What `kgtrain inspect` finds in a graph before any training."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from kgtrain.data.duplicates import occur_in
from kgtrain.data.graph import HEAD, RELATION, TAIL, KnowledgeGraph, pieces
from kgtrain.data.loading import Reading

_SHOWN = 5


def inspect_graph(reading: Reading) -> dict[str, Any]:
    graph = reading.graph
    splits, degrees = graph.splits, graph.degrees[graph.degrees > 0]
    held_out = {split: triples for split, triples in splits.items() if split != "train" and len(triples)}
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
        "leaks": {split: _leaks(triples, graph.train) for split, triples in held_out.items()},
        "weights": None,
        "types": None,
    }
    if graph.weights is not None:
        result["weights"] = {name: float(getattr(graph.weights, name)()) for name in ("min", "mean", "max")}
    if graph.types is not None:
        result["types"] = dict(zip(graph.types.names, np.bincount(graph.types.ids).tolist(), strict=True))
    copies = [
        f"{leaks['copies']:,} {split} triples are also in train."
        for split, leaks in result["leaks"].items()
        if leaks["copies"]
    ]
    return result | {"warnings": [*column_warnings(graph), *copies, *_type_hints(graph)]}


def _commonest(names: Any, counts: np.ndarray) -> dict[str, int]:
    threshold = np.partition(counts, -min(_SHOWN, len(counts)))[-min(_SHOWN, len(counts))]
    top = np.flatnonzero(counts >= threshold)
    top = top[np.argsort(-counts[top], kind="stable")[:_SHOWN]]
    return dict(zip(names.take(top).to_pylist(), counts[top].tolist(), strict=True))


def _leaks(triples: np.ndarray, train: np.ndarray) -> dict[str, int]:
    """Held-out triples that training holds: as they are, turned round, or turned round under any relation."""
    others = triples[triples[:, HEAD] != triples[:, TAIL]]
    return {
        "copies": int(occur_in(triples, train).sum()),
        "reverses": int(occur_in(others[:, ::-1], train).sum()),
        "reversed_pairs": int(occur_in(others[:, ::-2], train[:, ::2]).sum()),
    }


def column_warnings(graph: KnowledgeGraph) -> list[str]:
    """Relations are few. Where another column has far fewer names, it is probably theirs."""
    sample = graph.train[:: max(1, len(graph.train) // 2**16)]
    distinct = {column: len(np.unique(sample[:, column])) for column in (HEAD, RELATION, TAIL)}
    fewest = min((HEAD, TAIL), key=distinct.__getitem__)
    if distinct[RELATION] <= max(1.5 * distinct[fewest], 3):
        return []
    role, order = ("head", "rht") if fewest == HEAD else ("tail", "htr")
    return [
        f"The columns look swapped: the relation column has more distinct names than the {role} column. "
        f"If the relation stands there, set data.columns={order}."
    ]


def _type_hints(graph: KnowledgeGraph) -> list[str]:
    if graph.types is None and pc.all(pc.match_substring(graph.entities[:10000], "::")).as_py():
        return ["The names seem to start with a type. To use it, set data.type_separator=::"]
    return []
