"""A loaded model's paths and re-ranker. Each part is built when it is first used."""

import shlex
from collections.abc import Mapping
from functools import cached_property

from torch import Tensor

from kgtrain.config.schema import RerankConfig
from kgtrain.console import counted, log
from kgtrain.errors import InputError
from kgtrain.evidence.adjacency import Adjacency
from kgtrain.evidence.candidates import CandidateFinder
from kgtrain.evidence.explaining import Explainer
from kgtrain.evidence.reranker import Reranker, Shortlister
from kgtrain.evidence.scope import Scope
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.models.tables import ENTITY
from kgtrain.ranking.reranking import Reranking
from kgtrain.runs.attachments import Stored


class Evidence:
    def __init__(
        self, config: RerankConfig, graph: KnowledgeGraph, tables: Mapping[str, Tensor], stored: Stored
    ) -> None:
        self._config, self._graph, self._tables, self._stored = config, graph, tables, stored

    @cached_property
    def reranker(self) -> Reranker | None:
        arrays, _, damage, stale_run = self._stored
        if damage:
            raise damage
        if stale_run:
            log.warning(
                "the re-ranker is stale, as the model has changed, so the vectors rank alone. Run: kgtrain rerank %s",
                shlex.quote(str(stale_run)),
            )
        return None if arrays is None else Reranker.from_arrays(arrays)

    @cached_property
    def adjacency(self) -> Adjacency:
        if not len(self._graph.train):
            raise InputError("this run has no training triples, and so no paths. Import its model again, with --data.")
        return Adjacency.of(self._graph.train, len(self._graph.entities))

    def finder(self, reranker: Reranker) -> CandidateFinder:
        vectors = self._tables[ENTITY].numpy()
        return CandidateFinder(self._graph, self.adjacency, vectors, reranker.rules, reranker.scope)

    @cached_property
    def _shortlister(self) -> Shortlister | None:
        if not (reranker := self.reranker):
            return None
        if not reranker.combiner:
            log.info("The re-ranker did not beat the vectors, so these rank alone.")
            return None
        log.info("Re-ranked by paths. --no-rerank gives the vectors alone.")
        return Shortlister(self.finder(reranker), reranker.combiner)

    def reranking(self, *, out_of_fold: bool = False) -> Reranking | None:
        """None where the vectors' order holds. `out_of_fold` is for the run's validation triples."""
        if not (shortlister := self._shortlister):
            return None
        return Reranking(self.adjacency.answers, shortlister.out_of_fold if out_of_fold else shortlister.by_all_members)

    @cached_property
    def explainer(self) -> Explainer:
        """Its rules follow from the graph alone, so a run without a sound re-ranker can mine them as it goes."""
        if self._stored.arrays is not None and (reranker := self.reranker):
            return Explainer(self._graph, self.adjacency, reranker.scope, reranker.rules)
        scope = Scope.of(self._config.model_copy(update={"effort": 1.0}), self._graph)
        return Explainer(self._graph, self.adjacency, scope, {})


def warn_of_fitted_triples(count: int) -> None:
    if count:
        log.warning(
            "the re-ranker was fitted on %s here, which it may place too high. `eval --split valid` ranks those out "
            "of fold.",
            counted(count, "validation triple"),
        )
