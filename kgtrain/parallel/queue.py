"""The gradient queue: each worker has a ring of preallocated slots, and every updater takes its own rows from each.

Rows travel through shared memory, and notices about them through pipes. Each process reads one pipe, so the number of
open files grows with the processes and not with their pairs. A pipe orders the memory accesses on both sides, and
unlike a lock it cannot be left held by a process that dies.
"""

import os
import select
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.bus import Arrival, Bus
from kgtrain.kernels.types import MergedGradients
from kgtrain.parallel.memory import SharedMemory
from kgtrain.tables.store import RowStore, TableData

POLL_MILLISECONDS = 200
_ALIGNMENT = 64
_NOTICE = struct.Struct("H")


class PeerLostError(Exception):
    """The process at the other end is gone. The supervisor reports why."""


class RowFormat(NamedTuple):
    """One table's part of a slot."""

    width: int
    squares: int
    rows: int

    @property
    def sizes(self) -> list[int]:
        """The bytes of each field of a `Parcel`."""
        return [8 * self.rows, 4 * self.rows * self.width, 4 * self.rows * self.squares, 4, 8]


class Parcel(NamedTuple):
    """One table's gradients in a slot."""

    gradients: MergedGradients
    lr: Tensor  # ()
    filled: np.ndarray  # (1,) how many of the entries


class Mailbox(NamedTuple):
    """One process's pipes. Slots are used in turn, so a notice is only its sender's number."""

    number: int  # among the workers, or among the updaters
    incoming: int
    outgoing: Sequence[int]  # a worker's to each updater, or an updater's to each worker

    def notify(self, peer: int) -> None:
        try:
            os.write(self.outgoing[peer], _NOTICE.pack(self.number))
        except BrokenPipeError:
            raise PeerLostError from None

    def senders(self, milliseconds: int) -> list[int]:
        """Of the notices that have arrived, or that do so within this time."""
        (waiting := select.poll()).register(self.incoming, select.POLLIN)
        if not waiting.poll(milliseconds):
            return []
        if data := os.read(self.incoming, select.PIPE_BUF):
            return [sender for (sender,) in _NOTICE.iter_unpack(data)]
        raise PeerLostError


def make_mailboxes(workers: int, updaters: int) -> tuple[list[Mailbox], list[Mailbox]]:
    """The workers' and the updaters'."""
    of_workers, of_updaters = ([os.pipe() for _ in range(count)] for count in (workers, updaters))

    def mailboxes(own: list[tuple[int, int]], others: list[tuple[int, int]]) -> list[Mailbox]:
        return [Mailbox(number, reading, [end for _, end in others]) for number, (reading, _) in enumerate(own)]

    return mailboxes(of_workers, of_updaters), mailboxes(of_updaters, of_workers)


class Ring(NamedTuple):
    """One worker's slots. It fills one while the others wait."""

    memory: Tensor  # (slots, bytes) uint8
    formats: Sequence[RowFormat]

    @classmethod
    def of(cls, memory: SharedMemory, formats: Sequence[RowFormat], depth: int) -> "Ring":
        size = sum(_aligned(size) for row in formats for size in row.sizes)
        return cls(memory.zeros((max(1, depth) + 1, size), torch.uint8), formats)

    def slots(self) -> list[list[Parcel]]:
        sizes = [_aligned(size) for row in self.formats for size in row.sizes]
        fields = (iter(slot.split_with_sizes(sizes)) for slot in self.memory)
        return [[_parcel(of_slot, row) for row in self.formats] for of_slot in fields]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _parcel(fields: Iterator[Tensor], row: RowFormat) -> Parcel:
    ids, sums, squares, lr, count = (next(fields)[:size] for size in row.sizes)
    sums, squares = sums.view(torch.float32).view(row.rows, -1), squares.view(torch.float32).view(row.rows, row.squares)
    gradients = MergedGradients(ids.view(torch.int64), sums, squares)
    return Parcel(gradients, lr.view(torch.float32)[0], count.view(torch.int64).numpy())


