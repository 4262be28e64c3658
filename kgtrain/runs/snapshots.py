"""Saved tables: the best model, and checkpoints. Each is a numbered folder that appears whole or not at all."""

import json
import warnings
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgtrain.console import log
from kgtrain.errors import DivergedError, InputError
from kgtrain.files import PARTIAL_SUFFIX, atomic, remove
from kgtrain.runs.folder import BEST, CHECKPOINTS, DamagedRunError, RunFolder, map_array, reading
from kgtrain.tables.store import TableData, row_blocks

DESCRIPTION = "snapshot.json"


def weights_of(tables: Mapping[str, TableData]) -> dict[str, Tensor]:
    return {name: table.weights for name, table in tables.items()}


def arrays_of(tables: Mapping[str, TableData]) -> dict[str, Tensor]:
    """What a checkpoint holds, by file stem."""
    return weights_of(tables) | {f"{name}.accumulators": table.accumulators for name, table in tables.items()}


def write_array(path: Path, shape: tuple[int, ...], blocks: Iterable[np.ndarray]) -> int:
    """Write float32 blocks as one .npy file, and give the CRC-32 of the values."""
    checksum = 0
    with path.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": tuple(shape)})
        for block in map(np.ascontiguousarray, blocks):
            if not np.isfinite(block).all():
                raise DivergedError(f"the {path.stem} table holds values that are not finite")
            stream.write(block.data)
            checksum = zlib.crc32(block.data, checksum)
    return checksum


class Snapshot:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path / DESCRIPTION) as description:
            content = json.loads(description.read_bytes())
            self.state: dict[str, Any] = content["state"]
            self._arrays: dict[str, dict[str, Any]] = content["arrays"]
            if content["state_crc32"] != _state_checksum(self.state):
                raise DamagedRunError(description, "its checksum is wrong")

    def load(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Verified, read-only tensors that are mapped from the files."""
        tensors = {}
        for name in names:
            with reading(self.path / f"{name}.npy") as path:
                array, expected, checksum = map_array(path), self._arrays[name], 0
                if list(array.shape) != expected["shape"] or array.dtype != np.float32:
                    raise DamagedRunError(path, f"it should hold float32 values of shape {expected['shape']}")
                with path.open("rb") as stream:  # Read, not mapped, so that the check itself holds no memory.
                    stream.seek(-array.nbytes, 2)
                    while block := stream.read(2**22):
                        checksum = zlib.crc32(block, checksum)
                if checksum != expected["crc32"]:
                    raise DamagedRunError(path, "its checksum is wrong")
            with warnings.catch_warnings(action="ignore"):  # torch has no notion of a read-only tensor.
                tensors[name] = torch.from_numpy(array)
        return tensors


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

    def save(self, arrays: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        """The newest snapshot stays until this one is whole. Older ones go first, so at most two are ever on disk."""
        self.path.mkdir(exist_ok=True)
        earlier = self.paths()
        self.discard(earlier[1:])
        with atomic(self.path / f"{int(earlier[0].name) + 1 if earlier else 1:06}") as partial:
            partial.mkdir()
            described = {}
            for name, tensor in arrays.items():
                blocks = (tensor[rows].cpu().numpy() for rows in row_blocks(*tensor.shape))
                checksum = write_array(partial / f"{name}.npy", tensor.shape, blocks)
                described[name] = {"shape": list(tensor.shape), "crc32": checksum}
            content = {"state": state, "state_crc32": _state_checksum(state), "arrays": described}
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


def restore(folder: RunFolder, tables: Mapping[str, TableData]) -> dict[str, Any] | None:
    """Fill the tables from the newest sound checkpoint and give its state, or None where there is no checkpoint."""
    series, targets, problems = checkpoints(folder), arrays_of(tables), []
    for position, path in enumerate(paths := series.paths()):
        try:
            snapshot = Snapshot(path)
            saved = snapshot.load(targets)
        except DamagedRunError as error:
            problems.append(str(error))
            continue
        for name, target in targets.items():
            for rows in row_blocks(*target.shape):
                target[rows] = saved[name][rows].to(target.device)
        if problems:
            log.warning("%s Resuming from the checkpoint before it, at step %d.", problems[0], snapshot.state["step"])
            series.discard(paths[:position])
        return snapshot.state
    if problems:
        raise InputError(f"{problems[0]} No earlier checkpoint is sound. Restore it, or start again with --overwrite.")
    return None
