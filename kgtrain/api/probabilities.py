"""A loaded model's probabilities. Each part is built when it is first used."""

from functools import cached_property

import numpy as np

from kgtrain.api.descriptions import describe_base_rate
from kgtrain.api.evidence import Evidence
from kgtrain.calibration.calibration import OddsMap, probabilities
from kgtrain.calibration.fitting import Calibration, map_name
from kgtrain.calibration.standing import Gauge
from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.known import Queries
from kgtrain.ranking.scorer import Scorer
from kgtrain.runs.attachments import Stored


class Probabilities:
    def __init__(self, graph: KnowledgeGraph, evidence: Evidence, stored: Stored, reranker_file: str | None) -> None:
        self._graph, self._evidence, self._stored, self._reranker_file = graph, evidence, stored, reranker_file
        self.is_absent = not (stored.arrays or stored.damage or stored.stale_run)
        self._has_warned = False

    @cached_property
    def gauge(self) -> Gauge:
        return Gauge(self._graph, self._evidence.adjacency)

    @cached_property
    def _calibration(self) -> Calibration | None:
        return None if self._stored.arrays is None else Calibration.from_arrays(self._stored.arrays)

    def calibration(self, *, reranked: bool) -> Calibration:
        """The stored one, if it is of the scores that are in use."""
        if self._stored.damage:
            raise self._stored.damage
        if self.is_absent:
            raise InputError("this run has no probabilities yet. Fit them with `kgtrain calibrate`.")
        if not self._calibration or (reranked and self._calibration.summary["reranker"] != self._reranker_file):
            changed = "re-ranker" if self._calibration else "model"
            raise InputError(
                f"the probabilities are stale, as the {changed} has changed. Run `kgtrain calibrate` again."
            )
        return self._calibration

    def optional(self, *, reranked: bool) -> Calibration | None:
        """For a command that can do without. A stale one is said, and a damaged one is refused."""
        try:
            return None if self.is_absent else self.calibration(reranked=reranked)
        except InputError as error:
            if error is self._stored.damage:
                raise
            if not self._has_warned:
                log.warning("%s", error)
            self._has_warned = True
            return None

    def log_odds(
        self, odds: OddsMap, scorer: Scorer, queries: Queries, scores: np.ndarray, reranked: bool
    ) -> np.ndarray:
        return odds.log_odds(self.gauge.standings(scorer, queries, scores, reranked=reranked))

    def of_scores(self, scorer: Scorer, queries: Queries, scores: np.ndarray, side: str, reranked: bool) -> np.ndarray:
        """(n,) for the scores of some answers to the queries, which are all of that side."""
        calibration = self.calibration(reranked=reranked)
        log_odds = self.log_odds(calibration.maps[map_name(side, reranked=reranked)], scorer, queries, scores, reranked)
        return probabilities(log_odds, self._stated_base_rate)

    @cached_property
    def _stated_base_rate(self) -> float:
        summary = self.calibration(reranked=False).summary
        log.info("%s", describe_base_rate(summary))
        return summary["base_rate"]
