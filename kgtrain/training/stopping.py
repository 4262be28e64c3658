"""Requests to stop a run early: Ctrl-C, other signals and the time limit."""

import math
import signal
import threading
import time
from contextlib import ExitStack
from types import FrameType
from typing import Self

from kgtrain.signals import signals_to_handle


class StopRequested(Exception):
    """Raised where work can be dropped and done again after a resume."""


class StopRequest(ExitStack):
    """Inside its block, a first signal only asks for a stop. A second Ctrl-C stops at once."""

    def __init__(self, time_limit: float | None = None, started: float = 0.0) -> None:
        """The limit counts from `started`, a `time.monotonic()`."""
        super().__init__()
        self._deadline = started + (time_limit or math.inf)
        self.signal: int | None = None  # the first that this process, or another rank, has received

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in signals_to_handle():
                self.callback(signal.signal, number, signal.signal(number, self._on_signal))
        return self

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number

    @property
    def is_set(self) -> bool:
        return self.signal is not None or time.monotonic() >= self._deadline

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline == math.inf else max(1e-3, self._deadline - time.monotonic())

    @property
    def cause(self) -> str:
        return signal.Signals(self.signal).name if self.signal else "train.time_limit_seconds"

    @property
    def exit_status(self) -> int:
        return 128 + (self.signal or signal.SIGTERM)
