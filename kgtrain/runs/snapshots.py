"""Saved tables: the best model, and checkpoints. Each is a numbered folder that appears whole or not at all."""

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.files import atomic, discard, remove
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.models import Model
from kgtrain.runs import migration
from kgtrain.runs.arrays import Descriptions, as_tensor, check_table, map_table, read_blocks, shard_suffix
from kgtrain.runs.folder import BEST, CHECKPOINTS, CONFIG, ORIGIN, RunFolder
from kgtrain.runs.integrity import DamagedRunError, checksum, reading
from kgtrain.tables.store import BLOCK_FLOATS, TableData

DESCRIPTION = "snapshot.json"
# In a best model with an encoder, the rows that the encoder reads stand beside its vectors under this prefix.
INPUT_PREFIX = "input."


def weights_of(tables: Mapping[str, TableData]) -> dict[str, Tensor]:
    return {name: table.weights for name, table in tables.items()}


def arrays_of(tables: Mapping[str, TableData]) -> dict[str, Tensor]:
    """What a checkpoint holds, by file stem."""
    return weights_of(tables) | {f"{name}.accumulators": table.accumulators for name, table in tables.items()}


class Snapshot:
    def __init__(self, path: Path, run_id: str | None) -> None:
        self.path = path
        with reading(path / DESCRIPTION) as description:
            content = migration.current_snapshot(json.loads(description.read_bytes()), run_id)
            self.state: dict[str, Any] = content["state"]
            self._arrays: Descriptions = content["arrays"]
            if content.pop("crc32") != checksum(content) or content["state_crc32"] != checksum(self.state):
                raise ValueError("its checksum is wrong")
            if content["run"] != run_id:
                raise ValueError("it belongs to another run")
            self._shapes = {name: tuple(array["shape"]) for name, array in self._arrays.items()}

    @property
    def fingerprint(self) -> int:
        """A checksum of the arrays, which ties a re-ranker or a calibration to this model."""
        return checksum(self._arrays)

    def check_shapes(self, model: Model, graph: KnowledgeGraph) -> None:
        for name, table in model.tables.items():
            if self._shapes.get(name) != table.shape(len(graph.entities), len(graph.relations)):
                raise DamagedRunError(self.path.parents[1] / CONFIG, f"it does not fit the {name} table in {self.path}")

    def check_values(self) -> None:
        for name in self._arrays:
            for _ in self.blocks(name):
                pass

    def trained_name(self, table: str) -> str:
        """The array that holds a table as training had it."""
        return INPUT_PREFIX + table if INPUT_PREFIX + table in self._arrays else table

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        """Consecutive blocks of an array's rows, however many shards it was saved in."""
        with reading(self.path / DESCRIPTION):
            (rows, width), shards = self._arrays[name]["shape"], self._arrays[name].get("shards", ())
            files = {shard_suffix(n, len(shards)): crc32 for n, crc32 in enumerate(shards)}
            files = files or {"": self._arrays[name]["crc32"]}
        count, size = len(files), max(1, BLOCK_FLOATS // (width * len(files)))
        readers = [
            read_blocks(self.path / f"{name}{suffix}.npy", (len(range(shard, rows, count)), width), crc32, size)
            for shard, (suffix, crc32) in enumerate(files.items())
        ]
        for start in range(0, rows, size * count):
            block = np.empty((min(size * count, rows - start), width), np.float32)
            for shard, reader in enumerate(readers[: len(block)]):
                block[shard::count] = next(reader)
            yield block

    def fill_weights(self, tables: Mapping[str, TableData]) -> None:
        fill_tables(tables, lambda name: map(torch.from_numpy, self.blocks(self.trained_name(name))))

    def load(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Verified, read-only tensors. All are mapped before any is read, since a trainer may soon remove the files."""
        with reading(self.path / DESCRIPTION):
            files = {name: self.path / f"{name}.npy" for name in names}
            whole = [name for name in files if "shards" not in self._arrays[name]]
            tables = {name: map_table(files[name], self._shapes[name]) for name in whole}
            for name, table in tables.items():
                check_table(files[name], table, self._arrays[name]["crc32"])
        return {name: as_tensor(tables[name] if name in tables else self._joined(name)) for name in files}

    def _joined(self, name: str) -> np.ndarray:
        with tempfile.TemporaryFile() as stream:
            stream.writelines(block.data for block in self.blocks(name))
            stream.flush()
            return np.memmap(stream, np.float32, "r", shape=self._shapes[name])


def fill_rows(target: Tensor, blocks: Iterable[Tensor]) -> None:
    start = 0
    for block in blocks:
        target[start : start + len(block)] = block.to(target.device)
        start += len(block)


def fill_tables(tables: Mapping[str, TableData], blocks_of: Callable[[str], Iterable[Tensor]]) -> None:
    for name, table in tables.items():
        fill_rows(table.weights, blocks_of(name))


def snapshot_files(snapshot: Path) -> list[Path]:
    """A user may have put others beside them. Without a description, only the entity table is known to be ours."""
    names = r"entity|entity\.accumulators"
    with suppress(OSError, ValueError, KeyError, TypeError):
        names = "|".join(map(re.escape, json.loads((snapshot / DESCRIPTION).read_bytes())["arrays"]))
    pattern = re.compile(rf"({names})(\.\d+-of-\d+)?\.npy|{re.escape(DESCRIPTION)}")
    return [path for path in snapshot.glob("*") if pattern.fullmatch(path.name)]


class Snapshots:
    """A series of which the newest counts."""

    def __init__(self, run: RunFolder, name: str, keep: int) -> None:
        self.run, self.path, self.keep = run, run.path / name, keep

    def _numbered(self) -> list[Path]:
        numbered = [path for path in self.path.glob("*") if re.fullmatch("[0-9]{6,}", path.name)]
        return sorted(numbered, key=lambda path: -int(path.name))

    def paths(self) -> list[Path]:
        """Newest first. A user's own folder is not a snapshot, even if its name is a number."""
        return [path for path in self._numbered() if snapshot_files(path)]

    def newest(self) -> Snapshot | None:
        return next((Snapshot(path, self.run.id) for path in self.paths()), None)

    def save(self, write: Callable[[Path], Descriptions], state: Mapping[str, Any]) -> None:
        """The newest snapshot stays until this one is whole. Older ones go first, so at most two are ever on disk."""
        self.run.check_writer()
        self.path.mkdir(exist_ok=True)
        number = 1 + max((int(path.name) for path in self._numbered()), default=0)
        self.discard(self.paths()[1:])
        with atomic(self.path / f"{number:06}") as partial:
            partial.mkdir()
            content = {"run": self.run.id, "state": state, "state_crc32": checksum(state), "arrays": write(partial)}
            (partial / DESCRIPTION).write_text(json.dumps(content | {"crc32": checksum(content)}, indent=2) + "\n")
            self.run.check_writer()
        self.discard(self.paths()[self.keep :])

    @staticmethod
    def discard(paths: Iterable[Path]) -> None:
        for path in paths:
            if len(files := snapshot_files(path)) == len(list(path.glob("*"))):
                discard(path)
            for file in files:
                remove(file)


def best_models(folder: RunFolder) -> Snapshots:
    return Snapshots(folder, BEST, keep=1)


def checkpoints(folder: RunFolder) -> Snapshots:
    """The one before the last is kept in case the last turns out damaged."""
    return Snapshots(folder, CHECKPOINTS, keep=2)


def origins(folder: RunFolder) -> Snapshots:
    """The entity rows that a warm start began with."""
    return Snapshots(folder, ORIGIN, keep=1)


def saved_model(folder: RunFolder, model: Model, graph: KnowledgeGraph) -> Snapshot:
    """The best model, or else the last checkpoint."""
    best, status = best_models(folder).newest(), folder.manifest.status
    if (snapshot := best or checkpoints(folder).newest()) is None:
        if status == "finished":
            raise DamagedRunError(folder.path / BEST, "there is no model in it, and no checkpoint either")
        raise InputError(
            f"{folder.path} holds no model: none was saved, and its status is {status!r}. "
            "Wait for it, or continue it with --resume."
        )
    snapshot.check_shapes(model, graph)
    step = snapshot.state["step"]
    if status != "finished":
        what = "best model so far" if best else "last checkpoint"
        log.warning("%s is not finished (%s). This is its %s, of step %d.", folder.path, status, what, step)
    elif not best:
        log.warning("the best model is missing from %s. This is the last checkpoint, of step %d.", folder.path, step)
    return snapshot
