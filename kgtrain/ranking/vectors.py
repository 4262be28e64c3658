"""The ranker whose order is that of the model's own scores."""

from collections.abc import Iterator, Sequence

from numpy import ndarray

from kgtrain.kg.known import Queries
from kgtrain.ranking.ranker import Ranker
from kgtrain.ranking.scorer import Scorer
from kgtrain.ranking.spreading import SpareDevices, count_on_devices
from kgtrain.ranking.task import ListedTask, RankingTask
from kgtrain.ranking.top import Hits, Search


class VectorRanker(Ranker):
    """For one model, or with an `EnsembleScorer` for several."""

    name = "vectors"

    def __init__(self, scorer: Scorer, spare: SpareDevices | None = None) -> None:
        self.scorer, self._spare = scorer, spare

    def score(self, queries: Queries, answers: ndarray) -> ndarray:
        return self.scorer.score_pairs(queries, answers)

    def count_ahead(self, task: RankingTask) -> ndarray:
        if not self._spare:
            return task.count_ahead(self.scorer)
        devices = [self.scorer.device, *self._spare.devices]
        return count_on_devices(task, self.scorer.model, self.scorer.tables, devices, self._spare.kernels_for)

    def count_ahead_in_lists(self, task: ListedTask) -> ndarray:
        return task.count_ahead(self.scorer)

    def top(self, search: Search) -> Iterator[Hits]:
        return search.run(self.scorer)

    @property
    def members(self) -> Sequence[Ranker]:
        return [VectorRanker(member) for member in self.scorer.members]

    @property
    def sides_differ(self) -> bool:
        return bool(self.scorer.model.config.reciprocal)
