"""The checks, before any work, that all ranks were started for the same run and can all take part."""

import hashlib
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kgtrain.config.schema import DATA_SET_NAMES, Config, tagged
from kgtrain.config.tags import Tag
from kgtrain.console import quietly
from kgtrain.data.sources import find_sources
from kgtrain.errors import InputError
from kgtrain.files import PARTIAL_SUFFIX
from kgtrain.parallel.cluster.ranks import SEE, Ranks
from kgtrain.version import __version__

_SAMPLE_BYTES = 2**20


class Introduction(NamedTuple):
    settings: dict[str, Any]
    inputs: dict[str, Any]
    files: list[str] | None  # a fingerprint of each input file, or None where this rank cannot see them
    launch: str | None
    problem: str | None


def _fingerprint(path: Path) -> str:
    """The size and both ends of a file. Only rank 0 reads all of it."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        start = stream.read(_SAMPLE_BYTES)
        stream.seek(max(0, size - _SAMPLE_BYTES))
        return f"{size} {hashlib.sha256(start + stream.read()).hexdigest()}"


def _input_files(config: Config) -> list[str] | None:
    if config.data.path in DATA_SET_NAMES:
        return None
    try:
        with quietly():
            files = find_sources(config.data).files
        return [f"{split} {_fingerprint(path)}" for split in files for path in files[split] if path.is_file()]
    except (InputError, OSError):
        return None


def _launch_name() -> str | None:
    """The same across the restarts of one torchrun agent, which makes one log folder for its whole life."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if len(error_file.parents) < 3:
        return None
    return hashlib.sha256(f"{socket.gethostname()} {error_file.parents[2]}".encode()).hexdigest()[:16]


def agree(ranks: Ranks, config: Config, options: dict[str, Any], problem: str | None) -> tuple[list[str], str | None]:
    """The names of the torchrun agents, and the first reason, if any, why these ranks cannot run together."""
    settings = config.flat() | options | {"the version of kgtrain": __version__}
    inputs = {key: settings.pop(key) for key in tagged(Tag.INPUT)}
    answers = ranks.gather((settings, inputs, _input_files(config), _launch_name(), problem))
    everyone = [Introduction(*answer) for answer in answers]
    return sorted({introduction.launch for introduction in everyone if introduction.launch}), next(
        _objections(everyone), None
    )


def _objections(everyone: list[Introduction]) -> Iterator[str]:
    first = everyone[0]
    for rank, other in enumerate(everyone):
        if other.problem:
            yield f"rank {rank}: {other.problem}"
        compares_files = first.files is not None and other.files is not None
        ours, theirs = (
            introduction.settings | ({} if compares_files else introduction.inputs) for introduction in (first, other)
        )
        for key in (key for key in ours if ours[key] != theirs.get(key)):
            yield (
                f"the ranks disagree: {key} is {ours[key]} on rank 0 and {theirs.get(key)} on rank {rank}. "
                "Start the same command on every machine."
            )
        if compares_files and first.files != other.files:
            yield f"the ranks disagree: rank {rank} has other data files than rank 0. Make them the same."


def sees(folder: Path, marker: str) -> bool:
    try:
        return (folder / marker).exists() and os.access(folder, os.W_OK)
    except OSError:
        return False


def check_shared(ranks: Ranks, folder: Path) -> None:
    """On rank 0. The others look for a new file, so that a folder of the same name on their own disk does not pass."""
    marker = folder / f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
    marker.touch()
    try:
        with ranks.in_step():
            ranks.order(SEE, folder.absolute(), marker.name)
            answers = ranks.gather(True)
    finally:
        marker.unlink()
    if not all(answers):
        raise InputError(
            f"rank {answers.index(False)} cannot see or write in {folder.absolute()}. Each rank saves its own shard "
            "there, so --out must be on a file system that all machines share."
        )
