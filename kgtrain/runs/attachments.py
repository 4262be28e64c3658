"""What is fitted to a finished model and stored beside it, such as a re-ranker.

An attachment is a file of arrays whose name is its checksum. It counts once run.json names it, so it is there whole or
not at all. run.json also says which model it was fitted to. An array that grows with the entities lies in a file beside
it, to be mapped, and the attachment has its checksum.
"""

import io
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kgtrain.errors import InputError
from kgtrain.files import PathLike, atomic, is_partial, remove
from kgtrain.runs.claim import locked
from kgtrain.runs.folder import REPLACED, RunFolder
from kgtrain.runs.integrity import DamagedRunError, map_array, reading

_MAPPED = "mapped."  # begins the name of such an array


class Stored(NamedTuple):
    """An attachment is read with the model, but its faults matter only to a command that uses it."""

    arrays: Mapping[str, np.ndarray] | None = None
    file: str | None = None  # named by its checksum
    damage: InputError | None = None
    is_stale: bool = False  # It was fitted to another model.


class Attachment(NamedTuple):
    name: str  # of its folder, and of its field in run.json
    remedy: str

    def files(self, run: Path) -> list[Path]:
        return [path for path in (run / self.name).glob("*") if re.fullmatch(r"[0-9a-f]{8}\.np[yz]", path.name)]

    def save(self, run: RunFolder, model: int | None, arrays: Mapping[str, np.ndarray]) -> None:
        """`model` is the fingerprint of what it fits, or None if it is stale. The caller holds the run's lock."""
        (folder := run.path / self.name).mkdir(exist_ok=True)
        checksums = {
            name: np.array(zlib.crc32(array.data)) for name, array in arrays.items() if name.startswith(_MAPPED)
        }
        beside = {folder / f"{checksum:08x}.npy": arrays[name] for name, checksum in checksums.items()}
        for path, array in beside.items():
            with atomic(path) as partial, partial.open("wb") as stream:
                np.save(stream, array)
        np.savez_compressed(content := io.BytesIO(), allow_pickle=False, **{**arrays, **checksums})
        with atomic(target := folder / f"{zlib.crc32(content.getbuffer()):08x}.npz") as partial:
            partial.write_bytes(content.getbuffer())
        run.amend(**{self.name: {"file": target.name, "model": model}})
        for path in {*self.files(run.path), *filter(is_partial, folder.iterdir())} - {target, *beside}:
            remove(path)

    def read_even_if_stale(self, run: RunFolder) -> Stored:
        """For fitting another in the same way."""
        entry = run.manifest.attachments.get(self.name)
        return self.read(run, entry.model if entry else None)

    def read(self, run: RunFolder, model: int | None) -> Stored:
        if not (entry := run.manifest.attachments.get(self.name)):
            return Stored()
        if entry.model != model:
            return Stored(is_stale=True)
        try:
            with reading(run.path / self.name / entry.file) as path:
                if f"{zlib.crc32(content := path.read_bytes()):08x}" != path.stem:
                    raise ValueError("its checksum is wrong")
                arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
            for name, checksum in [(name, int(array)) for name, array in arrays.items() if name.startswith(_MAPPED)]:
                with reading(path.with_name(f"{checksum:08x}.npy")) as beside:
                    arrays[name] = map_array(beside)
                    if zlib.crc32(arrays[name].data) != checksum:
                        raise ValueError("its checksum is wrong")
            return Stored(arrays, path.name)
        except DamagedRunError as error:
            return Stored(damage=InputError(f"{error.problem} Restore it from a copy, or {self.remedy}."))


RERANKER = Attachment("reranker", "run `kgtrain rerank` again. --no-rerank goes on without it")
CALIBRATION = Attachment("calibration", "run `kgtrain calibrate` again")
ATTACHMENTS = (RERANKER, CALIBRATION)


@contextmanager
def attaching(run: PathLike) -> Iterator[RunFolder]:
    """The run, locked against training and other attachments."""
    if (path := RunFolder.open(run).path).name == REPLACED:
        raise InputError(f"the new run in {run} has no model yet. Wait for it, or continue it with --resume.")
    with locked(path, "copy the run and work on the copy."):
        yield RunFolder.open(path)
