"""How far to trust fold-in: known entities are folded in again from a few of their triples, and asked about others."""

from typing import Any

import numpy as np
from numpy import ndarray

from kgtrain.evidence.adjacency import Adjacency
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.kg.known import Queries
from kgtrain.ranking.evaluation import Evaluation
from kgtrain.ranking.intervals import interval
from kgtrain.ranking.vectors import VectorRanker
from kgtrain.training.folding import types_after

TRIPLES_GIVEN = 1, 2, 3, 5, 10
_MOST_QUERIES = 250


def refolded(run: LoadedRun, evaluation: Evaluation) -> list[dict[str, Any]]:
    """For each number of given triples: the vectors' MRR on the held-out queries whose anchor has that many.

    Each query gets a copy of its anchor, with some of its training triples. `trained_mrr` is that of its own row.
    """
    generator, scorer, task = np.random.default_rng(0), run.vectors.scorer, evaluation.task
    chosen: list[int] = []
    counts: list[int] = []
    given: list[ndarray] = []
    for count in TRIPLES_GIVEN:
        for query in generator.permutation(np.flatnonzero(run.graph.degrees[task.queries.anchors] >= count)):
            if len(edges := _edges(run.adjacency, int(task.queries.anchors[query]), count, generator)) == count:
                copy = Queries(np.full(count, scorer.entities + len(chosen)), edges[:, 0] // 2, edges[:, 0] % 2 == 1)
                chosen.append(query)
                counts.append(count)
                given.append(copy.triples(edges[:, 1]))
            if counts.count(count) == _MOST_QUERIES:
                break
    if not chosen:
        return []
    which, triples = np.array(chosen), np.concatenate(given)
    task, types_of = task.of_queries(which, np.empty(0, np.int64)), None
    if (types := run.graph.types) is not None and run.config.eval.typed:
        types_of = types_after(types.ids, types.ids[task.queries.anchors])
    copies = scorer.extended(run.fold_in.rows(scorer, triples, len(which), types_of))
    as_copies = task._replace(queries=task.queries._replace(anchors=scorer.entities + np.arange(len(which))))
    of_copies, of_trained = (
        1 / evaluation.ranks_from(found, which)
        for found in (VectorRanker(copies).count_ahead(as_copies), run.vectors.count_ahead(task))
    )
    return [
        {
            "triples": count,
            "queries": int(is_of_count.sum()),
            "mrr": float(of_copies[is_of_count].mean()),
            "mrr_interval": interval(
                of_copies[is_of_count], evaluation.triple_of_query[which[is_of_count]], (0.0, 1.0)
            ),
            "trained_mrr": float(of_trained[is_of_count].mean()),
        }
        for count in TRIPLES_GIVEN
        if (is_of_count := np.array(counts) == count).any()
    ]


def _edges(adjacency: Adjacency, entity: int, count: int, generator: np.random.Generator) -> ndarray:
    """(up to count, 2) the step and the neighbour of some of an entity's edges, less self-loops."""
    groups = slice(adjacency.first_group[entity], adjacency.first_group[entity + 1] + 1)
    starts = adjacency.first_edge[groups]
    edges = starts[0] + generator.choice(starts[-1] - starts[0], min(count, starts[-1] - starts[0]), replace=False)
    steps, neighbours = (
        adjacency.steps[groups][np.searchsorted(starts, edges, "right") - 1],
        adjacency.neighbours[edges],
    )
    return np.stack([steps, neighbours], axis=1).astype(np.int64)[neighbours != entity]
