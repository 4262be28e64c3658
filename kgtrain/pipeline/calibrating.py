"""Fitting a run's maps from scores to probabilities."""

from typing import Any

import numpy as np

from kgtrain.calibration.false_triples import is_known
from kgtrain.calibration.fitting import Calibration, CalibrationSet, map_name
from kgtrain.calibration.listed import ListedQueries, ListedSet
from kgtrain.calibration.odds import OddsMap
from kgtrain.console import counted, log
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.kg.graph import no_triples
from kgtrain.kg.learned import Learned
from kgtrain.ranking.ranker import Ranker

_SIDES = "tail", "head"
# By `map_name`, and the summary of the best ranker's fit on the side that the run is judged by.
Fitted = tuple[dict[str, OddsMap], dict[str, Any]]


def fit_calibration(run: LoadedRun, false: np.ndarray | None, base_rate: float | None) -> Calibration:
    """A map for each side and each of the run's rankers.

    They are fitted against the (n, 3) `false` triples, or with only a base rate against random ones, or else on what
    `predict` lists.
    """
    if false is not None and (known := is_known(run.graph, false)).any():
        log.warning("left out %s, as true in training or validation.", counted(int(known.sum()), "false triple"))
        false = false[~known]
    best, judged_side = run.ranker(), "head" if run.config.eval.side == "head" else "tail"
    rankers = [best] if best is run.vectors else [run.vectors, best]
    with computing_on(run.device):
        if false is None and base_rate is None:
            maps, summary = _on_lists(run, rankers, judged_side)
        else:
            maps, summary = _on_false_triples(run, rankers, judged_side, false)
    summary |= {
        "base_rate": base_rate or summary["base_rate"],
        "given_base_rate": base_rate,
        "reranked": best.reranked,
        "reranker": run.stored_reranker.file,
    }
    return Calibration(maps, no_triples() if false is None else false, summary)


def _on_lists(run: LoadedRun, rankers: list[Ranker], judged_side: str) -> Fitted:
    true = Learned(run.graph).held_out("valid")
    sets: dict[str, ListedSet] = {}
    for side in _SIDES:
        asked = ListedQueries(run.graph, true, side, run.feature_extractor, run.model.dim)
        sets |= {map_name(ranker, side): ListedSet(asked, ranker, run.nonsense(run.vectors)) for ranker in rankers}
    judged = sets[map_name(rankers[-1], judged_side)]
    summary = {"negatives": "listed", "true": len(true), "false": int((~judged.is_true).sum()), "base_rate": None}
    return {name: each.fit() for name, each in sets.items()}, summary | {"valid": judged.cross_validated()}


def _on_false_triples(run: LoadedRun, rankers: list[Ranker], judged_side: str, false: np.ndarray | None) -> Fitted:
    sets, maps, features = {side: CalibrationSet(run.graph, false, side) for side in _SIDES}, {}, {}
    for ranker in rankers:
        for side, examples in sets.items():
            features[name := map_name(ranker, side)] = examples.features(run.feature_extractor, ranker)
            maps[name] = examples.fit(features[name])
    judged = sets[judged_side]
    return maps, {
        "negatives": "sampled" if false is None else "given",
        "true": int(judged.is_true.sum()),
        "false": int((~judged.is_true).sum()),
        "base_rate": judged.base_rate,
        "valid": judged.cross_validated(features[map_name(rankers[-1], judged_side)]),
    }
