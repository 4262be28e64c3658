"""The gradient queue: one ring of preallocated slots from each worker to each updater.

Rows travel through shared memory, and notices about them through a pipe in each direction. A pipe orders the memory
accesses on both sides, and it reports a dead peer, where a lock would stay held for ever.
"""

import os
import select
import struct
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.types import MergedGradients
from kgtrain.parallel.memory import SharedMemory
from kgtrain.tables.store import LocalStore, TableData

MAX_SLOT_BYTES = 2**24
POLL_MILLISECONDS = 200
_NOTICE = struct.Struct("qqd")  # table, rows, lr; slots are used in turn, so none is named
_ALIGNMENT = 64


class PeerLostError(Exception):
    """The process at the other end is gone. The supervisor reports why."""


class RowFormat(NamedTuple):
    """One table's part of a message."""

    width: int
    squares: int
    rows_per_step: int

    @property
    def row_bytes(self) -> int:
        return 8 + 4 * (self.width + self.squares)


class RingEnd(NamedTuple):
    """What one process has of a ring."""

    slots: Tensor  # (slots, bytes) uint8
    formats: Sequence[RowFormat]
    incoming: int  # pipe descriptors
    outgoing: int

    def views(self) -> list[list[MergedGradients]]:
        """For each slot, its memory laid out for each table."""
        return [[_laid_out(slot, row) for row in self.formats] for slot in self.slots]

    def write(self, data: bytes) -> None:
        try:
            os.write(self.outgoing, data)
        except BrokenPipeError:
            raise PeerLostError from None

    def read(self, size: int) -> bytes:
        if data := os.read(self.incoming, size):
            return data
        raise PeerLostError


def _laid_out(slot: Tensor, row: RowFormat) -> MergedGradients:
    capacity = (len(slot) - _ALIGNMENT) // row.row_bytes
    floats = slot[: 4 * capacity * (row.width + row.squares)].view(torch.float32)
    sums, squares = floats.split_with_sizes([capacity * row.width, capacity * row.squares])
    ids = slot[-8 * capacity :].view(torch.int64)
    return MergedGradients(ids, sums.view(capacity, row.width), squares.view(capacity, row.squares))


def make_ring(
    memory: SharedMemory, formats: Sequence[RowFormat], updaters: int, depth: int, max_slot_bytes: int = MAX_SLOT_BYTES
) -> tuple[RingEnd, RingEnd]:
    """The worker's end and the updater's. A slot holds an updater's usual share of a step's rows of one table."""
    usual = max(row.row_bytes * min(row.rows_per_step, 16 + row.rows_per_step * 5 // (4 * updaters)) for row in formats)
    size = max(min(usual, max_slot_bytes), *(row.row_bytes for row in formats))
    slots = memory.zeros((max(1, depth) * len(formats), size + -size % _ALIGNMENT + _ALIGNMENT), torch.uint8)
    notices, receipts = os.pipe(), os.pipe()
    return RingEnd(slots, formats, receipts[0], notices[1]), RingEnd(slots, formats, notices[0], receipts[1])


class _Outbox:
    def __init__(self, end: RingEnd) -> None:
        self.end, self.views, self.sent = end, end.views(), 0
        self.steps: deque[int] = deque()  # the step of each slot that is not yet applied, oldest first
        self._receipts = select.poll()
        self._receipts.register(end.incoming, select.POLLIN)

    def collect(self, milliseconds: int) -> None:
        """Free the slots that the updater has finished with."""
        if self.steps and self._receipts.poll(milliseconds):
            for _ in self.end.read(len(self.steps)):
                self.steps.popleft()


class GradientQueue:
    """A worker's side of its rings. Updater u owns the rows whose id modulo the number of updaters is u."""

    def __init__(self, ends: Sequence[RingEnd], depth: int, kernels: Kernels, on_wait: Callable[[], None]) -> None:
        """`on_wait` is called now and then while the worker is blocked."""
        self.depth, self.kernels, self.on_wait = depth, kernels, on_wait
        self._outboxes = [_Outbox(end) for end in ends]
        self._tables, self._messages = len(ends[0].formats), 0
        self._counters: Counter[str] = Counter()

    def send(self, table: int, gradients: MergedGradients, lr: float) -> None:
        """One message for each table makes a step. Blocks while a ring is full."""
        step, ids = self._messages // self._tables, gradients.ids.numpy()
        owners = np.where(ids >= 0, ids % len(self._outboxes), -1)
        for updater, outbox in enumerate(self._outboxes):
            entries = torch.from_numpy(np.flatnonzero(owners == updater))
            # Even an empty share takes a slot, so that a ring never holds more steps than its depth.
            for part in entries.split(len(outbox.views[0][table].ids)):
                self._wait(outbox, len(outbox.views) - 1)
                slot, count = outbox.views[outbox.sent % len(outbox.views)][table], len(part)
                torch.index_select(gradients.ids, 0, part, out=slot.ids[:count])
                self.kernels.gather(gradients.sums, part, slot.sums[:count])
                self.kernels.gather(gradients.squares, part, slot.squares[:count])
                outbox.end.write(_NOTICE.pack(table, count, lr))
                outbox.sent += 1
                outbox.steps.append(step)
        self._messages += 1
        if self.depth == 0:
            self.drain()

    def drain(self) -> None:
        for outbox in self._outboxes:
            self._wait(outbox, 0)

    def note_staleness(self) -> None:
        """Count the worker's own earlier steps whose updates a lookup would miss now."""
        step = self._messages // self._tables
        for outbox in self._outboxes:
            outbox.collect(0)
        self._counters["staleness"] += step - min((box.steps[0] for box in self._outboxes if box.steps), default=step)

    def take_counters(self) -> dict[str, float]:
        counters, self._counters = self._counters, Counter()
        return {name: counters[name] for name in ("blocked_seconds", "staleness")}

    def _wait(self, outbox: _Outbox, most_pending: int) -> None:
        started = time.perf_counter()
        while len(outbox.steps) > most_pending:
            outbox.collect(POLL_MILLISECONDS)
            self.on_wait()
        self._counters.update({"blocked_seconds": time.perf_counter() - started})


class QueuedStore(LocalStore):
    """Rows are read straight from the shared table, and written only by their updaters."""

    def __init__(self, data: TableData, kernels: Kernels, queue: GradientQueue, table: int) -> None:
        super().__init__(data, kernels)
        self.queue, self.table = queue, table

    def lookup(self, ids: Tensor, out: Tensor) -> None:
        if self.table == 0:
            self.queue.note_staleness()
        super().lookup(ids, out)

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        self.queue.send(self.table, gradients, float(lr))

    def flush(self) -> None:
        self.queue.drain()


def receive(ends: Sequence[RingEnd], on_poll: Callable[[], None]) -> Iterator[tuple[int, MergedGradients, float]]:
    """An updater's side: (table, gradients, lr) from each worker in turn. Asking for the next frees the last's slot."""
    views, received = [end.views() for end in ends], [0] * len(ends)
    workers = {end.incoming: worker for worker, end in enumerate(ends)}
    notices = select.poll()
    for descriptor in workers:
        notices.register(descriptor, select.POLLIN)
    while True:
        on_poll()
        for descriptor, _ in notices.poll(POLL_MILLISECONDS):
            worker = workers[descriptor]
            table, count, lr = _NOTICE.unpack(ends[worker].read(_NOTICE.size))
            slot = views[worker][received[worker] % len(views[worker])][table]
            yield table, MergedGradients(*(part[:count] for part in slot)), lr
            received[worker] += 1
            ends[worker].write(b"\0")
