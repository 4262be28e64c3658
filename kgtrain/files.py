"""Writing files and folders so that a reader, or a crash, sees the old version or the new and never a part."""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.errors import InputError

if TYPE_CHECKING:
    from numpy import ndarray
    from numpy.typing import DTypeLike

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a temporary file or folder of ours, if it is there. On NFS one that is being read stays, for next time."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def discard(path: Path) -> None:
    """Like `remove`, but it is renamed first, so that a kill cannot leave half of it under the old name."""
    with suppress(OSError):
        remove(path.rename(_partial_beside(path)))


def _partial_beside(target: Path) -> Path:
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")


def is_partial(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith(PARTIAL_SUFFIX)


@contextmanager
def _staged(partial: Path, target: Path, publish: Callable[[], object]) -> Iterator[Path]:
    try:
        yield partial
        for path in (*partial.rglob("*"), partial) if partial.is_dir() else (partial,):
            _sync(path)
        publish()
        _sync(partial.parent)
    except OSError as error:
        # The temporary name, or none at all when the disk is full, would tell the user nothing.
        raise OSError(error.errno, os.strerror(error.errno) if error.errno else str(error), str(target)) from error
    finally:
        remove(partial)


def atomic(target: Path) -> AbstractContextManager[Path]:
    """A path at which to create a file or a folder. It becomes `target` once the block ends without an error."""
    partial = _partial_beside(target)

    def publish() -> None:
        if target.is_file():
            shutil.copymode(target, partial)
        partial.replace(target)

    return _staged(partial, target, publish)


def new_output(target: Path) -> AbstractContextManager[Path]:
    """Like `atomic`, for a path that a user chose. One that exists is refused before the work begins."""
    if target.exists():
        raise InputError(f"{target} already exists. Remove it, or choose another name.")
    try:
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {error.filename}: {error.strerror}. Choose another --out.") from None
    return atomic(target.resolve())


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Like `new_output`, for a folder.

    An empty one is filled and not replaced, since it may be a mount point, be private, or have a shell in it.
    """
    partial = _partial_beside(target / "new")

    def move_in() -> None:
        # A JSON file describes the others, so it comes last.
        for entry in sorted(partial.iterdir(), key=lambda path: path.suffix == ".json"):
            entry.rename(target / entry.name)

    is_empty = target.is_dir() and all(is_partial(entry) or entry.name == "lost+found" for entry in target.iterdir())
    with _staged(partial, target, move_in) if is_empty else new_output(target) as folder:
        folder.mkdir()
        yield folder


def write_text(target: Path, text: str) -> None:
    with atomic(target) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=2, allow_nan=False) + "\n")


@contextmanager
def rereadable(path: Path) -> Iterator[Path]:
    """The file itself, or a copy of a pipe."""
    if not path.is_fifo():
        yield path
        return
    with path.open("rb") as pipe, tempfile.NamedTemporaryFile(suffix=f"-{path.name}") as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)


def scratch_array(shape: tuple[int, ...], dtype: "DTypeLike") -> "ndarray":
    """Zeros in a nameless file, so that an array of any size takes no memory that the system cannot reclaim."""
    import numpy as np  # The command line imports this module, and `--help` must stay fast.

    with tempfile.TemporaryFile() as stream:
        return np.memmap(stream, dtype, "w+", shape=shape) if all(shape) else np.zeros(shape, dtype)
