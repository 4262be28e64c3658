"""Making a folder a new run's. An earlier run's model stays usable until the new run has one."""

import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from kgtrain.config.schema import Config
from kgtrain.files import atomic, discard, remove
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.runs.attachments import ATTACHMENTS
from kgtrain.runs.claim import LOCK
from kgtrain.runs.folder import CONFIG, FROZEN, GRAPH, GRAPH_FILES, LOG, MANIFEST, REPLACED, REPORT, RESULTS, RunFolder
from kgtrain.runs.snapshots import Snapshots, best_models, checkpoints, origins, snapshot_files


def start_run(folder: RunFolder, config: Config, graph: KnowledgeGraph, **fields: Any) -> None:
    """An earlier run's files go, and anyone else's stay."""
    files, snapshots = _parts_of_run(folder)
    if snapshots and not (folder.path / REPLACED).exists():
        of_snapshots = [file for snapshot in snapshots for file in snapshot_files(snapshot)]
        _keep_aside(folder.path, [folder.path / MANIFEST, folder.path / CONFIG, *files, *of_snapshots])
    folder.take_over({"id": secrets.token_hex(8), "status": "starting", **fields}, config)
    _remove_parts(folder, files, snapshots)
    folder.save_graph(graph)
    folder.record(
        status="running",
        feature_encoders=[each.encoder for each in graph.features],
        digests=graph.digests,
        split_ties=graph.split_ties,
        unknown_origin=graph.unknown_origin,
    )


def resume_run(folder: RunFolder, config: Config, **fields: Any) -> None:
    """Further training makes the run's re-ranker and probabilities stale."""
    stale = {name: {"file": entry.file, "model": None} for name, entry in folder.manifest.attachments.items()}
    resumed = {"status": "running", "earlier_settings": folder.config().flat()}
    folder.take_over(folder.stored_manifest | fields | resumed | stale, config)


def remove_run(folder: RunFolder) -> None:
    """Anyone else's files stay, with the folders that hold them."""
    folder.remove_partial_files()
    files, snapshots = _parts_of_run(folder)
    _remove_parts(folder, [*files, *(folder.path / name for name in (CONFIG, MANIFEST, LOCK))], snapshots)
    for path in (*folder.path.glob("*/"), folder.path):
        with suppress(OSError):
            path.rmdir()


def _parts_of_run(folder: RunFolder) -> tuple[list[Path], list[Path]]:
    """Its files, apart from the manifest and the settings, and its snapshots."""
    files = [folder.path / name for name in (LOG, RESULTS, FROZEN, *(f"{GRAPH}/{name}" for name in GRAPH_FILES))]
    files += [file for file in (folder.path / GRAPH).glob("*") if re.fullmatch(r"features-\d+\.npy", file.name)]
    files += [file for attachment in ATTACHMENTS for file in attachment.files(folder.path)]
    return files, [path for series in (best_models, checkpoints, origins) for path in series(folder).paths()]


def _remove_parts(folder: RunFolder, files: list[Path], snapshots: list[Path]) -> None:
    Snapshots.discard(snapshots)
    remove_report(folder.path)
    for file in files:
        remove(file)


def remove_report(folder: Path) -> None:
    """A page of someone else's stays."""
    with suppress(OSError):
        if b"<title>kgtrain: " in (folder / REPORT).read_bytes()[:1000]:
            remove(folder / REPORT)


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
