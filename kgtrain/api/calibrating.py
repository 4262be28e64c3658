"""`kgtrain calibrate`: fitting probabilities to a run, and storing them there."""

from typing import Any

from kgtrain.config.schema import Config
from kgtrain.data.formats.triples import Triples
from kgtrain.errors import InputError
from kgtrain.files import PathLike
from kgtrain.inference.classifying import read_false_triples
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.pipeline.calibrating import fit_calibration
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
    With neither, the map is fitted on what `predict` lists.
    """
    if base_rate is not None and not 0 < base_rate < 1:
        raise InputError(f"the base rate cannot be {base_rate}. It should be a share between 0 and 1.")
    with attaching(run) as folder:
        loaded, false = LoadedRun.read(folder, device), None
        if negatives is not None:
            false = read_false_triples(loaded.lookup(skip_unknown), negatives, reading)
        calibration = fit_calibration(loaded, false, base_rate)
        CALIBRATION.save(folder, loaded.fingerprint, calibration.as_arrays())
    return {"run": str(run), **calibration.summary}
