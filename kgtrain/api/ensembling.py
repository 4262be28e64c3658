"""`kgtrain ensemble`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kgtrain.errors import InputError
from kgtrain.files import PathLike
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.pipeline.ensembling import check_members, write_ensemble
from kgtrain.pipeline.finishing import with_final_ranking
from kgtrain.runs.claim import Claim


def ensemble(
    runs: Sequence[PathLike], out: PathLike, *, overwrite: bool = False, device: str | int = "auto"
) -> dict[str, Any]:
    """Join runs into the run folder `out`, and give what `kgtrain ensemble --json` prints."""
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise InputError("give two or more runs to join.")
    with Claim(out, overwrite=overwrite) as claim:
        members = [(str(run), LoadedRun.open(run, device)) for run in runs]
        check_members(members, Path(out))
        return with_final_ranking(write_ensemble(members, claim) | {"run": str(out)}, device)
