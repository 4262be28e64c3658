"""An update keeps its run's re-ranker and probabilities, and a transfer to a new graph keeps the re-ranker.

They are copied into the new run as stale ones, which say how they were made. Once the run has finished, they are fitted
again or carried over. So a run that was stopped, at any point, needs the old one no more than its training does.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kgtrain.calibration.fitting import Calibration
from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.evidence.feature_network import Keys
from kgtrain.evidence.reranker import FittedReranker
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.learned import Learned, hashed_without
from kgtrain.pipeline.calibrating import fit_calibration
from kgtrain.pipeline.finishing import first_device
from kgtrain.pipeline.planning import TrainingRequest
from kgtrain.pipeline.reranking import as_borrowed, check_features, has_other_features, with_reranker
from kgtrain.runs.attachments import ATTACHMENTS, CALIBRATION, RERANKER, Attachment, attaching
from kgtrain.runs.folder import RunFolder

Kept = dict[Attachment, Mapping[str, np.ndarray]]


def kept_attachments(config: Config, graph: KnowledgeGraph) -> Kept:
    """Those of the run that these settings start from. A damaged one is refused before any work is done."""

    def read(folder: RunFolder) -> Kept:
        kept = {}
        for attachment in _to_keep(config):
            if (stored := attachment.read_even_if_stale(folder)).damage:
                raise stored.damage
            if stored.arrays:
                kept[attachment] = stored.arrays
        if config.init.is_transfer and RERANKER in kept:
            check_features(fitted := FittedReranker.from_arrays(kept[RERANKER]), graph)
            kept[RERANKER] = as_borrowed(fitted, folder.graph()).as_arrays()
        if RERANKER in kept and (fitted := FittedReranker.from_arrays(kept[RERANKER])).keys:
            if not len(graph.valid) and has_other_features(fitted, graph):
                raise InputError(
                    "the run's re-ranker uses other kinds of features, and has no validation triples to learn these "
                    "on. Give only the kinds that the run has."
                )
            # The keys are those of the old run's entities, and are made again.
            kept[RERANKER] = fitted._replace(keys=Keys(*(each[:0] for each in fitted.keys))).as_arrays()
        return _without_removed(kept, folder.graph(), graph) if kept and config.init.removes else kept

    return RunFolder.read(config.init.run, read) if config.init.run and _to_keep(config) else {}


def _without_removed(kept: Kept, old: KnowledgeGraph, graph: KnowledgeGraph) -> Kept:
    """Both can hold triples: false ones by their ids, and those that a borrowed combiner was fitted on."""
    kept, ids = dict(kept), Alignment.between(old, graph)
    if CALIBRATION in kept:
        calibration = Calibration.from_arrays(kept[CALIBRATION])
        false = ids.translate(calibration.false_triples)
        kept[CALIBRATION] = calibration._replace(false_triples=false[(false >= 0).all(1)]).as_arrays()
    if RERANKER in kept and (fitted := FittedReranker.from_arrays(kept[RERANKER])).fitted_on is not None:
        fitted_on = hashed_without(fitted.fitted_on, old.entities.filter(ids.entities < 0))
        kept[RERANKER] = fitted._replace(fitted_on=fitted_on).as_arrays()
    return kept


def _to_keep(config: Config) -> Sequence[Attachment]:
    return ATTACHMENTS if config.init.graph else [RERANKER] if config.init.is_transfer else []


def with_attachments(results: dict[str, Any], request: TrainingRequest) -> dict[str, Any]:
    """Fit to a finished run the re-ranker that was asked for, and all that it kept of the run before it."""
    folder = RunFolder.open(results["run"])
    stale = [name for name, entry in folder.manifest.attachments.items() if entry.model is None]
    due = [attachment for attachment in (_to_keep(folder.config()) if stale else []) if attachment.name in stale]
    if request.reranks or RERANKER in due or _can_use_features(folder):
        results = with_reranker(results, request.config)
    if CALIBRATION in due:
        _calibrate_again(results["run"])
    return results


def _can_use_features(folder: RunFolder) -> bool:
    """A run that trains on all triples stores them, for a combiner that it borrows later."""
    if not folder.manifest.feature_encoders:
        return False
    return bool(folder.manifest.reranker or len(Learned(folder.graph()).held_out("valid")))


def _calibrate_again(path: str) -> None:
    with attaching(path) as folder:
        stored = CALIBRATION.read_even_if_stale(folder)
        if stored.damage:
            raise stored.damage
        assert stored.arrays is not None
        earlier, run = Calibration.from_arrays(stored.arrays), LoadedRun.read(folder, first_device(folder.config()))
        log.info("Fitting the probabilities again.")
        false = earlier.false_triples if earlier.summary["negatives"] == "given" else None
        try:
            calibration = fit_calibration(run, false, earlier.given_base_rate)
        except InputError as error:  # The update may have made the false triples true.
            log.warning("the run is finished, but has no probabilities: %s", error)
        else:
            CALIBRATION.save(folder, run.fingerprint, calibration.as_arrays())
