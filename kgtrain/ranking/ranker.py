"""What evaluation, search, probabilities and explanations need of a model: one order of the answers to each query."""

from collections.abc import Iterator, Sequence
from typing import Protocol, Self

from numpy import ndarray

from kgtrain.kg.graph import no_triples
from kgtrain.kg.known import Queries
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.task import ListedTask, RankingTask
from kgtrain.ranking.top import Hits, Search


class CountsAhead(Protocol):
    """The part of a ranker that ranks held-out triples. A model in training has only this: its rows may be sharded."""

    @property
    def reranked(self) -> bool:
        """The field `reranked` of a result."""
        return False

    def answerable(self, trained: TrainedRows) -> TrainedRows:
        """The names that it can be asked about and can list, given those whose rows are trained."""
        return trained

    def out_of_fold(self) -> Self:
        """For the validation triples. If it was fitted on them, each is scored by a part that never saw it."""
        return self

    def count_ahead(self, task: RankingTask) -> ndarray:
        """(n, 3) the candidates above each answer, those tied with it, and the scores that are not finite."""

    def count_ahead_in_lists(self, task: ListedTask) -> ndarray:
        """As `count_ahead`, where each query has its own list of candidates."""


class Ranker(CountsAhead, Protocol):
    """`score`, `count_ahead` and `top` must agree on one order. A subclass inherits defaults for the rest."""

    name: str  # A run's probabilities are stored under it.
    scorer: Scorer  # of the vectors that it builds on

    def score(self, queries: Queries, answers: ndarray) -> ndarray:
        """(n,) the score of each query's answer. Higher is better."""

    def top(self, search: Search) -> Iterator[Hits]:
        """The best hits of each of the search's groups, some whole groups at a time."""

    @property
    def members(self) -> Sequence["Ranker"]:
        """Those of an ensemble, whose agreement `predict` reports."""
        return ()

    @property
    def sides_differ(self) -> bool:
        """Whether a triple can score differently as the answer to its head query and to its tail query."""
        return True

    @property
    def fitted_triples(self) -> ndarray:
        """(n, 3) the held-out triples that it was fitted on, and so may rank too high."""
        return no_triples()

    @property
    def memorised_triples(self) -> ndarray:
        """(n, 3) the triples that it puts first because it knows them."""
        return no_triples()

    def margins(self, queries: Queries, scores: ndarray, baselines: ndarray) -> ndarray:
        """(n,) scores on a scale that calibration can compare across queries, in the same order within each.

        `baselines` has the (n,) log-sum-exp of the vectors' scores for each one's query.
        """
        return scores - baselines
