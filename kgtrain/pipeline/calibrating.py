"""Fitting a run's maps from scores to probabilities."""

import numpy as np

from kgtrain.calibration.false_triples import is_known
from kgtrain.calibration.fitting import Calibration, CalibrationSet, map_name
from kgtrain.console import counted, log
from kgtrain.inference.loaded_run import LoadedRun, computing_on
from kgtrain.kg.graph import no_triples


def fit_calibration(run: LoadedRun, false: np.ndarray | None, base_rate: float | None) -> Calibration:
    """A map for each side and each of the run's rankers. Without (n, 3) `false` triples, random ones are drawn."""
    if false is not None and (known := is_known(run.graph, false)).any():
        log.warning("left out %s, as true in training or validation.", counted(int(known.sum()), "false triple"))
        false = false[~known]
    sets = {side: CalibrationSet(run.graph, false, side) for side in ("tail", "head")}
    best, maps, features = run.ranker(), {}, {}
    with computing_on(run.device):
        for ranker in {each.name: each for each in (run.vectors, best)}.values():
            for side, examples in sets.items():
                features[name := map_name(ranker, side)] = examples.features(run.feature_extractor, ranker)
                maps[name] = examples.fit(features[name])
    examples = sets[side := "head" if run.config.eval.side == "head" else "tail"]
    summary = {
        "negatives": "sampled" if false is None else "given",
        "true": int(examples.is_true.sum()),
        "false": int((~examples.is_true).sum()),
        "base_rate": base_rate or examples.base_rate,
        "reranked": best.reranked,
        "reranker": run.stored_reranker.file,
        "valid": examples.cross_validated(features[map_name(best, side)]),
    }
    return Calibration(maps, no_triples() if false is None else false, summary)
