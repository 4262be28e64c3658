"""Reading and writing the parts of one run folder. docs/run-folder.md describes the format."""

import json
import os
import secrets
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kgtrain.config.files import config_text, load_config
from kgtrain.config.schema import Config
from kgtrain.console import counted, log
from kgtrain.errors import InputError, RunError
from kgtrain.files import PathLike, atomic, is_partial, remove, write_json, write_text
from kgtrain.kg.features import FeatureSet
from kgtrain.kg.graph import DATES, GIVEN_LISTS, EntityTypes, GivenLists, KnowledgeGraph, TimedTriples
from kgtrain.runs import migration
from kgtrain.runs.arrays import write_array
from kgtrain.runs.integrity import GROUP, DamagedRunError, checksum, map_array, read_group, reading
from kgtrain.runs.manifest import FORMAT, Manifest, read_stored_manifest
from kgtrain.version import __version__

MANIFEST, CONFIG, GRAPH, LOG, RESULTS = "run.json", "config.yaml", "graph", "log.jsonl", "results.json"
BEST, CHECKPOINTS, ORIGIN, FROZEN, REPORT = "best", "checkpoints", "origin", "frozen.npz", "report.html"
REPLACED = ".replaced"
GRAPH_FILES = (
    "entities.parquet",
    "relations.parquet",
    "train.npy",
    "valid.npy",
    "test.npy",
    "weights.npy",
    "among.npy",
    "inherited.npy",
    "removed.npy",
    "times.npy",
    "pending.npy",
    "pending_times.npy",
    "pending_weights.npy",
    *(f"{name}.npy" for name in GIVEN_LISTS),
)
_PENDING = "pending", "pending_times", "pending_weights"  # the files of the fields of `graph.pending`
Result = TypeVar("Result")


