"""`kgtrain similar`: the nearest neighbours of entities or relations."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from kgtrain.errors import InputError, check_top
from kgtrain.kg.labels import Labels
from kgtrain.ranking.similarity import SimilarityScorer
from kgtrain.ranking.top import ANCHOR, Nonsense, Search


def nearest_neighbours(
    scorer: SimilarityScorer,
    ids: np.ndarray,
    candidates: np.ndarray | None,
    is_trained: np.ndarray,
    top: int,
    kind: str,
    labels: Labels,
) -> Iterator[pa.Table]:
    """`kind` is "entity" or "relation". Nothing is its own neighbour, and no untrained row is anyone's."""
    check_top(top)
    if not len(ids) or (candidates is not None and not len(candidates)):
        raise InputError("no name is left to compare. Check the list.")
    names = labels.graph.entities if kind == "entity" else labels.graph.relations
    nonsense = Nonsense(np.flatnonzero(~is_trained), loopless=np.ones(1, bool))
    search = Search(ids, np.zeros(1, int), candidates, False, {ANCHOR}, top, nonsense=nonsense)
    for hits in search.run(scorer):
        pairs = {"name": ids[hits.queries], "neighbour": hits.candidates}
        table = pa.table(
            {key: names.take(each) for key, each in pairs.items()} | {"score": hits.scores, "rank": hits.ranks}
        )
        for column, each in pairs.items():
            table = labels.of_column(table, column, kind, each)
        yield table