class GradientQueue:
    """A worker's side of its ring. A step is one slot, unless it has more rows than the format allows for."""

    def __init__(self, ring: Ring, mailbox: Mailbox, depth: int, on_wait: Callable[[], None]) -> None:
        """`on_wait` is called now and then while the worker is blocked."""
        self.depth, self.on_wait = depth, on_wait
        self._slots, self._mailbox, self._sent = ring.slots(), mailbox, 0
        self._applied = [0] * len(mailbox.outgoing)
        self._counters: Counter[str] = Counter()

    @property
    def _open_slot(self) -> list[Parcel]:
        return self._slots[self._sent % len(self._slots)]

    @property
    def _pending(self) -> int:
        return self._sent - min(self._applied)

    def put(self, table: int, gradients: MergedGradients, lr: float | Tensor) -> None:
        """Each table in turn. After the last, the step is sent, which blocks while the ring is full."""
        room = len(self._open_slot[table].gradients.ids)
        for start in range(0, len(gradients.ids), room):
            if start:
                self._send()
            parcel = self._open_slot[table]
            parcel.filled[0] = count = min(room, len(gradients.ids) - start)
            parcel.lr.fill_(lr)
            for target, source in zip(parcel.gradients, gradients, strict=True):
                target[:count] = source[start : start + count]
        if table == len(self._open_slot) - 1:
            self._send()

    def drain(self) -> dict[str, float]:
        """Wait for every update. Gives the counters since the last time."""
        self._wait(0)
        counters, self._counters = self._counters, Counter()
        return {name: counters[name] for name in ("blocked_seconds", "staleness")}

    def _send(self) -> None:
        self._wait(max(1, self.depth) - 1)
        for updater in range(len(self._applied)):
            self._mailbox.notify(updater)
        self._sent += 1
        for parcel in self._open_slot:
            parcel.filled[0] = 0
        if self.depth == 0:
            self._wait(0)
        self._collect(0)
        self._counters["staleness"] += self._pending  # The next lookup misses the updates of these steps.

    def _collect(self, milliseconds: int) -> None:
        for updater in self._mailbox.senders(milliseconds):
            self._applied[updater] += 1

    def _wait(self, most_pending: int) -> None:
        started = time.perf_counter()
        while self._pending > most_pending:
            self._collect(POLL_MILLISECONDS)
            self.on_wait()
        self._counters.update({"blocked_seconds": time.perf_counter() - started})


class DeviceQueue(GradientQueue):
    """For gradients on a GPU, which copies them into a pinned ring by itself, while the host sends the step before."""

    def __init__(self, ring: Ring, mailbox: Mailbox, depth: int, on_wait: Callable[[], None], bus: Bus) -> None:
        super().__init__(ring, mailbox, depth, on_wait)
        self._bus = bus
        self._step: list[Tensor] = []
        self._copying: Arrival | None = None
        fields = [[part for parcel in slot for part in (*parcel.gradients, parcel.lr)] for slot in self._slots]
        self._targets = [[part for part in of_slot if part.numel()] for of_slot in fields]

    def put(self, table: int, gradients: MergedGradients, lr: float | Tensor) -> None:
        """Only notes where the gradients are, so it can be part of a recorded step. The distinct ids come first."""
        assert isinstance(lr, Tensor)
        room = len(self._open_slot[table].gradients.ids)
        self._step += [*(part[:room] for part in gradients if part.numel()), lr]

    def sender(self) -> Callable[[], None]:
        """The function to call each time that the step just put has been launched."""
        step, self._step = self._step, []
        return partial(self._copy, step)

    def drain(self) -> dict[str, float]:
        self._send_copied()
        return super().drain()

    def _copy(self, step: list[Tensor]) -> None:
        self._send_copied()
        for parcel in self._open_slot:
            parcel.filled[0] = len(parcel.gradients.ids)
        self._copying = self._bus.download_into(self._targets[self._sent % len(self._slots)], step)
        if self.depth == 0:
            self._send_copied()

    def _send_copied(self) -> None:
        if self._copying:
            self._copying()
            self._copying = None
            self._send()


class QueuedStore(RowStore):
    """Rows are read straight from the shared table, and written only by their updaters."""

    in_place = False

    def __init__(self, data: TableData, kernels: Kernels, queue: GradientQueue, table: int) -> None:
        super().__init__(data, kernels)
        self.queue, self.table = queue, table

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        self.queue.put(self.table, gradients, lr)

    def flush(self) -> dict[str, float]:
        return self.queue.drain()


def receive(
    rings: Sequence[Ring], mailbox: Mailbox, updaters: int, on_poll: Callable[[], None]
) -> Iterator[tuple[int, MergedGradients, float]]:
    """An updater's side: (table, gradients, lr) from each worker in turn. Asking for more frees the last slot.

    It owns the rows whose id modulo `updaters` is its number. Any other entry has id -1.
    """
    slots, received = [ring.slots() for ring in rings], [0] * len(rings)
    while True:
        on_poll()
        for worker in mailbox.senders(POLL_MILLISECONDS):
            for table, (gradients, lr, (count,)) in enumerate(slots[worker][received[worker] % len(slots[worker])]):
                ids = gradients.ids.numpy()[:count]
                own = torch.from_numpy(np.where(ids % updaters == mailbox.number, ids, -1))
                yield table, MergedGradients(own, gradients.sums[:count], gradients.squares[:count]), float(lr)
            received[worker] += 1
            mailbox.notify(worker)
            on_poll()
