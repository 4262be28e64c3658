"""`kgtrain score`: the scores of given triples."""

import numpy as np
import pyarrow as pa

from kgtrain.console import counted, log
from kgtrain.errors import check_choice
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import ROLES, KnowledgeGraph
from kgtrain.kg.known import Queries
from kgtrain.kg.labels import Labels
from kgtrain.ranking.ranker import Ranker


def scores(
    run: LoadedRun,
    ranker: Ranker,
    triples: np.ndarray,
    others: pa.Table,
    side: str,
    labels: Labels,
    *,
    probability: bool,
) -> pa.Table:
    """For (n, 3) triples, with the `others` columns of their n rows last."""
    check_choice("side", side, ("tail", "head"))
    warn_of_fitted_triples(ranker, triples)
    if side == "tail" and ranker.sides_differ and {"score", "side"} & set(others.column_names):
        log.warning("these are scores of tail queries. For rows that asked for a head, pass --side head.")
    queries, answers = Queries.one_side(triples, side)
    values = ranker.score(queries, answers)
    table = labels.of_triples(scored_triples(run.graph, triples, values), triples)
    if probability:
        chances = run.probabilities(ranker, side, triples, values)
        if run.calibration(ranker).is_of_lists:  # The fit has seen no self-loop that `predict` would not list.
            chances[run.nonsense(ranker).contains(queries, answers)] = 0
        table = table.append_column("probability", pa.array(chances, from_pandas=True))
    return _with_other_columns(table, others)


def scored_triples(graph: KnowledgeGraph, triples: np.ndarray, scores: np.ndarray) -> pa.Table:
    return pa.table([*graph.names_of(triples), pa.array(scores)], names=[*ROLES, "score"])


def warn_of_fitted_triples(ranker: Ranker, triples: np.ndarray) -> None:
    if len(ranker.fitted_triples) and (count := int(occur_in(triples, ranker.fitted_triples).sum())):
        log.warning(
            "the re-ranker was fitted on %s here, which it may place too high. `eval --split valid` ranks those out "
            "of fold.",
            counted(count, "validation triple"),
        )


def _with_other_columns(table: pa.Table, others: pa.Table) -> pa.Table:
    """A column whose name is taken gets a prefix. A copy of one of the table's labels is left out."""
    for name, column in zip(others.column_names, others.columns, strict=True):
        if name in ("head_label", "tail_label") and name in table.column_names and table[name].equals(column):
            continue
        while name in table.column_names:
            name = f"input_{name}"
        table = table.append_column(name, column)
    return table
