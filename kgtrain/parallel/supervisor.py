"""Starting child processes, talking to them, and ending them all as soon as one fails or stalls."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import torch
from torch import Tensor

from kgtrain.errors import RunError
from kgtrain.parallel.memory import SharedMemory

_POLL_SECONDS = 0.2
# Importing torch from a slow disk and compiling GPU kernels can take this long.
START_SECONDS = 600.0
# Reading the input or writing a shard may take this many times as long as a step may stall.
PATIENCE_FOR_FILES = 12


def child_environment(threads: int = 1) -> dict[str, str]:
    """A child finds the modules that this process does."""
    pools = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    return os.environ | pools | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}


@dataclass(frozen=True)
class Heartbeat:
    """A child calls this after each step, and while it waits for another process. Silence means it is stuck."""

    counts: Tensor  # (children,) int64
    child: int

    def __call__(self) -> None:
        self.counts.numpy()[self.child] += 1


@dataclass(eq=False)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    control: Connection
    heartbeat: Heartbeat
    beats: int = 0
    silence: float = 0.0


class Supervisor(ExitStack):
    """Children are fresh interpreters: a fork would break CUDA, and multiprocessing's spawn would rerun the script."""

    def __init__(self, memory: SharedMemory, children: int, stall_seconds: float) -> None:
        super().__init__()
        self.callback(self._kill_all)
        self.memory, self.stall_seconds = memory, stall_seconds
        self.children: list[Child] = []
        self._beats = memory.zeros((children,), torch.int64)
        self._unsent: list[tuple[Child, bytes]] = []

    def _kill_all(self) -> None:
        """Children hold nothing that needs saving, so they are simply killed."""
        for child in self.children:
            child.process.kill()
        for child in self.children:
            child.process.communicate()
            child.control.close()

    def next_heartbeat(self) -> Heartbeat:
        """For the job of the next `start`."""
        return Heartbeat(self._beats, len(self.children))

    def start(self, name: str, job: Any, pipes: Iterable[int], threads: int) -> Child:
        """Run `job.serve(control)` in a child, which also inherits the descriptors `pipes`."""
        payload, descriptors = self.memory.dumps(job)
        control, remote = Pipe()
        with remote:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kgtrain.parallel.child", str(remote.fileno()), name],
                stdin=subprocess.PIPE,
                pass_fds=[remote.fileno(), *descriptors, *pipes],
                env=child_environment(threads),
                process_group=0,  # Out of reach of a Ctrl-C that comes before the child can ignore it.
            )
        self.children.append(child := Child(name, process, control, self.next_heartbeat()))
        self._unsent.append((child, payload))
        return child

    def wait_until_ready(self) -> None:
        """Jobs go out only now, since a large one blocks until its child has started, and all should start at once."""
        while self._unsent:
            child, payload = self._unsent.pop()
            with suppress(OSError):  # The child is dead, which `replies` reports.
                child.control.send_bytes(payload)
        self.replies(self.children, max(self.stall_seconds, START_SECONDS))

    def process_ids(self) -> dict[str, int]:
        return {child.name: child.process.pid for child in self.children}

    def ask(self, children: Sequence[Child], requests: Iterable[Any], patience: float) -> list[Any]:
        for child, request in zip(children, requests, strict=True):
            with suppress(OSError):
                child.control.send(request)
        return self.replies(children, patience)

    def replies(self, children: Sequence[Child], patience: float) -> list[Any]:
        """One message from each of these children, while watching all."""
        replies: dict[Child, Any] = {}
        last_look = time.monotonic()
        while len(replies) < len(children):
            replies |= self._messages(_POLL_SECONDS)
            # Capped, so that a job that was suspended as a whole does not look stalled when it continues.
            waited, last_look = min(time.monotonic() - last_look, 2 * _POLL_SECONDS), time.monotonic()
            for child, beats in zip(self.children, self._beats.tolist(), strict=True):
                is_alive = beats != child.beats or child in replies
                child.beats, child.silence = beats, 0.0 if is_alive else child.silence + waited
                if child.silence > patience:
                    raise _failure(child, f"stalled: it made no progress for {patience:g} s (parallel.stall_seconds)")
        return [replies[child] for child in children]

    def check(self) -> None:
        self._messages(0)

    def _messages(self, timeout: float) -> dict[Child, Any]:
        ready = wait([child.control for child in self.children], timeout)
        return {child: receive(child) for child in self.children if child.control in ready}


def receive(child: Child) -> Any:
    try:
        message = child.control.recv()
    except (EOFError, OSError):
        status = child.process.wait()
        if status >= 0:
            raise _failure(child, f"exited with status {status}") from None
        hint = ", which is how the system ends a process when memory runs out" if status == -signal.SIGKILL else ""
        raise _failure(child, f"was killed by {signal.Signals(-status).name}{hint}") from None
    if isinstance(message, Exception):
        raise _failure(child, f"failed: {message}")
    return message


def _failure(child: Child, what: str) -> RunError:
    return RunError(f"{child.name} (process {child.process.pid}) {what.rstrip('.')}. The run is not finished.")
