"""Reading and writing the parts of one run folder. docs/run-folder.md describes the format."""

import json
import os
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kgtrain.config.files import config_text, load_config
from kgtrain.config.schema import Config
from kgtrain.data.graph import SPLITS, EntityTypes, KnowledgeGraph
from kgtrain.errors import InputError
from kgtrain.files import PARTIAL_SUFFIX, PathLike, atomic, remove, write_json, write_text
from kgtrain.version import __version__

FORMAT = 1
MANIFEST, CONFIG, GRAPH, LOG, RESULTS = "run.json", "config.yaml", "graph", "log.jsonl", "results.json"
BEST, CHECKPOINTS, FROZEN, REPORT = "best", "checkpoints", "frozen.npz", "report.html"


class DamagedRunError(InputError):
    def __init__(self, path: Path, problem: object) -> None:
        super().__init__(f"{path} is damaged or missing: {problem}.")


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Report whatever goes wrong in the block as damage to this file."""
    try:
        yield path
    except (OSError, ValueError, KeyError, TypeError, EOFError, pa.ArrowException, zipfile.BadZipFile) as error:
        if isinstance(error, InputError):
            raise
        raise DamagedRunError(path, getattr(error, "strerror", None) or error) from None


def map_array(path: Path) -> np.ndarray:
    """A .npy file, read only as it is used."""
    with reading(path), warnings.catch_warnings(action="ignore"):
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def open(cls, path: PathLike) -> "RunFolder":
        """An existing run that has its settings and its graph."""
        folder = cls(Path(path))
        if not folder.is_run():
            found = f"it has no {MANIFEST} that kgtrain wrote" if folder.path.exists() else "it does not exist"
            raise InputError(f"{path} is not a run folder: {found}. Pass the folder that `kgtrain train` printed.")
        if folder.manifest["status"] == "starting":
            raise InputError(f"{path} holds no model: its run has not begun to train.")
        return folder

    def is_run(self) -> bool:
        try:
            return json.loads((self.path / MANIFEST).read_bytes())["tool"] == "kgtrain"
        except (OSError, ValueError, KeyError, TypeError):
            return False

    @property
    def manifest(self) -> dict[str, Any]:
        with reading(self.path / MANIFEST) as path:
            manifest = json.loads(path.read_bytes())
            if manifest["format"] > FORMAT:
                raise InputError(
                    f"{self.path} has run format {manifest['format']}, from kgtrain {manifest.get('version')}. "
                    f"This is kgtrain {__version__}, which reads formats up to {FORMAT}. Upgrade kgtrain."
                )
            return manifest

    def record(self, **fields: Any) -> None:
        write_json(self.path / MANIFEST, self.manifest | fields)

    def start(self, config: Config, graph: KnowledgeGraph, **fields: Any) -> None:
        """Make this a new run. An earlier run's files go, and anyone else's stay."""
        manifest = {"tool": "kgtrain", "format": FORMAT, "version": __version__, "status": "starting"}
        write_json(self.path / MANIFEST, manifest | fields)
        for name in (RESULTS, BEST, CHECKPOINTS, GRAPH, LOG, FROZEN, REPORT):
            remove(self.path / name)
        self.save_config(config)
        with atomic(self.path / GRAPH) as partial:
            _write_graph(partial, graph)
        self.record(status="running", digests=graph.digests)

    def remove_partial_files(self) -> None:
        """What a killed process was writing. Only the holder of the lock may call this."""
        for folder in (self.path, self.path / BEST, self.path / CHECKPOINTS):
            for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
                remove(path)

    def save_config(self, config: Config) -> None:
        write_text(self.path / CONFIG, config_text(config))

    def config(self) -> Config:
        return load_config(self.path / CONFIG)

    def graph(self) -> KnowledgeGraph:
        """With its triples mapped from disk."""
        folder = self.path / GRAPH
        entities, relations = (_read_table(folder / f"{name}.parquet") for name in ("entities", "relations"))
        types = EntityTypes.of(entities["type"].combine_chunks()) if "type" in entities.column_names else None
        graph = KnowledgeGraph(
            entities["name"].cast(pa.large_string()).combine_chunks(),
            relations["name"].cast(pa.large_string()).combine_chunks(),
            weights=map_array(folder / "weights.npy") if (folder / "weights.npy").exists() else None,
            types=types,
            **{split: map_array(folder / f"{split}.npy") for split in SPLITS},
        )
        if changed := [part for part, digest in self.manifest["digests"].items() if graph.digests[part] != digest]:
            raise DamagedRunError(folder, f"the checksum of {changed[0]} is wrong")
        return graph

    def save_frozen(self, masks: Mapping[str, np.ndarray]) -> None:
        with atomic(self.path / FROZEN) as partial, partial.open("wb") as stream:
            np.savez(stream, allow_pickle=False, **masks)

    def frozen(self) -> dict[str, np.ndarray]:
        """By table, a (rows,) mask of those that never change."""
        with reading(self.path / FROZEN) as path, np.load(path) as masks:
            return dict(masks)

    def log(self, event: str, **fields: Any) -> None:
        line = json.dumps({"event": event, "time": datetime.now(UTC).isoformat(timespec="milliseconds"), **fields})
        with (self.path / LOG).open("ab+") as stream:
            # A kill may have cut the last line short.
            is_cut = stream.tell() > 0 and os.pread(stream.fileno(), 1, stream.tell() - 1) != b"\n"
            stream.write((b"\n" if is_cut else b"") + line.encode() + b"\n")

    def events(self) -> list[dict[str, Any]]:
        """The log, less any line that a kill cut short."""
        events = []
        for line in (self.path / LOG).read_bytes().splitlines() if (self.path / LOG).exists() else ():
            with suppress(ValueError):
                events.append(json.loads(line))
        return events

    def results(self) -> dict[str, Any]:
        with reading(self.path / RESULTS) as path:
            return json.loads(path.read_bytes())

    def finish(self, results: dict[str, Any]) -> None:
        write_json(self.path / RESULTS, results)
        self.record(status="finished")


def _read_table(path: Path) -> pa.Table:
    with reading(path), path.open("rb") as stream:
        return pq.ParquetFile(stream).read()


def _write_graph(folder: Path, graph: KnowledgeGraph) -> None:
    folder.mkdir()
    entities = {"name": graph.entities}
    if graph.types is not None:
        entities["type"] = pa.array(graph.types.names, pa.large_string()).take(graph.types.ids)
    for name, columns in (("entities", entities), ("relations", {"name": graph.relations})):
        with (folder / f"{name}.parquet").open("wb") as stream:
            pq.write_table(pa.table(columns), stream, use_dictionary=["type"])
    for name, array in (graph.splits | {"weights": graph.weights}).items():
        if array is not None:
            np.save(folder / f"{name}.npy", array)
