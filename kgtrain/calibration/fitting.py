"""Fitting a run's maps from scores to probabilities, and what is stored of them."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from kgtrain.calibration.calibration import OddsMap, probabilities
from kgtrain.calibration.classification import classification
from kgtrain.calibration.false_triples import corrupted
from kgtrain.calibration.standing import Gauge
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.known import Queries
from kgtrain.ranking.reranking import Reranking
from kgtrain.ranking.scorer import Scorer

_FEWEST, _MOST, _FOLDS = 10, 20_000, 5


def map_name(side: str, *, reranked: bool) -> str:
    return f"{'reranked' if reranked else 'vectors'}.{side}"


class Calibration(NamedTuple):
    maps: dict[str, OddsMap]
    false_triples: ndarray  # (n, 3) those that were given
    summary: dict[str, Any]  # with the base rate, and the file of the re-ranker that it was fitted to

    def as_arrays(self) -> dict[str, ndarray]:
        description = json.dumps({"maps": list(self.maps), "summary": self.summary}).encode()
        parts = {
            f"{name}.{key}": part.numpy() for name, own in self.maps.items() for key, part in own._asdict().items()
        }
        return {"description": np.frombuffer(description, np.uint8), "false_triples": self.false_triples, **parts}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ndarray]) -> "Calibration":
        description = json.loads(arrays["description"].tobytes())
        maps = {
            name: OddsMap(*(torch.from_numpy(arrays[f"{name}.{key}"]) for key in OddsMap._fields))
            for name in description["maps"]
        }
        return cls(maps, arrays["false_triples"], description["summary"])


class Examples:
    """Validation triples, and false triples that are given or else drawn, as the answers on one side."""

    def __init__(self, graph: KnowledgeGraph, given: ndarray | None, side: str) -> None:
        true = np.random.default_rng(0).permutation(graph.valid)[:_MOST]
        false = corrupted(graph, true, side) if given is None else np.random.default_rng(0).permutation(given)[:_MOST]
        if min(len(true), len(false)) < _FEWEST:
            raise InputError(
                f"probabilities are fitted on at least {_FEWEST} validation triples and {_FEWEST} false ones, and "
                f"there are {len(true)} and {len(false)}. Hold out more triples, or give more after --negatives."
            )
        self.is_true = np.repeat([True, False], [len(true), len(false)])
        self.base_rate = 0.5 if given is None else len(graph.valid) / (len(graph.valid) + len(given))
        self._triples, self._relations = np.concatenate([true, false]), len(graph.relations)
        self._queries, self._answers = Queries.one_side(self._triples, side)

    def fit(self, gauge: Gauge, scorer: Scorer, reranking: Reranking | None) -> OddsMap:
        """A re-ranker has to score them out of fold, since it was fitted on the true ones."""
        asked = self._queries, self._answers
        scores = reranking.score_pairs(scorer, *asked, tells_answers=True) if reranking else scorer.score_pairs(*asked)
        self._standings = gauge.standings(scorer, self._queries, scores, reranked=reranking is not None)
        return OddsMap.fit(self._standings, self.is_true, self._relations)

    def out_of_fold(self) -> dict[str, Any]:
        """The metrics of the last `fit`, with each triple's probability from a map that was fitted without it."""
        folds, log_odds = np.arange(len(self._triples)) % _FOLDS, np.empty(len(self._triples))
        for is_left_out in (folds == fold for fold in range(_FOLDS)):
            fitted = OddsMap.fit(self._standings.take(~is_left_out), self.is_true[~is_left_out], self._relations)
            log_odds[is_left_out] = fitted.log_odds(self._standings.take(is_left_out))
        return classification(probabilities(log_odds, float(self.is_true.mean())), self.is_true)
