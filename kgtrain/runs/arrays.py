"""Tables as .npy files, written and read block by block under a checksum."""

import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgtrain.errors import DivergedError
from kgtrain.runs.integrity import DamagedRunError, map_array, reading
from kgtrain.tables.store import row_blocks

# By array: its "shape", and its "crc32", or under "shards" that of each of its shards.
Descriptions = dict[str, dict[str, Any]]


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


def write_arrays(arrays: Mapping[str, Tensor], folder: Path, suffix: str = "") -> Descriptions:
    described = {}
    for name, tensor in arrays.items():
        blocks = (tensor[rows].cpu().numpy() for rows in row_blocks(*tensor.shape))
        checksum = write_array(folder / f"{name}{suffix}.npy", tensor.shape, blocks)
        described[name] = {"shape": list(tensor.shape), "crc32": checksum}
    return described


def shard_suffix(shard: int, shards: int) -> str:
    return f".{shard}-of-{shards}"


def as_tensor(array: np.ndarray) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch has no notion of a read-only tensor.
        return torch.from_numpy(array)


def map_table(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    if (array := map_array(path)).shape != shape or array.dtype != np.float32 or not array.flags.c_contiguous:
        raise DamagedRunError(path, f"it should hold float32 values of shape {shape}")
    return array


def check_table(path: Path, table: np.ndarray, crc32: int) -> None:
    if zlib.crc32(table.data) != crc32:
        raise DamagedRunError(path, "its checksum is wrong")


def read_blocks(path: Path, shape: tuple[int, int], crc32: int, size: int) -> Iterator[np.ndarray]:
    """Blocks of `size` rows, read and not mapped so that they leave memory again. The last waits for the checksum."""
    with reading(path), path.open("rb") as stream:
        stream.seek(-map_table(path, shape).nbytes, 2)
        checksum = 0
        for rows in row_blocks(*shape, size * shape[1]):
            block = np.empty((rows.stop - rows.start, shape[1]), np.float32)
            stream.readinto(block.data)
            checksum = zlib.crc32(block.data, checksum)
            if rows.stop == shape[0] and checksum != crc32:
                raise DamagedRunError(path, "its checksum is wrong")
            yield block
