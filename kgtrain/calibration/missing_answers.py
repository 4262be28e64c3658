"""How likely each query is to gain an answer, judged by the training triples alone.

This is the estimate of Good and Turing. Take one triple out of the graph, and its query has one answer fewer. So the
queries with k + 1 answers tell how often a query with k answers lacks one. A query with no answer is judged by the
other relations of its anchor, which say what kind of thing that is.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from kgtrain.evidence.adjacency import Adjacency, steps_of
from kgtrain.kg.known import Queries, spans

# What is added to each count, so that nothing is impossible.
_PRIOR = 0.1
_BANDS = 33


class _Rates(NamedTuple):
    """Of one step: the answers that a query would gain if the graph were twice as large."""

    per_answer: ndarray  # (bands,) by the band of its number of answers
    log_beside: ndarray  # (steps,) for a query without answers, whose anchor has that other step


def _bands(counts: ndarray) -> ndarray:
    """0 for 0, 1 for 1, 2 for 2 and 3, 3 for 4 to 7, and so on."""
    return np.frexp(counts)[1]


class MissingAnswers:
    def __init__(self, adjacency: Adjacency) -> None:
        self._adjacency, self._holders = adjacency, np.bincount(adjacency.steps)
        self._by_step = np.argsort(adjacency.steps.astype(np.min_scalar_type(len(self._holders))), kind="stable")
        self._rates = cache(self._rates_of)

    def log_chances(self, queries: Queries) -> ndarray:
        """(n,) the logarithm of the chance that the next triple to be found answers each query."""
        steps, rates = steps_of(queries), np.empty(len(queries.anchors))
        order = np.argsort(steps, kind="stable")
        for which in filter(len, np.split(order, np.flatnonzero(np.diff(steps[order])) + 1)):
            rates[which] = self._expected_gains(queries.anchors[which], int(steps[which[0]]))
        return np.log(rates / (len(self._adjacency.neighbours) / 2)).clip(max=0)

    def _expected_gains(self, anchors: ndarray, step: int) -> ndarray:
        rates, (owners, groups) = self._rates(step), self._groups_of(anchors)
        their_steps, count = self._adjacency.steps[groups], len(anchors)
        answers = np.bincount(owners, self._sizes(groups) * (their_steps == step), count)
        others = np.bincount(owners, minlength=count)
        by_kind = np.exp(np.bincount(owners, rates.log_beside[their_steps], count) / others.clip(1))
        return np.select([answers > 0, others > 0], [answers * rates.per_answer[_bands(answers)], by_kind], _PRIOR)

    def _rates_of(self, step: int) -> _Rates:
        groups = self._by_step[self._holders[:step].sum() : self._holders[: step + 1].sum()]
        sizes = self._sizes(groups)
        gained, held = (np.bincount(_bands(counts), sizes, _BANDS) for counts in (sizes - 1, sizes))
        owners, beside = self._groups_of(np.searchsorted(self._adjacency.first_group, groups, "right") - 1)
        first_answers, answered = (
            np.bincount(self._adjacency.steps[beside], weights, len(self._holders))
            for weights in (sizes[owners] == 1, None)
        )
        log_beside = np.log((first_answers + _PRIOR) / (self._holders - answered + 1))
        return _Rates((gained + _PRIOR) / (held + _PRIOR), log_beside)

    def _groups_of(self, entities: ndarray) -> tuple[ndarray, ndarray]:
        """The adjacency's groups of these entities: the position of each one's entity, and its number."""
        starts, stops = self._adjacency.first_group[entities], self._adjacency.first_group[entities + 1]
        return np.repeat(np.arange(len(entities)), stops - starts), spans(starts, stops)

    def _sizes(self, groups: ndarray) -> ndarray:
        return self._adjacency.first_edge[groups + 1] - self._adjacency.first_edge[groups]
