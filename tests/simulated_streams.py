"""The streams and events of `simulated_gpu`. Without SIMULATED_LATENESS, all work is done at once."""

import mmap
import os
import queue
import random
import threading
import time
import traceback
from contextlib import contextmanager
from functools import cache

_LATENESS = float(os.environ.get("SIMULATED_LATENESS", 0))
_STREAMS, _CURRENT = [], threading.local()


class Stream:
    def __init__(self):
        self._work, self._random = queue.Queue(), random.Random()
        _STREAMS.append(self)
        if _LATENESS:
            threading.Thread(target=self._serve, daemon=True).start()

    def put(self, function):
        (self._work.put if _LATENESS else lambda work: work())(function)

    def dawdle(self):
        """Mostly not for long, so that now one stream is far behind and now another."""
        if _LATENESS:
            self.put(lambda: time.sleep(_LATENESS * self._random.random() ** 3))

    def drain(self):
        self._work.join()

    @contextmanager
    def current(self):
        before, _CURRENT.stream = current_stream(), self
        try:
            yield
        finally:
            _CURRENT.stream = before

    def _serve(self):
        try:
            while True:
                self._work.get()()
                self._work.task_done()
        except BaseException:
            traceback.print_exc()
            os.abort()


main_stream = cache(Stream)
os.register_at_fork(after_in_child=lambda: _STREAMS.clear() or main_stream.cache_clear())


def current_stream():
    return getattr(_CURRENT, "stream", None) or main_stream()


def synchronize():
    for stream in _STREAMS:
        stream.drain()


class Event:
    """Two counts in a memfd: how often a host has recorded it, and how many of those its stream has reached."""

    def __init__(self, handle=None):
        self._descriptor = os.open(handle, os.O_RDWR) if handle else os.memfd_create("simulated event")
        os.ftruncate(self._descriptor, 16)
        self._counts = memoryview(mmap.mmap(self._descriptor, 16)).cast("q")

    def ipc_handle(self):
        return f"/proc/{os.getpid()}/fd/{self._descriptor}".encode()

    def record(self):
        self._counts[0] = number = self._counts[0] + 1
        current_stream().put(lambda: self._counts.__setitem__(1, number))

    def wait(self):
        number = self._counts[0]
        current_stream().put(lambda: self._reach(number))
        current_stream().dawdle()

    def synchronize(self):
        self._reach(self._counts[0])

    def _reach(self, number):
        while self._counts[1] < number:
            time.sleep(0.0002)
