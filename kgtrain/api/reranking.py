"""`kgtrain rerank`."""

import time
from typing import Any

from kgtrain.config.schema import Config
from kgtrain.files import PathLike
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.pipeline.reranking import add_reranker, note_in_results
from kgtrain.runs.attachments import attaching


def rerank(
    run: PathLike, config: Config | None = None, *, combiner_from: PathLike | None = None, device: str | int = "auto"
) -> dict[str, Any]:
    """Give a run a re-ranker, and give what `kgtrain rerank --json` prints.

    The `rerank` settings that are given in `config` replace those of the run, and of the re-ranker that it has.
    """
    started = time.monotonic()
    with attaching(run) as folder:
        loaded = LoadedRun.read(folder, device)
        summary = add_reranker(folder, loaded, config or Config(), combiner_from, started)[1] | {"run": str(run)}
        note_in_results(folder, loaded, summary)
    return summary
