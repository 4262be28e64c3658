"""`kgtrain explain`: a triple's rank, and the paths behind it."""

from typing import Any

import numpy as np
import pyarrow as pa

from kgtrain.api.evidence import warn_of_fitted_triples
from kgtrain.api.model_parts import ModelParts
from kgtrain.console import counted, printable
from kgtrain.data.lookup import warn_of_odd_types, warn_of_untrained
from kgtrain.errors import check_choice, check_top
from kgtrain.evidence.explaining import Explainer, path_as_json, path_text
from kgtrain.kg.graph import KnowledgeGraph, names_array
from kgtrain.kg.known import Queries
from kgtrain.ranking.reranking import Reranking
from kgtrain.ranking.scorer import NonFiniteScoreError
from kgtrain.ranking.task import CandidateSet, RankingTask

_KNOWN = {
    "train": "; it is a training triple",
    "valid": "; it is held out for validation",
    "test": "; it is held out for testing",
}


def explanation(parts: ModelParts, triple: np.ndarray, top: int, side: str, *, rerank: bool) -> dict[str, Any]:
    check_top(top)
    check_choice("side", side, ("tail", "head"))
    graph, relation = parts.graph, int(triple[1])
    explainer, reranking = parts.evidence.explainer, parts.evidence.reranking() if rerank else None
    warn_of_untrained(graph, triple[::2], triple[1:2])
    _warn_of_types(graph, triple)
    standing = _standing(parts, triple, side == "head", reranking)
    split = _split_of(graph, triple) if standing["known"] else None
    if reranking and split == "valid":
        warn_of_fitted_triples(1)
    paths = explainer.paths(triple, top, head_side=side == "head")
    names, labels = [each[0].as_py() for each in graph.names_of(triple[None])], graph.labels_of(triple[::2]).to_pylist()
    return {
        **dict(zip(("head", "relation", "tail", "head_label", "tail_label"), names + labels, strict=True)),
        "side": side,
        **standing,
        "split": split,
        "reranked": reranking is not None,
        "paths": [path_as_json(graph, relation, path) for path in paths.strongest],
        "paths_found": paths.found,
        "searched_all": paths.is_whole,
        "shortest": explainer.scope.shortest,
        "longest": explainer.scope.longest,
    }


def _warn_of_types(graph: KnowledgeGraph, triple: np.ndarray) -> None:
    if graph.types is not None:
        for end, entity, allowed in zip(("head", "tail"), triple[::2], graph.relation_types, strict=True):
            warn_of_odd_types(graph, entity[None], allowed[triple[1]], end)


def _split_of(graph: KnowledgeGraph, known: np.ndarray) -> str:
    """The training triples are far more, so they are not searched."""
    return next((split for split in ("valid", "test") if (graph.splits[split] == known).all(1).any()), "train")


def _standing(parts: ModelParts, triple: np.ndarray, head_side: bool, reranking: Reranking | None) -> dict[str, Any]:
    """Among what `predict` would list: the entities of the relation's types, less the other known answers."""
    graph, scorer, only = parts.graph, parts.scorer, np.zeros(1, np.int64)
    query, answer = Queries.one_side(triple[None], "head" if head_side else "tail")
    known, candidates = parts.index.known(query), None
    if graph.types is not None:
        candidates = np.flatnonzero(graph.relation_types[int(not head_side), triple[1]][graph.types.ids])
    task = RankingTask(
        query, answer, known.with_cells(only, answer), [CandidateSet(only, candidates)], len(graph.entities)
    )
    if reranking:
        counts, scores = reranking.count_and_score(scorer, task, is_filtered=True)
    else:
        counts, scores = task.count_ahead(scorer), scorer.score_pairs(query, answer)
    above, level, not_finite = counts[0].tolist()
    if not_finite:
        raise NonFiniteScoreError
    rank = 1 + above + (level / 2 if level % 2 else level // 2)
    return {"score": float(str(scores[0])), "rank": rank, "known": bool(known.contains(only, answer)[0])}


def with_evidence(
    table: pa.Table, graph: KnowledgeGraph, explainer: Explainer, triples: np.ndarray, head_side: bool
) -> pa.Table:
    """With each row's best path and its rule's confidence. Both are empty where there is no path."""
    best = [explainer.paths(triple, 1, head_side=head_side).strongest for triple in triples]
    texts = names_array([path_text(graph, paths[0]) if paths else "" for paths in best])
    confidences = pa.array([round(paths[0].confidence, 4) if paths else None for paths in best], pa.float64())
    return table.append_column("evidence", texts).append_column("confidence", confidences)


def describe_explanation(result: dict[str, Any]) -> str:
    def shown(triple: list[str], labels: list[str]) -> str:
        parts = (name if name == label else f"{label} ({name})" for name, label in zip(triple, labels, strict=True))
        return printable("{}  -[{}]->  {}".format(*parts))

    triple = [result[key] for key in ("head", "relation", "tail")]
    by = "re-ranked by paths" if result["reranked"] else "by the vectors alone"
    lines = [
        shown(triple, [result["head_label"], result["relation"], result["tail_label"]]),
        f"rank {result['rank']:,} among the {result['side']}s, with the score {result['score']:.4f}, {by}"
        + _KNOWN.get(result["split"], ""),
    ]
    for number, path in enumerate(result["paths"], 1):
        lines += ["", f"{number}. {printable(path['rule'])}"]
        lines.append("   confidence {confidence:.3f}; support {support:,} of {tries:,} tries".format_map(path))
        lines += [f"     {shown(*pair)}" for pair in zip(path["triples"], path["labels"], strict=True)]
    least = "up" if result["shortest"] == 1 else result["shortest"]
    within = f"of {least} to {counted(result['longest'], 'step')}"
    if result["paths"]:
        found = ("" if result["searched_all"] else "at least ") + counted(result["paths_found"], "path")
        lines += ["", f"Shown: {len(result['paths']):,} of {found} {within}."]
    elif result["searched_all"]:
        lines += ["", f"There is no path {within} between these two in the training triples."]
    else:
        lines += ["", f"No path {within} was found. The search could follow only some edges of the largest hubs."]
    return "\n".join(lines)
