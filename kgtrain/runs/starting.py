"""Making a folder a new run's. An earlier run's model stays usable until the new run has one."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from kgtrain.config.schema import Config
from kgtrain.data.graph import KnowledgeGraph
from kgtrain.files import atomic, discard, remove
from kgtrain.runs.attachments import ATTACHMENTS
from kgtrain.runs.folder import CONFIG, FROZEN, GRAPH, GRAPH_FILES, LOG, MANIFEST, REPLACED, REPORT, RESULTS, RunFolder
from kgtrain.runs.snapshots import Snapshots, best_models, checkpoints, origins, own_files


def start_run(folder: RunFolder, config: Config, graph: KnowledgeGraph, **fields: Any) -> None:
    """An earlier run's files go, and anyone else's stay."""
    files = [folder.path / name for name in (LOG, RESULTS, FROZEN, *(f"{GRAPH}/{name}" for name in GRAPH_FILES))]
    files += [file for attachment in ATTACHMENTS for file in attachment.files(folder.path)]
    snapshots = [path for series in (best_models, checkpoints, origins) for path in series(folder).paths()]
    if snapshots and not (folder.path / REPLACED).exists():
        of_snapshots = [file for snapshot in snapshots for file in own_files(snapshot)]
        _keep_aside(folder.path, [folder.path / MANIFEST, folder.path / CONFIG, *files, *of_snapshots])
    folder.take_over({"id": secrets.token_hex(8), "status": "starting", **fields}, config)
    Snapshots.discard(snapshots)
    with suppress(OSError):
        if b"<title>kgtrain: " in (folder.path / REPORT).read_bytes()[:1000]:
            files.append(folder.path / REPORT)
    for file in files:
        remove(file)
    folder.save_graph(graph)
    folder.record(status="running", digests=graph.digests)


def _keep_aside(folder: Path, files: list[Path]) -> None:
    """As links, so that the old run is whole in one place or the other whenever this process dies."""
    with atomic(folder / REPLACED) as partial:
        for file in filter(Path.is_file, files):
            (copy := partial / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(file, copy)
            except OSError:
                shutil.copyfile(file, copy)


def drop_replaced_run(folder: RunFolder) -> None:
    """Once the new run has saved a model."""
    discard(folder.path / REPLACED)
