"""`kgtrain explain`: a triple's rank, and the paths behind it."""

from typing import Any

import numpy as np
import pyarrow as pa

from kgtrain.data.lookup import warn_of_odd_types
from kgtrain.errors import check_choice, check_top
from kgtrain.evidence.explaining import Explainer, path_as_json, path_text
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.inference.scoring import warn_of_fitted_triples
from kgtrain.kg.graph import KnowledgeGraph, names_array
from kgtrain.kg.known import Queries
from kgtrain.ranking.ranker import Ranker
from kgtrain.ranking.scorer import NonFiniteScoreError
from kgtrain.ranking.task import CandidateSet, RankingTask


def explanation(run: LoadedRun, ranker: Ranker, triple: np.ndarray, top: int, side: str) -> dict[str, Any]:
    check_top(top)
    check_choice("side", side, ("tail", "head"))
    graph, relation, explainer = run.graph, int(triple[1]), run.explainer
    _warn_of_types(graph, triple)
    ranking = _score_and_rank(run, ranker, triple, side)
    warn_of_fitted_triples(ranker, triple[None])
    paths = explainer.paths(triple, top, head_side=side == "head")
    names, labels = [each[0].as_py() for each in graph.names_of(triple[None])], graph.labels_of(triple[::2]).to_pylist()
    return {
        **dict(zip(("head", "relation", "tail", "head_label", "tail_label"), names + labels, strict=True)),
        "side": side,
        **ranking,
        "split": _split_of(graph, triple) if ranking["known"] else None,
        "reranked": ranker.reranked,
        "features": _part_of_features(run, ranker, triple, side),
        "paths": [path_as_json(graph, relation, path) for path in paths.strongest],
        "paths_found": paths.found,
        "searched_all": paths.is_whole,
        "shortest": explainer.limits.shortest,
        "longest": explainer.limits.longest,
    }


def _part_of_features(run: LoadedRun, ranker: Ranker, triple: np.ndarray, side: str) -> dict[str, Any] | None:
    """None unless the ranker uses features, and has the triple on its shortlist."""
    if not (ranker.reranked and run.shortlister and run.shortlister.uses_features):
        return None
    query, answer = Queries.one_side(triple[None], side)
    others = run.index.known(query).pairs(np.zeros(1, np.int64), 0, 2**31)[1]
    if not (ranks := run.shortlister.ranks_with_and_without_features(query, int(answer[0]), others)):
        return None
    is_cold = bool((run.graph.degrees[triple[::2]] == 0).any())
    return {"carried": is_cold or ranks[1] >= 2 * ranks[0], "rank_without": None if is_cold else ranks[1]}


def _warn_of_types(graph: KnowledgeGraph, triple: np.ndarray) -> None:
    if graph.types is not None:
        for end, entity, allowed in zip(("head", "tail"), triple[::2], graph.relation_types, strict=True):
            warn_of_odd_types(graph, entity[None], allowed[triple[1]], end)


def _split_of(graph: KnowledgeGraph, known: np.ndarray) -> str:
    """For a triple that is known to be in some split, which saves a search of the training triples."""
    return next((split for split in ("valid", "test") if (graph.splits[split] == known).all(1).any()), "train")


def _score_and_rank(run: LoadedRun, ranker: Ranker, triple: np.ndarray, side: str) -> dict[str, Any]:
    """Among what `predict` would list: the entities of the relation's types, less known answers and nonsense."""
    graph, only = run.graph, np.zeros(1, np.int64)
    query, answer = Queries.one_side(triple[None], side)
    known, candidates = run.index.known(query), None
    if graph.types is not None:
        candidates = np.flatnonzero(graph.relation_types[int(side == "tail"), triple[1]][graph.types.ids])
    nonsense = run.nonsense(ranker)
    loop = query.anchors[nonsense.contains(query, query.anchors)]
    excluded = known.with_cells(only, np.concatenate([answer, loop, nonsense.entities]))
    candidate_sets = [CandidateSet(only, candidates)]
    task = RankingTask(query, answer, excluded, candidate_sets, len(graph.entities), filtered=True)
    above, level, not_finite = ranker.count_ahead(task)[0].tolist()
    if not_finite:
        raise NonFiniteScoreError
    rank = 1 + above + (level / 2 if level % 2 else level // 2)
    score = float(str(ranker.score(query, answer)[0]))  # An fp32 score keeps its few digits.
    return {"score": score, "rank": rank, "known": bool(known.contains(only, answer)[0])}


def with_evidence(
    table: pa.Table, graph: KnowledgeGraph, explainer: Explainer, triples: np.ndarray, head_side: bool
) -> pa.Table:
    """With each row's best path and its rule's confidence. Both are empty where there is no path."""
    best = [explainer.paths(triple, 1, head_side=head_side).strongest for triple in triples]
    texts = names_array([path_text(graph, paths[0]) if paths else "" for paths in best])
    confidences = pa.array([round(paths[0].confidence, 4) if paths else None for paths in best], pa.float64())
    return table.append_column("evidence", texts).append_column("confidence", confidences)
