"""Writing files and folders so that a reader, or a crash, sees the old version or the new and never a part."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kgtrain.errors import InputError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """A path at which to create a file or a folder. It becomes `target` once the block ends without an error."""
    partial = target.with_name(f".{target.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        remove(partial)
        yield partial
        for path in (*partial.rglob("*"), partial) if partial.is_dir() else (partial,):
            _sync(path)
        partial.replace(target)
        _sync(target.parent)
    except OSError as error:
        # The temporary name, or none at all when the disk is full, would tell the user nothing.
        raise OSError(error.errno, os.strerror(error.errno) if error.errno else str(error), str(target)) from error
    finally:
        remove(partial)


@contextmanager
def new_output(target: Path) -> Iterator[Path]:
    """Like `atomic`, for a path that a user chose. One that holds anything is refused before the work begins."""
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{target} already exists. Remove it, or choose another name.")
    try:
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {error.filename}: {error.strerror}. Choose another --out.") from None
    with atomic(target.resolve()) as partial:
        yield partial


def write_text(target: Path, text: str) -> None:
    with atomic(target) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=2, allow_nan=False) + "\n")
