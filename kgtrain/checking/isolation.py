"""Running trials in a child process. A fault in a CUDA kernel spoils its process's context for good."""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from itertools import groupby
from typing import Any, NamedTuple

import torch

from kgtrain.checking.comparisons import Result
from kgtrain.checking.trial import Trial
from kgtrain.parallel.supervisor import child_environment
from kgtrain.version import __version__

# On the relative difference from the reference. A wrong kernel is far above these, and rounding well below.
_TOLERANCES = {"fp32": 5e-3, "bf16": 5e-2}
# Stale rows alone cause a sixth of this with eight workers.
_QUEUE_TOLERANCE = 2e-2
_OF_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


class Verdict(NamedTuple):
    problem: str | None
    difference: float | None = None
    examples_per_second: float | None = None


def versions() -> dict[str, str | None]:
    """Those on which an verdict can depend. None for what is not installed."""
    loaded = {"kgtrain": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in ("triton", "numba", "numpy")}
    return (
        loaded | {"cuda": torch.version.cuda} | {name: each.version if each else None for name, each in found.items()}
    )


def verdicts(trials: Sequence[Trial]) -> Iterator[Verdict]:
    """One for each trial, in order.

    Trials share a child where they can. One that starts workers gets its own, which has not opened a context yet: a
    card in exclusive-process mode would otherwise refuse them.
    """

    def sharers(numbered: tuple[int, Trial]) -> object:
        number, trial = numbered
        devices = trial.settings["parallel.devices"]
        return number if devices != "cpu" and trial.starts_workers else devices

    for _, group in groupby(enumerate(trials), sharers):
        yield from _in_children([trial for _, trial in group])


def _in_children(waiting: list[Trial]) -> Iterator[Verdict]:
    """After a crash, a new child takes the rest."""
    # A trial is no rank, even if this process is one.
    environment = {name: value for name, value in child_environment().items() if not name.startswith(_OF_TORCHRUN)}
    while waiting:
        with tempfile.TemporaryFile("w+") as request, tempfile.TemporaryFile("w+", errors="replace") as errors:
            json.dump(waiting, request)
            request.seek(0)
            command = [sys.executable, "-P", "-m", "kgtrain.checking.trial"]
            streams: dict[str, Any] = {"stdin": request, "stdout": subprocess.PIPE, "stderr": errors}
            with subprocess.Popen(command, env=environment, process_group=0, **streams) as child:
                try:
                    for line in child.stdout or ():
                        if line.startswith(b'{"difference"'):  # A compiler may print there too.
                            yield judged(waiting.pop(0), Result(**json.loads(line)))
                except BaseException:
                    os.killpg(child.pid, signal.SIGKILL)
                    raise
            if waiting:
                errors.seek(0)
                del waiting[0]
                yield Verdict(f"it crashed: {_cause(child.returncode, errors.read())}")


def judged(trial: Trial, result: Result) -> Verdict:
    tolerance = (
        _QUEUE_TOLERANCE if trial.comparison == "queue" else _TOLERANCES.get(trial.settings["train.precision"], 0)
    )
    if result.difference <= tolerance:
        return Verdict(None, *result)
    if trial.comparison in ("sampler", "ranking"):
        return Verdict("it differs from the host's", result.difference)
    return Verdict(
        f"it differs from the reference by {result.difference:.2g} of its effect", min(result.difference, 1e30)
    )


def _cause(status: int, errors: str) -> str:
    if status < 0:
        return signal.Signals(-status).name
    # Advice may follow the line that names the exception.
    lines = [line for line in errors.splitlines() if "Error" in line.partition(":")[0] or line.startswith("Timeout")]
    return lines[-1].strip()[:300] if lines else f"exit status {status}"
