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
from typing import Any, NamedTuple

import torch

from kgtrain.parallel.supervisor import child_environment
from kgtrain.version import __version__

# On the relative difference from the reference. A wrong kernel is far above these, and rounding well below.
_TOLERANCES = {"fp32": 5e-3, "bf16": 5e-2}


class Outcome(NamedTuple):
    problem: str | None
    difference: float | None = None
    examples_per_second: float | None = None


def versions() -> dict[str, str | None]:
    """Those on which an outcome can depend. None for what is not installed."""
    own = {"kgtrain": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in ("triton", "numba", "numpy")}
    return own | {"cuda": torch.version.cuda} | {name: each.version if each else None for name, each in found.items()}


def outcomes(trials: Sequence[dict[str, Any]], *, timed: bool) -> Iterator[Outcome]:
    """One for each trial's settings, whose precision is not `auto`. After a crash, a new child takes the rest."""
    waiting = list(trials)
    while waiting:
        with tempfile.TemporaryFile("w+") as request, tempfile.TemporaryFile("w+", errors="replace") as errors:
            json.dump([waiting, timed], request)
            request.seek(0)
            command = [sys.executable, "-P", "-m", "kgtrain.checking.trial"]
            streams: dict[str, Any] = {"stdin": request, "stdout": subprocess.PIPE, "stderr": errors}
            with subprocess.Popen(command, env=child_environment(), process_group=0, **streams) as child:
                try:
                    for line in child.stdout or ():
                        if line.startswith(b'{"difference"'):  # A compiler may print there too.
                            yield _judged(json.loads(line), waiting.pop(0)["train.precision"])
                except BaseException:
                    os.killpg(child.pid, signal.SIGKILL)
                    raise
            if waiting:
                errors.seek(0)
                del waiting[0]
                yield Outcome(f"it crashed: {_cause(child.returncode, errors.read())}")


def _judged(result: dict[str, Any], precision: str) -> Outcome:
    difference = result["difference"]
    if difference <= _TOLERANCES[precision]:
        return Outcome(None, difference, result["examples_per_second"])
    return Outcome(f"it differs from the reference by {difference:.2g} of its effect", min(difference, 1e30))


def _cause(status: int, errors: str) -> str:
    if status < 0:
        return signal.Signals(-status).name
    # Advice may follow the line that names the exception.
    lines = [line for line in errors.splitlines() if "Error" in line.partition(":")[0] or line.startswith("Timeout")]
    return lines[-1].strip()[:300] if lines else f"exit status {status}"
