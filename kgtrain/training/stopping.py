"""Requests to stop a run early: Ctrl-C, SIGTERM and the time limit."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from kgtrain.console import log


class StopRequested(Exception):
    """Raised where work can be dropped and done again after a resume."""


class StopRequest:
    """Inside its block, a first signal only asks for a stop. A second Ctrl-C stops at once."""

    def __init__(self, time_limit: float | None, started: float) -> None:
        """The limit counts from `started`, a `time.monotonic()`."""
        self._deadline = None if time_limit is None else started + time_limit
        self._signal: signal.Signals | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {
                number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = self._signal or signal.Signals(number)

    @property
    def signal_number(self) -> int | None:
        return self._signal and int(self._signal)

    def relay(self, number: int | None) -> None:
        """Note a signal that another process has received."""
        self._signal = self._signal or (signal.Signals(number) if number else None)

    @property
    def is_signalled(self) -> bool:
        return self._signal is not None

    @property
    def is_set(self) -> bool:
        return self.is_signalled or (self._deadline is not None and time.monotonic() >= self._deadline)

    @property
    def cause(self) -> str:
        return self._signal.name if self._signal else "train.time_limit_seconds"

    @property
    def exit_status(self) -> int:
        return 128 + (self._signal or signal.SIGTERM)

    def announce(self) -> None:
        log.info("Stopping on %s, once a checkpoint is saved.", self.cause)
