"""`eval --negatives`: telling held-out triples from false ones."""

import math
from typing import Any

import numpy as np

from kgtrain.calibration.classification import classification
from kgtrain.calibration.fitting import CalibrationSet, map_name
from kgtrain.calibration.odds import OddsMap, probabilities
from kgtrain.config.schema import Config
from kgtrain.console import counted, log
from kgtrain.data.formats.triples import Triples
from kgtrain.data.lookup import NameLookup
from kgtrain.errors import InputError
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.known import Queries
from kgtrain.ranking.evaluation import Evaluation
from kgtrain.ranking.ranker import Ranker


def read_false_triples(lookup: NameLookup, negatives: Triples, reading: Config | None) -> np.ndarray:
    if not len(ids := lookup.triples(negatives, (reading or Config()).data, wants_false=True).ids):
        raise InputError(
            "the negatives have no false triple. Give triples without marks, or some that are marked false."
        )
    return ids.astype(np.int32)


def classified(run: LoadedRun, ranker: Ranker, evaluation: Evaluation, false: np.ndarray) -> dict[str, Any]:
    """The evaluation's triples against those of (n, 3) false ones that its protocol asks for."""
    side = "head" if evaluation.protocol.side == "head" else "tail"
    if run.was_calibrated and not (calibration := run.calibration(ranker)).is_of_lists:
        odds, base_rate = calibration.maps[map_name(ranker, side)], calibration.summary["base_rate"]
        if not evaluation.is_validation:
            false = _without(false, [calibration.false_triples], "the probabilities were fitted on")
    else:
        odds, base_rate = _fitted_map(run, ranker, side)
    false = _without(false, [*evaluation.graph.splits.values(), evaluation.triples], "the graph holds as true")
    true, false = evaluation.triples, _asked_for(evaluation, false)
    queries, answers = Queries.one_side(np.concatenate([true, false]), side)
    features = run.feature_extractor.features(ranker, queries, ranker.score(queries, answers))
    is_true = np.arange(len(answers)) < len(true)
    if abs(is_true.mean() - base_rate) > 0.1:
        log.warning(
            "the probabilities assume a base rate of %.3g, and here it is %.3g. Calibrate with --base-rate to match.",
            *(base_rate, is_true.mean()),
        )
    how = {"true": len(true), "false": len(false), "side": side, "base_rate": base_rate}
    return classification(probabilities(odds.log_odds(features), base_rate), is_true) | {"classification": how}


def _asked_for(evaluation: Evaluation, false: np.ndarray) -> np.ndarray:
    if not len(false := false[evaluation.protocol.asks(false).any(0)]):
        raise InputError(
            "none of the false triples has the chosen relation, and an answer among the chosen candidates."
        )
    if evaluation.sampled_share < 1:  # Sampling the false triples alike keeps the base rate.
        false = np.random.default_rng(0).permutation(false)[: math.ceil(evaluation.sampled_share * len(false))]
    return false


def _without(false: np.ndarray, others: list[np.ndarray], reason: str) -> np.ndarray:
    is_left_out = np.any([occur_in(false, triples) for triples in others], 0)
    if is_left_out.all():
        raise InputError(f"the negatives have only triples that {reason}. Give others.")
    if count := int(is_left_out.sum()):
        log.info("Left out of the negatives: %s that %s.", counted(count, "triple"), reason)
    return false[~is_left_out]


def _fitted_map(run: LoadedRun, ranker: Ranker, side: str) -> tuple[OddsMap, float]:
    log.warning(
        "%s is not calibrated on false triples, so the thresholds are fitted now, against random ones. For harder "
        "ones, first run `kgtrain calibrate --negatives` with a validation set of those.",
        run.name,
    )
    examples = CalibrationSet(run.graph, None, side)
    return examples.fit(examples.features(run.feature_extractor, ranker)), examples.base_rate
