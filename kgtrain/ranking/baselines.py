"""Rankings that need no model: by an entity's degree, and by how often it answers the query's relation."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph, pieces
from kgtrain.kg.known import Queries, positions_in
from kgtrain.ranking.task import RankingTask
from kgtrain.tables.store import row_blocks

_TRIPLES_AT_ONCE = 2**23
_QUERIES_AT_ONCE = 1024


class Popularity(NamedTuple):
    """One order of the entities, for some queries."""

    queries: np.ndarray  # ascending positions
    scores: np.ndarray  # (entities,) counts; valid until the next is asked for
    counted: np.ndarray  # the ascending ids of those whose count is not 0


def by_degree(graph: KnowledgeGraph, queries: Queries) -> Iterator[Popularity]:
    yield Popularity(np.arange(len(queries.anchors)), graph.degrees, np.flatnonzero(graph.degrees))


def by_relation(graph: KnowledgeGraph, queries: Queries) -> Iterator[Popularity]:
    """An entity's score is its number of training triples with the query's relation, on the side that is asked for."""
    scores, order = np.zeros(len(graph.entities), np.int64), np.argsort(queries.relations, kind="stable")
    relations, starts = np.unique(queries.relations[order], return_index=True)
    for triples, asking in zip(_triples_of(graph, relations), np.split(order, starts[1:]), strict=True):
        for head_side, column in ((False, TAIL), (True, HEAD)):
            counted, counts = np.unique(triples[:, column], return_counts=True)
            scores[counted] = counts
            yield Popularity(asking[queries.head_side[asking] == head_side], scores, counted)
            scores[counted] = 0


def _triples_of(graph: KnowledgeGraph, relations: np.ndarray) -> Iterator[np.ndarray]:
    """The training triples of each of the ascending relations. Only a few relations' are copied at a time."""
    rounds = graph.relation_counts[relations].cumsum() // _TRIPLES_AT_ONCE
    for some in np.split(relations, np.flatnonzero(np.diff(rounds)) + 1):
        is_wanted = np.isin(np.arange(len(graph.relations)), some)
        triples = np.concatenate([piece[is_wanted[piece[:, RELATION]]] for piece in pieces(graph.train)])
        yield from np.split(triples[np.argsort(triples[:, RELATION])], graph.relation_counts[some].cumsum()[:-1])


def count_more_popular(task: RankingTask, orders: Iterable[Popularity]) -> np.ndarray:
    """(n, 3) as `Ranker.count_ahead` gives them."""
    counts = np.zeros((len(task.answers), 3), np.int64)
    set_of_query = np.full(len(task.answers), -1)
    for number, (which, _) in enumerate(task.candidate_sets):
        set_of_query[which] = number
    for asking, scores, scored in orders:
        for number in np.setdiff1d(set_of_query[asking], [-1]):
            which, candidates = asking[set_of_query[asking] == number], task.candidate_sets[number].candidates
            of_answers, ordered = scores[task.answers[which]], np.sort(scores[scored[_within(candidates, scored)]])
            below, up_to = (np.searchsorted(ordered, of_answers, side) for side in ("left", "right"))
            zeros = (task.entities if candidates is None else len(candidates)) - len(ordered)
            counts[which, 0], counts[which, 1] = (
                len(ordered) - up_to,
                np.where(of_answers > 0, up_to - below, zeros),
            )
            for part in row_blocks(len(which), 1, _QUERIES_AT_ONCE):
                rows, known = task.excluded.pairs(which[part], 0, task.entities)
                competes, gaps = _within(candidates, known), scores[known] - of_answers[part][rows]
                for column, test in enumerate((gaps > 0, gaps == 0)):
                    counts[which[part], column] -= np.bincount(rows[competes & test], minlength=len(of_answers[part]))
    return counts


def _within(candidates: np.ndarray | None, ids: np.ndarray) -> np.ndarray:
    return np.ones(len(ids), bool) if candidates is None else positions_in(candidates, ids) >= 0


# By their fields in the results.
BASELINES = {"baseline": by_degree, "relation_baseline": by_relation}
BASELINE_TITLES = {"baseline": "by degree alone", "relation_baseline": "by the relation's counts alone"}
