"""`kgtrain compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kgtrain.errors import InputError
from kgtrain.files import PathLike
from kgtrain.inference.comparing import comparison
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.inference.options import EvalOptions


def compare(runs: Sequence[PathLike], *, device: str | int = "auto", **options: Any) -> dict[str, Any]:
    """What `kgtrain compare --json` prints. The keywords are those of `TrainedModel.evaluate`, apart from `ranks`."""
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise InputError("give two or more runs to compare. `kgtrain eval` measures one.")
    chosen = EvalOptions(**options)
    return comparison(list(map(str, runs)), [LoadedRun.open(run, device) for run in runs], chosen)
