"""`kgtrain train` and `kgtrain update`."""

from pathlib import Path
from typing import Any

from kgtrain.config.schema import Config
from kgtrain.files import PathLike
from kgtrain.pipeline.planning import Data, TrainingRequest
from kgtrain.pipeline.training import train_request


def train(
    config: Config | None = None,
    out: PathLike | None = None,
    *,
    data: Data | None = None,
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    rerank: bool = False,
) -> dict[str, Any]:
    """Train a model into the run folder `out`, and give what `kgtrain train --json` prints.

    `data` replaces the configured input. It is a path, a table or a list of triples, or a dict of those by split.
    Raises `InputError` for bad settings or data, `RunError` if training fails, and `RunInterrupted` if it is stopped.
    """
    request = TrainingRequest.of(config or Config(), data, rerank)
    folder = None if out is None else Path(out)
    return train_request(request, folder, resume=resume, overwrite=overwrite, dry_run=dry_run)


def update(
    run: PathLike,
    data: Data,
    out: PathLike,
    config: Config | None = None,
    *,
    freeze: str | None = None,
    **options: bool,
) -> dict[str, Any]:
    """Add triples to a run's graph, and go on training it in the new folder `out`. The options are those of `train`.

    With `freeze="all"`, no old row changes, and the new entities are folded in.
    """
    changes = {"init.run": str(Path(run).absolute()), "init.graph": True} | ({"init.freeze": freeze} if freeze else {})
    return train((config or Config()).updated(changes), out, data=data, **options)
