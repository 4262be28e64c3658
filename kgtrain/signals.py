"""The signals that ask a command to stop."""

import signal
from types import FrameType
from typing import NoReturn

# A dropped connection, and the warnings that schedulers send before they kill a job.
_OPTIONAL = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_OPTIONAL)


def unwind(number: int, _frame: FrameType | None) -> NoReturn:
    """A handler that exits, so that child processes and partial files go."""
    raise SystemExit(128 + number)


def signals_to_handle() -> list[signal.Signals]:
    """Without those that nohup has turned off, or that a Python caller handles itself."""
    free = [number for number in _OPTIONAL if signal.getsignal(number) in (signal.SIG_DFL, unwind)]
    return [signal.SIGINT, signal.SIGTERM, *free]
