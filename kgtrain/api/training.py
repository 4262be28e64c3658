"""`kgtrain train` and `kgtrain update`."""

from pathlib import Path
from typing import Any

from kgtrain.config.schema import Config
from kgtrain.data.formats.triples import Triples
from kgtrain.data.removals import Names, Removal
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
    data: Data | None = None,
    out: PathLike | None = None,
    config: Config | None = None,
    *,
    remove: Triples | None = None,
    remove_entities: Names | None = None,
    afresh: bool = False,
    freeze: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    rerank: bool = False,
) -> dict[str, Any]:
    """Change a run's graph, and go on training it in the new folder `out`. The last options are those of `train`.

    `data` is added. `remove` has triples to take out, and `remove_entities` names. Each is a path, a table or a list.
    With `freeze="all"`, no old row changes, and the new entities are folded in. With `afresh`, no old row is kept.
    """
    removal = Removal(remove, remove_entities)
    flags = {"init.freeze": freeze, "init.afresh": afresh, "init.removes": removal.is_given}
    changes = {"init.run": str(Path(run).absolute()), "init.graph": True} | {
        key: flags[key] for key in flags if flags[key]
    }
    request = TrainingRequest.of((config or Config()).updated(changes), data, rerank)._replace(removal=removal)
    folder = None if out is None else Path(out)
    return train_request(request, folder, resume=resume, overwrite=overwrite, dry_run=dry_run)
