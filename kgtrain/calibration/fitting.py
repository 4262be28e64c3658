"""Fitting a run's maps from scores to probabilities, and what is stored of them."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from kgtrain.calibration.classification import classification
from kgtrain.calibration.false_triples import corrupted
from kgtrain.calibration.features import FeatureExtractor, ScoreFeatures
from kgtrain.calibration.odds import OddsMap, next_batch_chances, probabilities
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.known import Queries
from kgtrain.kg.learned import Learned
from kgtrain.ranking.ranker import Ranker

FEWEST, _MOST, _FOLDS = 10, 20_000, 5


def map_name(ranker: Ranker, side: str) -> str:
    return f"{ranker.name}.{side}"


class Calibration(NamedTuple):
    maps: dict[str, OddsMap]  # by `map_name`
    false_triples: ndarray  # (n, 3) those that were given
    summary: dict[str, Any]  # with the base rate, and the file of the re-ranker that it was fitted to

    def as_arrays(self) -> dict[str, ndarray]:
        description = json.dumps({"maps": list(self.maps), "summary": self.summary}).encode()
        parts = {
            f"{name}.{key}": part.numpy() for name, odds in self.maps.items() for key, part in odds._asdict().items()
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

    @property
    def is_of_lists(self) -> bool:
        """Whether it was fitted on what `predict` lists, and not on false triples. It then has no base rate."""
        return self.summary["negatives"] == "listed"

    @property
    def given_base_rate(self) -> float | None:
        """The user's. An older calibration has only the one that it used, and keeps that meaning."""
        return self.summary.get("given_base_rate", self.summary["base_rate"])

    def of_ranker(self, ranker: Ranker) -> "Calibration":
        """Without the maps of other rankers."""
        names = [map_name(ranker, side) for side in ("tail", "head")]
        return self._replace(maps={name: self.maps[name] for name in names if name in self.maps})

    def probabilities(self, ranker: Ranker, side: str, features: ScoreFeatures) -> ndarray:
        """(n,) for the ranker's scores on that side."""
        log_odds = self.maps[map_name(ranker, side)].log_odds(features)
        return next_batch_chances(log_odds) if self.is_of_lists else probabilities(log_odds, self.summary["base_rate"])


def describe_meaning(summary: dict[str, Any]) -> str:
    if summary["negatives"] == "listed":
        return (
            f"A probability is the chance that a triple is among the next {summary['true']:,} that are found, as the "
            "validation triples were. The graph is incomplete, so the chance that it is true is at least that."
        )
    others = "like the given false triples" if summary["negatives"] == "given" else "random"
    return (
        f"The probabilities assume a base rate of {summary['base_rate']:.3g}: "
        f"that share of the triples you ask about are true, and the others are {others}."
    )


class CalibrationSet:
    """Validation triples, and false triples that are given or else drawn, as the answers on one side."""

    def __init__(self, graph: KnowledgeGraph, given: ndarray | None, side: str) -> None:
        valid = Learned(graph).held_out("valid")
        true = np.random.default_rng(0).permutation(valid)[:_MOST]
        false = corrupted(graph, true, side) if given is None else np.random.default_rng(0).permutation(given)[:_MOST]
        if min(len(true), len(false)) < FEWEST:
            raise InputError(
                f"probabilities are fitted on at least {FEWEST} validation triples and {FEWEST} false ones, and "
                f"there are {len(true)} and {len(false)}. Hold out more triples, or give more after --negatives."
            )
        self.is_true = np.repeat([True, False], [len(true), len(false)])
        self.base_rate = 0.5 if given is None else len(valid) / (len(valid) + len(given))
        self._relations = len(graph.relations)
        self._queries, self._answers = Queries.one_side(np.concatenate([true, false]), side)

    def features(self, extractor: FeatureExtractor, ranker: Ranker) -> ScoreFeatures:
        """Out of fold, since the ranker may have been fitted on the true triples."""
        scores = ranker.out_of_fold().score(self._queries, self._answers)
        return extractor.features(ranker, self._queries, scores).of_the_model()

    def fit(self, features: ScoreFeatures) -> OddsMap:
        return OddsMap.fit(features, self.is_true, self._relations)

    def cross_validated(self, features: ScoreFeatures) -> dict[str, Any]:
        """The metrics, with each triple's probability from a map that was fitted without it."""
        folds, log_odds = np.arange(len(self.is_true)) % _FOLDS, np.empty(len(self.is_true))
        for is_left_out in (folds == fold for fold in range(_FOLDS)):
            fitted = OddsMap.fit(features.take(~is_left_out), self.is_true[~is_left_out], self._relations)
            log_odds[is_left_out] = fitted.log_odds(features.take(is_left_out))
        return classification(probabilities(log_odds, float(self.is_true.mean())), self.is_true)
