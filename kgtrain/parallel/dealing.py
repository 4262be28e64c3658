"""Dealing steps to workers as they come free, so that a slow core holds no other back.

Shares wait in a pipe that all workers read. The system hands each to one reader, and no lock is left held by a
worker that dies.
"""

import os
import select
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress

_SHARE = struct.Struct("qq")
# What any pipe takes in one write, without blocking.
_MOST_SHARES = select.PIPE_BUF // _SHARE.size


def shares(steps: range, workers: int) -> Iterator[range]:
    """Each is a part of what is left. Few are needed, and the last are short, so all workers end at about one time."""
    for room in reversed(range(_MOST_SHARES)):
        size = max(2 * len(steps) // (3 * workers), -(-len(steps) // (room + 1)))
        if not size:
            return
        yield steps[:size]
        steps = steps[size:]


class Dealer(ExitStack):
    """The parent's side."""

    def __init__(self) -> None:
        super().__init__()
        self.descriptor, self._writing = os.pipe()
        self.callback(os.close, self.descriptor)
        self.callback(os.close, self._writing)
        os.set_blocking(self.descriptor, False)

    def deal(self, steps: range, workers: int) -> None:
        os.write(self._writing, b"".join(_SHARE.pack(share.start, share.stop) for share in shares(steps, workers)))


def claimed(descriptor: int) -> Iterator[range]:
    """A worker's side: one share at a time, until none is left."""
    with suppress(BlockingIOError):
        while share := os.read(descriptor, _SHARE.size):
            yield range(*_SHARE.unpack(share))
