"""What is fitted to a finished model and stored beside it, such as a re-ranker.

An attachment is a file of arrays whose name is its checksum. It counts once run.json names it, so it is there whole or
not at all. run.json also says which model it was fitted to.
"""

import io
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kgtrain.errors import InputError
from kgtrain.files import atomic, is_partial, remove
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.integrity import DamagedRunError, reading


class Attachment(NamedTuple):
    name: str  # of its folder, and of its field in run.json
    remedy: str

    def files(self, run: Path) -> list[Path]:
        return [path for path in (run / self.name).glob("*") if re.fullmatch(r"[0-9a-f]{8}\.npz", path.name)]

    def save(self, run: RunFolder, model: int, arrays: Mapping[str, np.ndarray]) -> None:
        """`model` is the fingerprint of what it was fitted to. The caller holds the run's lock."""
        np.savez_compressed(content := io.BytesIO(), allow_pickle=False, **arrays)
        (folder := run.path / self.name).mkdir(exist_ok=True)
        with atomic(target := folder / f"{zlib.crc32(content.getbuffer()):08x}.npz") as partial:
            partial.write_bytes(content.getbuffer())
        run.amend(**{self.name: {"file": target.name, "model": model}})
        for path in {*self.files(run.path), *filter(is_partial, folder.iterdir())} - {target}:
            remove(path)

    def is_stale(self, run: RunFolder, model: int) -> bool:
        with reading(run.path / "run.json"):
            return self.name in run.manifest and run.manifest[self.name]["model"] != model

    def load(self, run: RunFolder, model: int) -> dict[str, np.ndarray] | None:
        """None if the run has none that was fitted to this model."""
        if self.name not in run.manifest or self.is_stale(run, model):
            return None
        try:
            with reading(run.path / self.name / str(run.manifest[self.name].get("file"))) as path:
                if f"{zlib.crc32(content := path.read_bytes()):08x}" != path.stem:
                    raise ValueError("its checksum is wrong")
                return dict(np.load(io.BytesIO(content), allow_pickle=False))
        except DamagedRunError as error:
            raise InputError(f"{error.problem} Restore it from a copy, or {self.remedy}.") from None


RERANKER = Attachment("reranker", "run `kgtrain rerank` again. --no-rerank goes on without it")
ATTACHMENTS = (RERANKER,)


def made_stale(manifest: Mapping[str, dict]) -> dict[str, dict]:
    """The fields for a run that is trained further."""
    return {each.name: manifest[each.name] | {"model": None} for each in ATTACHMENTS if each.name in manifest}
