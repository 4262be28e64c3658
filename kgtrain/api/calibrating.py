"""`kgtrain calibrate`, and `eval --negatives`, which measures the result."""

import math
from typing import Any

import numpy as np

from kgtrain.api.model_parts import ModelParts, computing_on
from kgtrain.calibration.calibration import OddsMap, probabilities
from kgtrain.calibration.classification import classification
from kgtrain.calibration.false_triples import is_known
from kgtrain.calibration.fitting import Calibration, Examples, map_name
from kgtrain.config.schema import Config, DataConfig
from kgtrain.console import counted, log
from kgtrain.data.formats.triples import Triples
from kgtrain.data.lookup import NameLookup
from kgtrain.errors import InputError
from kgtrain.files import PathLike
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import no_triples
from kgtrain.kg.known import Queries
from kgtrain.ranking.evaluation import Evaluation
from kgtrain.ranking.reranking import Reranking
from kgtrain.runs.attachments import CALIBRATION, attaching


def calibrate(
    run: PathLike,
    negatives: Triples | None = None,
    *,
    base_rate: float | None = None,
    skip_unknown: bool = False,
    reading: Config | None = None,
    device: str | int = "auto",
) -> dict[str, Any]:
    """Give a run a map from scores to probabilities, and give what `kgtrain calibrate --json` prints.

    `negatives` are false triples. `base_rate` is the share of true triples among those that will be asked about.
    """
    if base_rate is not None and not 0 < base_rate < 1:
        raise InputError(f"the base rate cannot be {base_rate}. It should be a share between 0 and 1.")
    with attaching(run) as folder:
        parts, given, maps = ModelParts.read(folder, device), None, {}
        if negatives is not None:
            given = false_triples(
                NameLookup(parts.graph, skip_unknown=skip_unknown), negatives, (reading or Config()).data
            )
            if (known := is_known(parts.graph, given)).any():
                log.warning(
                    "left out %s, as true in training or validation.", counted(int(known.sum()), "false triple")
                )
                given = given[~known]
        sides = {side: Examples(parts.graph, given, side) for side in ("tail", "head")}
        with computing_on(parts.device):
            reranking = parts.evidence.reranking(out_of_fold=True)
            for order in (None, reranking) if reranking else (None,):
                for side, examples in sides.items():
                    fitted = examples.fit(parts.probabilities.gauge, parts.scorer, order)
                    maps[map_name(side, reranked=order is not None)] = fitted
        own = sides["head" if parts.config.eval.side == "head" else "tail"]
        summary = {
            "negatives": "sampled" if given is None else "given",
            "true": int(own.is_true.sum()),
            "false": int((~own.is_true).sum()),
            "base_rate": base_rate or own.base_rate,
            "reranked": reranking is not None,
            "reranker": parts.stored.file,
            "valid": own.out_of_fold(),
        }
        stored = Calibration(maps, no_triples() if given is None else given, summary)
        CALIBRATION.save(folder, parts.fingerprint, stored.as_arrays())
    return {"run": str(run), **summary}


def false_triples(lookup: NameLookup, negatives: Triples, config: DataConfig) -> np.ndarray:
    if not len(ids := lookup.triples(negatives, config, wants_false=True).ids):
        raise InputError(
            "the negatives have no false triple. Give triples without marks, or some that are marked false."
        )
    return ids.astype(np.int32)


def classified(
    parts: ModelParts, evaluation: Evaluation, false: np.ndarray, reranking: Reranking | None
) -> dict[str, Any]:
    """The evaluation's triples against those false ones that its protocol asks for."""
    protocol, reranked = evaluation.protocol, reranking is not None
    side = "head" if protocol.side == "head" else "tail"
    if not len(false := false[protocol.asks(false).any(0)]):
        raise InputError(
            "none of the false triples has the chosen relation, and an answer among the chosen candidates."
        )
    if evaluation.sampled_share < 1:  # The base rate stays as it is.
        false = np.random.default_rng(0).permutation(false)[: math.ceil(evaluation.sampled_share * len(false))]
    known = *parts.graph.splits.values(), evaluation.triples
    if count := int(np.any([occur_in(false, own) for own in known], 0).sum()):
        log.warning(
            "the negatives have %s that the graph holds as true. They count as false.", counted(count, "triple")
        )
    with computing_on(parts.device):
        odds, base_rate = _stored_or_fitted(parts, false, side, reranked)
        queries, answers = Queries.one_side(np.concatenate([evaluation.triples, false]), side)
        if reranking:
            scores = reranking.score_pairs(parts.scorer, queries, answers, tells_answers=evaluation.split == "valid")
        else:
            scores = parts.scorer.score_pairs(queries, answers)
        chances = probabilities(parts.probabilities.log_odds(odds, parts.scorer, queries, scores, reranked), base_rate)
    is_true = np.arange(len(chances)) < len(evaluation.triples)
    if abs(is_true.mean() - base_rate) > 0.1:
        log.warning(
            "the probabilities assume a base rate of %.3g, and here it is %.3g. Calibrate with --base-rate to match.",
            *(base_rate, is_true.mean()),
        )
    result = classification(chances, is_true)
    how = {"true": len(evaluation.triples), "false": len(false), "side": side, "base_rate": base_rate}
    return result | {"classification": how}


def _stored_or_fitted(parts: ModelParts, false: np.ndarray, side: str, reranked: bool) -> tuple[OddsMap, float]:
    if parts.probabilities.is_absent:
        log.warning(
            "%s is not calibrated, so the thresholds are fitted now, against random false triples. For harder "
            "ones, first run `kgtrain calibrate --negatives` with a validation set of those.",
            parts.name,
        )
        examples, reranking = Examples(parts.graph, None, side), reranked and parts.evidence.reranking(out_of_fold=True)
        return examples.fit(parts.probabilities.gauge, parts.scorer, reranking or None), examples.base_rate
    calibration = parts.probabilities.calibration(reranked=reranked)
    if count := int(occur_in(false, calibration.false_triples).sum()):
        log.warning("the probabilities were fitted on %s of these false triples, which flatters them.", f"{count:,}")
    return calibration.maps[map_name(side, reranked=reranked)], calibration.summary["base_rate"]