class FolderLostError(RunError):
    """The folder that a run was writing to is gone, or is another run's now."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def read(cls, path: PathLike, read: Callable[["RunFolder"], Result]) -> Result:
        """Call `read` on an existing run. If its trainer replaces files meanwhile, it is called again."""
        while True:
            before = cls(Path(path))._signature()
            try:
                return read(cls.open(path))
            except (InputError, OSError):
                if cls(Path(path))._signature() == before:
                    raise

    def _signature(self) -> list[object]:
        parts: list[object] = [(self.path / REPLACED).exists()]
        with suppress(OSError):
            parts.append((self.path / GROUP).read_bytes())
        with suppress(OSError):
            parts.append((self.path / MANIFEST).read_bytes())
            parts += [set(self.path.glob(f"{name}/[0-9]*")) for name in (BEST, CHECKPOINTS)]
        return parts

    @classmethod
    def open(cls, path: PathLike) -> "RunFolder":
        """An existing run that has its settings and its graph."""
        if (group := read_group(Path(path))) and not (group["run"] and Path(path, group["run"]).exists()):
            problem = f"its run {group['run']} is gone" if group["run"] else "it has no finished run"
            raise InputError(
                f"{path} is a folder of `kgtrain {group['command']}`, and {problem}. "
                "If that command is not running, its output says why, and --resume continues it."
            )
        folder = cls(Path(path, group["run"]) if group else Path(path))
        if (replaced := cls(folder.path / REPLACED)).is_run():
            log.warning("the new run in %s has no model yet. This is the model of the run that it replaces.", path)
            folder = replaced
        if not folder.is_run():
            found = f"it has no {MANIFEST} that kgtrain wrote" if folder.path.exists() else "it does not exist"
            raise InputError(f"{path} is not a run folder: {found}. Pass the folder that `kgtrain train` printed.")
        if folder.manifest.status == "starting":
            raise InputError(f"{path} holds no model: its run has not begun to train. Wait for it, or train again.")
        return folder

    def is_run(self) -> bool:
        """A run whose manifest is damaged is known by its snapshots."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            if json.loads((self.path / MANIFEST).read_bytes())["tool"] == "kgtrain":
                return True
        return (self.path / GRAPH).is_dir() and any(self.path.glob("*/[0-9]*/snapshot.json"))

    @cached_property
    def stored_manifest(self) -> dict[str, Any]:
        """As run.json has it. It is read once, so that all other files are checked against one version of it."""
        return read_stored_manifest(self.path / MANIFEST)

    @cached_property
    def manifest(self) -> Manifest:
        with reading(self.path / MANIFEST):
            return Manifest.of(self.stored_manifest)

    @property
    def id(self) -> str | None:
        return self.manifest.id

    def check_trainable(self) -> None:
        if self.manifest.members:
            raise InputError(f"{self.path} is an ensemble, which cannot be trained. Use the runs that it was made of.")

    def take_over(self, fields: Mapping[str, Any], config: Config) -> None:
        """Become the run's only writer, with these fields in its manifest and these settings."""
        writer = {"tool": "kgtrain", "format": FORMAT, "version": __version__, "writer": secrets.token_hex(8)}
        self._write_manifest({**fields, **writer, "settings": config.flat(), "results_crc32": None})
        write_text(self.path / CONFIG, config_text(config))
        self.record(earlier_settings=None)

    def check_writer(self) -> None:
        """Before each write. The lock cannot help once its file has been removed."""
        try:
            writer = json.loads((self.path / MANIFEST).read_bytes())["writer"]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            writer = None
        except OSError:  # A passing fault of the file system must not end the run.
            return
        if writer != self.manifest.writer:
            raise FolderLostError(
                f"{self.path} is no longer this run's folder: it was removed, moved or taken by another run. "
                "This run stops, and writes nothing more there."
            )

    def record(self, **fields: Any) -> None:
        self.check_writer()
        self._write_manifest(self.stored_manifest | fields)

    def amend(self, **fields: Any) -> None:
        """Add to the manifest of a run that nobody trains."""
        if json.loads((self.path / MANIFEST).read_bytes()) != self.stored_manifest:
            raise FolderLostError(f"{self.path} has changed meanwhile, so nothing is stored in it. Run this again.")
        self._write_manifest(self.stored_manifest | fields)

    def _write_manifest(self, fields: dict[str, Any]) -> None:
        write_json(self.path / MANIFEST, stored := migration.manifest_to_store(fields))
        self.stored_manifest, self.manifest = stored, Manifest.of(stored)

    def remove_partial_files(self) -> None:
        """What a killed process was writing. Only the holder of the lock may call this."""
        for name in (".", GRAPH, BEST, CHECKPOINTS, ORIGIN):
            for path in filter(is_partial, (self.path / name).glob(".*")):
                remove(path)

    def config(self) -> Config:
        manifest = self.manifest
        try:
            config = migration.current_config(load_config(self.path / CONFIG), self.stored_manifest)
            manifest.check_settings(config)
        except ValueError as error:
            raise DamagedRunError(self.path / CONFIG, error) from None
        return config

    def save_graph(self, graph: KnowledgeGraph) -> None:
        (folder := self.path / GRAPH).mkdir(exist_ok=True)
        entities = {"name": graph.entities}
        if graph.types is not None:
            entities["type"] = graph.types.of_each
        if graph.labels is not None:
            entities["label"] = graph.labels
        if graph.texts is not None:
            entities["text"] = graph.texts
        for number, features in enumerate(graph.features):
            entities[f"has_features_{number}"] = pa.array(features.has)
            with atomic(folder / f"features-{number}.npy") as partial:
                write_array(partial, (int(features.has.sum()), features.width), features.blocks())
        for name, columns in (("entities", entities), ("relations", {"name": graph.relations})):
            with atomic(folder / f"{name}.parquet") as partial, partial.open("wb") as stream:
                pq.write_table(pa.table(columns), stream, use_dictionary=["type"])
        optional = {"weights": graph.weights, "among": graph.shortlist, "inherited": graph.inherited}
        optional |= {"removed": graph.removed}
        optional |= {"times": graph.times, **dict(zip(_PENDING, graph.pending or (), strict=False))}
        optional |= {name: lists.ids for name, lists in graph.given_lists.items()}
        for name, array in (graph.splits | optional).items():
            if array is not None:
                with atomic(folder / f"{name}.npy") as partial, partial.open("wb") as stream:
                    np.save(stream, array)

    def graph(self) -> KnowledgeGraph:
        """With its triples mapped from disk."""
        with reading(self.path / GRAPH) as folder:
            entities, relations = (_read_table(folder / f"{name}.parquet") for name in ("entities", "relations"))
            # A part that the manifest has no digest of could only be another run's.
            has_labels = "labels" in self.manifest.digests and "label" in entities.column_names
            has_shortlist = "shortlist" in self.manifest.digests and (folder / "among.npy").exists()
            graph = KnowledgeGraph(
                entities["name"].cast(pa.large_string()).combine_chunks(),
                relations["name"].cast(pa.large_string()).combine_chunks(),
                train=map_array(folder / "train.npy"),
                valid=map_array(folder / "valid.npy"),
                test=map_array(folder / "test.npy"),
                split_ties=self.manifest.split_ties,
                weights=map_array(folder / "weights.npy") if (folder / "weights.npy").exists() else None,
                types=EntityTypes.of(entities["type"].combine_chunks()) if "type" in entities.column_names else None,
                labels=entities["label"].cast(pa.large_string()).combine_chunks() if has_labels else None,
                shortlist=map_array(folder / "among.npy") if has_shortlist else None,
                inherited=map_array(folder / "inherited.npy") if "inherited" in self.manifest.digests else None,
                removed=map_array(folder / "removed.npy") if "removed" in self.manifest.digests else None,
                texts=entities["text"].cast(pa.large_string()).combine_chunks()
                if "texts" in self.manifest.digests
                else None,
                features=tuple(
                    FeatureSet.in_order(
                        entities[f"has_features_{number}"].to_numpy(),
                        map_array(folder / f"features-{number}.npy"),
                        encoder,
                    )
                    for number, encoder in enumerate(self.manifest.feature_encoders)
                ),
                unknown_origin=self.manifest.unknown_origin,
                times=map_array(folder / "times.npy") if "times" in self.manifest.digests else None,
                pending=_read_pending(folder) if "pending" in self.manifest.digests else None,
                given_lists={
                    name: GivenLists(map_array(folder / f"{name}.npy"), digest)
                    for name, digest in self.manifest.digests.items()
                    if name in GIVEN_LISTS
                },
            )
            if changed := [part for part, digest in self.manifest.digests.items() if graph.digests[part] != digest]:
                raise ValueError(f"the checksum of {changed[0]} is wrong")
            is_sound = all(each.dtype == np.int32 and each.shape[1:] == (3,) for each in graph.splits.values())
            for array, kind in ((graph.weights, np.float32), (graph.shortlist, np.int64)):
                is_sound &= array is None or (array.dtype == kind and array.ndim == 1)
            if graph.inherited is not None:
                is_sound &= graph.inherited.dtype == np.uint64 and graph.inherited.shape[1:] == (3,)
            if graph.removed is not None:
                is_sound &= graph.removed.dtype == np.uint8 and graph.removed.shape[1:] == (32,)
            for times in (graph.times, graph.pending and graph.pending.times):
                is_sound &= times is None or (times.dtype in (DATES, np.float64) and times.ndim == 1)
            if not is_sound:
                raise ValueError("an array has the wrong type or shape")
        return graph

    def save_frozen(self, masks: Mapping[str, np.ndarray]) -> None:
        self.record(frozen_crc32=_checksums(masks))
        with atomic(self.path / FROZEN) as partial, partial.open("wb") as stream:
            np.savez(stream, allow_pickle=False, **masks)

    def frozen(self) -> dict[str, np.ndarray]:
        """By table, a (rows,) mask of those that never change."""
        with reading(self.path / FROZEN) as path, np.load(path) as file:
            masks = dict(file)
            if self.manifest.frozen_crc32 not in (None, _checksums(masks)):
                raise ValueError("its checksum is wrong")
            return masks

    def log(self, event: str, **fields: Any) -> None:
        self.check_writer()
        entry = {"event": event, "time": datetime.now(UTC).isoformat(timespec="milliseconds"), **fields}
        line = json.dumps(entry | {"crc32": checksum([self.id, entry])})
        with (self.path / LOG).open("ab+") as stream:
            # A kill may have cut the last line short.
            is_cut = stream.tell() > 0 and os.pread(stream.fileno(), 1, stream.tell() - 1) != b"\n"
            stream.write((b"\n" if is_cut else b"") + line.encode() + b"\n")

    def events(self) -> list[dict[str, Any]]:
        """The log, less any line that is cut short or is not this run's."""
        events, lines = [], (self.path / LOG).read_bytes().splitlines() if (self.path / LOG).exists() else []
        for line in lines:
            with suppress(ValueError, TypeError, KeyError):
                entry = migration.current_event(dict(json.loads(line)), self.id)
                if entry.pop("crc32") == checksum([self.id, entry]) and entry["event"]:
                    events.append(entry)
        if left_out := len(lines) - len(events):
            log.warning("%s has %s, left out.", self.path / LOG, counted(left_out, "damaged line"))
        return events

    def results(self) -> dict[str, Any]:
        with reading(self.path / RESULTS) as path:
            results = json.loads(path.read_bytes())
            if self.manifest.results_crc32 not in (None, checksum(results)) or results["status"] != "finished":
                raise ValueError("its checksum is wrong")
            return migration.current_results(results, self.stored_manifest, self.events)

    def save_results(self, results: dict[str, Any]) -> None:
        """This marks the run as finished."""
        self.check_writer()
        write_json(self.path / RESULTS, results)
        self.record(status="finished", results_crc32=checksum(results))


def _read_pending(folder: Path) -> TimedTriples:
    triples, times, weights = (folder / f"{name}.npy" for name in _PENDING)
    return TimedTriples(map_array(triples), map_array(times), map_array(weights) if weights.exists() else None)


def _checksums(masks: Mapping[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(mask.tobytes()) for name, mask in masks.items()}


def _read_table(path: Path) -> pa.Table:
    with reading(path), path.open("rb") as stream:
        return pq.ParquetFile(stream).read()
