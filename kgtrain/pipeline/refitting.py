"""An update keeps its run's re-ranker and probabilities.

They are copied into the new run as stale ones, which say how they were made. Once the run has finished, they are fitted
again in that way. So an update that was stopped, at any point, needs the old run no more than its training does.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kgtrain.calibration.fitting import Calibration
from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.pipeline.calibrating import fit_calibration
from kgtrain.pipeline.finishing import first_device
from kgtrain.pipeline.planning import TrainingRequest
from kgtrain.pipeline.reranking import with_reranker
from kgtrain.runs.attachments import ATTACHMENTS, CALIBRATION, RERANKER, Attachment, attaching
from kgtrain.runs.folder import RunFolder

Kept = dict[Attachment, Mapping[str, np.ndarray]]


def kept_attachments(config: Config) -> Kept:
    """Those of the run that these settings update, if they do. A damaged one is refused before any work is done."""

    def read(folder: RunFolder) -> Kept:
        stored = {attachment: attachment.read_even_if_stale(folder) for attachment in ATTACHMENTS}
        for each in stored.values():
            if each.damage:
                raise each.damage
        return {attachment: each.arrays for attachment, each in stored.items() if each.arrays}

    return RunFolder.read(config.init.run, read) if config.init.graph and config.init.run else {}


def with_attachments(results: dict[str, Any], request: TrainingRequest) -> dict[str, Any]:
    """Fit to a finished run the re-ranker that was asked for, and all that it kept as an update."""
    folder = RunFolder.open(results["run"])
    stale = [name for name, entry in folder.manifest.attachments.items() if entry.model is None]
    due = stale if stale and folder.config().init.graph else []
    if request.reranks or RERANKER.name in due:
        results = with_reranker(results, request.config)
    if CALIBRATION.name in due:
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
