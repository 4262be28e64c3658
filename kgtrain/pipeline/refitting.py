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
from kgtrain.evidence.reranker import FittedReranker
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.pipeline.calibrating import fit_calibration
from kgtrain.pipeline.finishing import first_device
from kgtrain.pipeline.planning import TrainingRequest
from kgtrain.pipeline.reranking import as_borrowed, with_reranker
from kgtrain.runs.attachments import ATTACHMENTS, CALIBRATION, RERANKER, Attachment, attaching
from kgtrain.runs.folder import RunFolder

Kept = dict[Attachment, Mapping[str, np.ndarray]]


def kept_attachments(config: Config) -> Kept:
    """Those of the run that these settings start from. A damaged one is refused before any work is done."""

    def read(folder: RunFolder) -> Kept:
        kept = {}
        for attachment in _to_keep(config):
            if (stored := attachment.read_even_if_stale(folder)).damage:
                raise stored.damage
            if stored.arrays:
                kept[attachment] = stored.arrays
        if config.init.is_transfer and RERANKER in kept:
            kept[RERANKER] = as_borrowed(FittedReranker.from_arrays(kept[RERANKER]), folder.graph()).as_arrays()
        return kept

    return RunFolder.read(config.init.run, read) if config.init.run and _to_keep(config) else {}


def _to_keep(config: Config) -> Sequence[Attachment]:
    return ATTACHMENTS if config.init.graph else [RERANKER] if config.init.is_transfer else []


def with_attachments(results: dict[str, Any], request: TrainingRequest) -> dict[str, Any]:
    """Fit to a finished run the re-ranker that was asked for, and all that it kept of the run before it."""
    folder = RunFolder.open(results["run"])
    stale = [name for name, entry in folder.manifest.attachments.items() if entry.model is None]
    due = [attachment for attachment in (_to_keep(folder.config()) if stale else []) if attachment.name in stale]
    if request.reranks or RERANKER in due:
        results = with_reranker(results, request.config)
    if CALIBRATION in due:
        _calibrate_again(results["run"])
    return results


def _calibrate_again(path: str) -> None:
    with attaching(path) as folder:
        stored = CALIBRATION.read_even_if_stale(folder)
        if stored.damage:
            raise stored.damage
        assert stored.arrays is not None
        earlier, run = Calibration.from_arrays(stored.arrays), LoadedRun.read(folder, first_device(folder.config()))
        log.info("Fitting the probabilities again.")
        # An update keeps every name's id, so the false triples are those of this graph too.
        false = earlier.false_triples if earlier.summary["negatives"] == "given" else None
        try:
            calibration = fit_calibration(run, false, earlier.given_base_rate)
        except InputError as error:  # The update may have made the false triples true.
            log.warning("the run is finished, but has no probabilities: %s", error)
        else:
            CALIBRATION.save(folder, run.fingerprint, calibration.as_arrays())
