"""Running the kernels, which release Python's lock, on all cores."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from kgtrain.machine import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_all_cores(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`. After Ctrl-C, only the calls that have begun are finished."""
    if len(items) < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(usable_cores())
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


class PerThread(threading.local, Generic[Result]):
    """A value, such as a buffer, that each thread makes for itself when it first asks for it."""

    def __init__(self, make: Callable[[], Result]) -> None:
        self._make = make

    def get(self) -> Result:
        if "value" not in vars(self):
            self.value = self._make()
        return self.value
