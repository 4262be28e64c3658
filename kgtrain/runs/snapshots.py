"""Saved tables: the best model, and checkpoints. Each is a numbered folder that appears whole or not at all."""

import json
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.files import PARTIAL_SUFFIX, atomic, remove
from kgtrain.runs.arrays import Descriptions, as_tensor, read_blocks, shard_suffix
from kgtrain.runs.folder import BEST, CHECKPOINTS, DamagedRunError, RunFolder, map_array, reading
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
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path / DESCRIPTION) as description:
            content = json.loads(description.read_bytes())
            self.state: dict[str, Any] = content["state"]
            self._arrays: Descriptions = content["arrays"]
            if content["state_crc32"] != _state_checksum(self.state):
                raise DamagedRunError(description, "its checksum is wrong")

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
        """Verified, read-only tensors that are mapped from the files."""
        return {name: self._mapped(name) for name in names}

    def _mapped(self, name: str) -> Tensor:
        if "shards" in self._arrays.get(name, ()):
            with tempfile.TemporaryFile() as stream:
                stream.writelines(block.data for block in self.blocks(name))
                stream.flush()
                return as_tensor(np.memmap(stream, np.float32, "r", shape=tuple(self._arrays[name]["shape"])))
        for _ in self.blocks(name):
            pass
        return as_tensor(map_array(self.path / f"{name}.npy"))


def fill_rows(target: Tensor, blocks: Iterable[Tensor]) -> None:
    start = 0
    for block in blocks:
        target[start : start + len(block)] = block.to(target.device)
        start += len(block)


def fill_tables(tables: Mapping[str, TableData], blocks_of: Callable[[str], Iterable[Tensor]]) -> None:
    for name, table in tables.items():
        fill_rows(table.weights, blocks_of(name))


def _state_checksum(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


class Snapshots:
    """A series of which the newest counts."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path, self.keep = path, keep

    def paths(self) -> list[Path]:
        """Newest first."""
        numbered = [path for path in self.path.glob("*") if path.name.isdecimal()]
        return sorted(numbered, key=lambda path: -int(path.name))

    def newest(self) -> Snapshot | None:
        return next(map(Snapshot, self.paths()), None)

    def save(self, write: Callable[[Path], Descriptions], state: Mapping[str, Any]) -> None:
        """The newest snapshot stays until this one is whole. Older ones go first, so at most two are ever on disk."""
        self.path.mkdir(exist_ok=True)
        earlier = self.paths()
        self.discard(earlier[1:])
        with atomic(self.path / f"{int(earlier[0].name) + 1 if earlier else 1:06}") as partial:
            partial.mkdir()
            content = {"state": state, "state_crc32": _state_checksum(state), "arrays": write(partial)}
            (partial / DESCRIPTION).write_text(json.dumps(content, indent=2) + "\n")
        self.discard(self.paths()[self.keep :])

    @staticmethod
    def discard(paths: Iterable[Path]) -> None:
        for path in paths:
            # Renamed first, so that a kill cannot leave half a snapshot under a valid name.
            remove(path.rename(path.with_name(f".{path.name}{PARTIAL_SUFFIX}")))


def best_models(folder: RunFolder) -> Snapshots:
    return Snapshots(folder.path / BEST, keep=1)


def checkpoints(folder: RunFolder) -> Snapshots:
    """The one before the last is kept in case the last turns out damaged."""
    return Snapshots(folder.path / CHECKPOINTS, keep=2)


def saved_model(folder: RunFolder) -> Snapshot:
    """The best model, or the last checkpoint of a run that has not got as far as that."""
    snapshot, status = best_models(folder).newest() or checkpoints(folder).newest(), folder.manifest["status"]
    if snapshot is None:
        raise InputError(f"{folder.path} holds no model: none was saved, and its status is {status!r}.")
    if status != "finished":
        log.warning(
            "%s is not finished (%s). This is its model of step %d.", folder.path, status, snapshot.state["step"]
        )
    return snapshot


def restore(folder: RunFolder, tables: Mapping[str, TableData]) -> dict[str, Any] | None:
    """Fill the tables from the newest sound checkpoint and give its state, or None where there is no checkpoint."""
    series, targets, problems = checkpoints(folder), arrays_of(tables), []
    for position, path in enumerate(paths := series.paths()):
        try:
            snapshot = Snapshot(path)
            for name, target in targets.items():
                fill_rows(target, map(torch.from_numpy, snapshot.blocks(name)))
        except DamagedRunError as error:
            problems.append(str(error))
            continue
        if problems:
            log.warning("%s Resuming from the checkpoint before it, at step %d.", problems[0], snapshot.state["step"])
            series.discard(paths[:position])
        return snapshot.state
    if problems:
        raise InputError(f"{problems[0]} No earlier checkpoint is sound. Restore it, or start again with --overwrite.")
    return None
