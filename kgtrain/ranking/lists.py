"""Recall@K and NDCG@K of the lists that `predict` would give: one for each distinct query, with all its answers.

No list is built. An answer's place follows from the number of wrong candidates ahead of it, and from the query's other
answers. So whatever can count, such as a model in shards, can be measured.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray

from kgtrain.errors import InputError
from kgtrain.kg.known import KnownAnswers, Queries
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.ranking.baselines import BASELINES, count_more_popular
from kgtrain.ranking.evaluation import Evaluation, sample_positions
from kgtrain.ranking.intervals import interval
from kgtrain.ranking.ranker import CountsAhead
from kgtrain.ranking.scorer import NonFiniteScoreError
from kgtrain.ranking.task import RankingTask

# By a metric's name, its (lists,) values.
ListValues = Mapping[str, ndarray]


def lengths_of(metric: str) -> list[int]:
    """The K of a value of `eval.metric`, if it has one."""
    return [int(length) for length in metric.split("@")[1:]]


class TopLists:
    """Lists are in the order of their first triples, so those of two graphs with the same triples pair up."""

    def __init__(self, evaluation: Evaluation, trained: TrainedRows, lengths: Iterable[int], metric: str) -> None:
        """`metric` is the one that the run follows."""
        self._evaluation, self._trained, self._metric = evaluation, trained, metric
        self.lengths = sorted(set(lengths))
        queries, answers = Queries.both_sides(triples := evaluation.unsampled_triples)
        asked = np.flatnonzero(evaluation.protocol.asks_of(evaluation.graph, triples).ravel())
        _, firsts, of_answer = np.unique(queries.keys[asked], return_index=True, return_inverse=True)
        of_answer, self._unsampled = np.argsort(np.argsort(firsts))[of_answer], len(firsts)
        # A sample of triples would leave a query only some of its answers. So whole queries are drawn.
        sample = sample_positions(len(firsts), max(1, round(evaluation.sampled_share * len(firsts))))
        chosen = np.arange(len(asked)) if sample is None else np.flatnonzero(np.isin(of_answer, sample))
        chosen = chosen[np.unique(of_answer[chosen] << 32 | answers[asked[chosen]], return_index=True)[1]]
        self._queries, self._answers = queries.take(asked[chosen]), answers[asked[chosen]]
        _, self._starts, self._list_of = np.unique(of_answer[chosen], return_index=True, return_inverse=True)
        self._distinct = self._queries.take(self._starts)

    @classmethod
    def for_metric(cls, evaluation: Evaluation, trained: TrainedRows, metric: str) -> "TopLists | None":
        return cls(evaluation, trained, lengths, metric) if (lengths := lengths_of(metric)) else None

    @cached_property
    def _task(self) -> RankingTask:
        evaluation, graph, queries = self._evaluation, self._evaluation.graph, self._queries
        loopless = self._distinct.take(~graph.has_self_loops[self._distinct.relations])
        hidden = evaluation.known_triples if evaluation.protocol.filtered else [queries.triples(self._answers)]
        excluded = KnownAnswers.find(queries, [*hidden, loopless.triples(loopless.anchors)], len(graph.entities))
        among = evaluation.candidates
        if not self._trained.entities.all():
            among = np.flatnonzero(self._trained.entities) if among is None else among[self._trained.entities[among]]
        sets = list(evaluation.candidate_sets(queries, among))
        return RankingTask(queries, self._answers, excluded, sets, len(graph.entities), evaluation.protocol.filtered)

    @cached_property
    def _can_be_listed(self) -> ndarray:
        """(answers,) False for those that `predict` never lists. They are misses."""
        queries, answers = self._queries, self._answers
        is_loop = (answers == queries.anchors) & ~self._evaluation.graph.has_self_loops[queries.relations]
        return self._trained.entities[answers] & ~is_loop & ~self._evaluation.has_odd_type(queries, answers)

    @cached_property
    def _can_be_asked(self) -> ndarray:
        """(lists,) False where `predict` refuses the query. Popularity still has a list for it."""
        return self._trained.entities[self._distinct.anchors] & self._trained.relations[self._distinct.relations]

    def values(self, ranker: CountsAhead) -> ListValues:
        if (counts := ranker.count_ahead(self._task))[:, 2].any():
            raise NonFiniteScoreError
        return self._values(counts, self._can_be_listed & self._can_be_asked[self._list_of])

    def _values(self, counts: ndarray, is_listed: ndarray) -> ListValues:
        lists, (first, stop) = self._places(counts[is_listed, :2], self._list_of[is_listed])
        sizes, values = np.bincount(self._list_of), {}
        for length in self.lengths:
            length_within = min(length, self._task.entities)
            gains = np.append(0, np.cumsum(1 / np.log2(2 + np.arange(length_within))))
            low, high = first.clip(max=length_within), stop.clip(max=length_within)
            hits, gained = (
                np.bincount(lists, part / (stop - first), len(sizes)) for part in (high - low, gains[high] - gains[low])
            )
            values[f"recall@{length}"] = hits / sizes
            values[f"ndcg@{length}"] = gained / gains[sizes.clip(max=length_within)]
        return values

    def _places(self, counts: ndarray, lists: ndarray) -> tuple[ndarray, tuple[ndarray, ndarray]]:
        """Each answer's list, and the range of places from 0 in which it is equally likely to stand."""
        # Answers of one query with equal counts lie between the same wrong candidates, or tie with the same ones.
        groups, sizes = np.unique(np.column_stack([lists, counts]), axis=0, return_counts=True)
        lists, above, level = groups.T
        before = sizes.cumsum() - sizes
        first = above + before - before[np.searchsorted(lists, lists)]
        ties = self._evaluation.protocol.ties
        stop, first = first + sizes + level * (ties != "optimistic"), first + level * (ties == "pessimistic")
        return lists.repeat(sizes), (first.repeat(sizes), stop.repeat(sizes))

    def added_to(self, result: dict[str, Any], values: ListValues) -> dict[str, Any]:
        """An `Evaluation.report`, with these metrics beside the MRR, in each of its baselines and breakdowns too."""
        graph, distinct = self._evaluation.graph, self._distinct
        others = {
            name: self._values(count_more_popular(self._task, orders(graph, self._queries)), self._can_be_listed)
            for name, orders in BASELINES.items()
            if name in result
        }

        def extended(row: dict[str, Any], which: ndarray) -> dict[str, Any]:
            baselines = {name: row[name] | _means(theirs, which) for name, theirs in others.items()}
            return row | _means(values, which) | baselines

        result = extended(result, np.arange(len(self._starts)))
        if rows := result.get("by_side"):
            sides = {"head": distinct.head_side, "tail": ~distinct.head_side}
            result["by_side"] = {side: extended(row, np.flatnonzero(sides[side])) for side, row in rows.items()}
        if rows := result.get("by_relation"):
            order = np.argsort(distinct.relations, kind="stable")
            relations, starts = np.unique(distinct.relations[order], return_index=True)
            parts = dict(zip(graph.relations.take(relations).to_pylist(), np.split(order, starts[1:]), strict=True))
            result["by_relation"] = {name: extended(row, parts.get(name, order[:0])) for name, row in rows.items()}
        counts = {"lists_chosen": self._unsampled, "lists_refused": int((~self._can_be_asked).sum())}
        return result | counts | {"metric": self._metric}


def _means(values: ListValues, which: ndarray) -> dict[str, Any]:
    """None for a part of a breakdown that a sample has no list of."""
    means: dict[str, Any] = {"lists": len(which)}
    for name, each in values.items():
        means[name] = float(each[which].mean()) if len(which) else None
        means[f"{name}_interval"] = interval_by_list(each[which], (0.0, 1.0)) if len(which) else None
    return means


def interval_by_list(values: ndarray, bounds: tuple[float, float]) -> list[float]:
    return interval(values, np.arange(len(values)), bounds)


def checked_lengths(lengths: Sequence[int]) -> Sequence[int]:
    for length in lengths:
        if isinstance(length, bool) or not isinstance(length, int | np.integer) or length < 1:
            raise InputError(f"--at cannot be {length!r}. It should be the length of a list, which is 1 or more.")
    return lengths
