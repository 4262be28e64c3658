"""Telling a sound run from one whose files were cut, edited or mixed up with another run's."""

import json
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.schema import KEYS, Config, tagged
from kgtrain.config.tags import Tag
from kgtrain.errors import InputError
from kgtrain.version import __version__

FORMAT = 2
GROUP = "group.json"
_STATUSES = ("starting", "running", "interrupted", "failed", "finished")
# The fields that every format has, once a run has started.
_FIELDS = {"command": list, "given": dict, "total_steps": int, "digests": dict}
_DECISIVE = ("model.", "encoder.", "eval.", "negatives.typed", "data.type_separator")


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
    """With a checksum of all but the status, which `read_manifest` checks against the other fields."""
    return {**manifest, "crc32": checksum({key: manifest[key] for key in manifest if key not in ("crc32", "status")})}


def read_manifest(path: Path) -> dict[str, Any]:
    with reading(path):
        manifest = json.loads(path.read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{path.parent} has run format {manifest['format']}, from kgtrain {manifest.get('version')}. "
                f"This is kgtrain {__version__}, which reads formats up to {FORMAT}. Upgrade kgtrain."
            )
        status, is_sealed = manifest["status"], manifest["format"] > 1 or "crc32" in manifest
        if is_sealed and manifest != sealed(manifest):
            raise ValueError("its checksum is wrong")
        lacks_results = is_sealed and status == "finished" and manifest.get("results_crc32") is None
        if status not in _STATUSES or (status == "starting") == ("digests" in manifest) or lacks_results:
            raise ValueError(f"its status cannot be {status!r}")
        for name, kind in _FIELDS.items() if status != "starting" else ():
            if not isinstance(manifest[name], kind):
                raise ValueError(f"its {name} should be a {kind.__name__}")
        if status != "starting" and {type(word) for word in manifest["command"]} - {str}:
            raise ValueError("its command should be a list of words")
        return manifest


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


def changed_setting(config: Config, manifest: Mapping[str, Any]) -> str | None:
    """How the settings in a run's config.yaml differ from those that it was trained with, if they do."""
    now = config.flat()
    if "settings" not in manifest and "final_sample" not in config.eval.model_fields_set:  # The last that is written.
        return "it is incomplete"
    # While a resumed run replaces its config.yaml, either version is right.
    versions = [manifest[key] for key in ("settings", "earlier_settings") if manifest.get(key)]
    for saved in reversed(versions or [_implied(manifest)]):
        # Paths are left out, because they are read relative to the folder.
        if not (changed := [key for key in saved if key not in tagged(Tag.PATH) and now.get(key) != saved[key]]):
            return None
    return f"{changed[0]} was {saved[changed[0]]} and is now {now.get(changed[0])}"


def _implied(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 has only the settings that were given. These are what those say about scores and metrics."""
    given = {key: value for key, value in manifest["given"].items() if key.startswith(_DECISIVE) and value is not None}
    if "imported" in manifest:
        name = str(manifest["imported"]["model_name"]).lower()
        return {"model.name": "transe_l2" if name == "transe" else name}
    if manifest["given"].get("init.run"):
        return given
    defaults = {key: KEYS[key].default for key in ("model.name", "model.score_clamp", "encoder.name")}
    return defaults | {"model.phase_scale": 10.0 if given.get("model.name") == "rotate" else 1.0} | given
