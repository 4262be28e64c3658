"""`kgtrain compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kgtrain.errors import InputError, check_choice
from kgtrain.files import PathLike
from kgtrain.inference.comparing import comparison, required_not_worse
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.inference.options import EvalOptions


def compare(
    runs: Sequence[PathLike], *, device: str | int = "auto", require: str | None = None, **options: Any
) -> dict[str, Any]:
    """What `kgtrain compare --json` prints. The keywords are those of `TrainedModel.evaluate`, apart from `ranks`.

    With `require="not-worse"`, a run that is worse than the first beyond noise raises a `RequirementError`.
    """
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise InputError("give two or more runs to compare. `kgtrain eval` measures one.")
    if require is not None:
        check_choice("require", require, ("not-worse",))
    chosen = EvalOptions(**options)
    result = comparison(list(map(str, runs)), [LoadedRun.open(run, device) for run in runs], chosen)
    return required_not_worse(result) if require else result
