"""`kgtrain similar`: the nearest neighbours of entities or relations."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from kgtrain.errors import InputError, check_top
from kgtrain.kg.known import KnownAnswers
from kgtrain.kg.labels import Labels
from kgtrain.ranking.similarity import SimilarityScorer
from kgtrain.ranking.top import ANCHOR, Search


def nearest_neighbours(
    scorer: SimilarityScorer, ids: np.ndarray, candidates: np.ndarray | None, top: int, kind: str, labels: Labels
) -> Iterator[pa.Table]:
    """`kind` is "entity" or "relation". Nothing is its own neighbour."""
    check_top(top)
    if not len(ids) or (candidates is not None and not len(candidates)):
        raise InputError("no name is left to compare. Check the list.")
    names = labels.graph.entities if kind == "entity" else labels.graph.relations
    search = Search(
        ids, np.zeros(1, int), candidates, False, {ANCHOR}, top, lambda queries: KnownAnswers.only(queries.anchors)
    )
    for hits in search.run(scorer):
        pairs = {"name": ids[hits.queries], "neighbour": hits.candidates}
        table = pa.table(
            {key: names.take(each) for key, each in pairs.items()} | {"score": hits.scores, "rank": hits.ranks}
        )
        for column, each in pairs.items():
            table = labels.of_column(table, column, kind, each)
        yield table
