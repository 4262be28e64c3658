"""Telling a sound run from one whose files were cut, edited or mixed up with another run's."""

import json
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.errors import InputError

GROUP = "group.json"


class DamagedRunError(InputError):
    def __init__(self, path: Path, cause: object) -> None:
        self.problem = f"{path} is damaged or missing, or was changed: {str(cause).rstrip('.')}."
        super().__init__(f"{self.problem} Restore it from a copy, or train again with --overwrite.")


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Report whatever goes wrong in the block as damage to this file. Parsers raise errors of every kind."""
    try:
        yield path
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
        raise DamagedRunError(path, cause) from None


def map_array(path: Path) -> np.ndarray:
    """A .npy file, read only as it is used."""
    with reading(path), warnings.catch_warnings(action="ignore"):
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def checksum(value: Any) -> int:
    """Of a JSON value, however it is laid out."""
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def sealed(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """With a checksum of all but the status, which a reader checks against the other fields."""
    return {**manifest, "crc32": checksum({key: manifest[key] for key in manifest if key not in ("crc32", "status")})}


def read_group(folder: Path) -> dict[str, Any] | None:
    """What a folder of several runs says of itself. None for any other folder."""
    if (folder / "run.json").exists() or not (folder / GROUP).is_file():
        return None
    try:
        with reading(folder / GROUP) as path:
            if (group := json.loads(path.read_bytes())) != sealed(group):
                raise ValueError("its checksum is wrong")
            return group
    except DamagedRunError as error:
        raise InputError(f"{error.problem} Restore it from a copy, or use the run folders beside it.") from None
