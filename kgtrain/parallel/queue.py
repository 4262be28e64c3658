"""The queue to updaters on the host: each worker has a ring of records, and every updater takes its own rows from each.

Rows travel through shared memory, and notices about them through pipes. Each process reads one pipe, so the number of
open files grows with the processes and not with their pairs. A pipe orders the memory accesses on both sides, and
unlike a lock it cannot be left held by a process that dies.
"""

import os
import select
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.types import MergedGradients
from kgtrain.parallel.ring import Parcel, Ring
from kgtrain.tables.store import RowStore, TableData
from kgtrain.training.transport import Transport

POLL_MILLISECONDS = 200
_NOTICE = struct.Struct("H")


class PeerLostError(Exception):
    """The process at the other end is gone. The supervisor reports why."""


class Mailbox(NamedTuple):
    """One process's pipes. Records are used in turn, so a notice is only its sender's number."""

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

    def mailboxes(pipes: list[tuple[int, int]], others: list[tuple[int, int]]) -> list[Mailbox]:
        return [Mailbox(number, reading, [end for _, end in others]) for number, (reading, _) in enumerate(pipes)]

    return mailboxes(of_workers, of_updaters), mailboxes(of_updaters, of_workers)


class GradientQueue(Transport):
    """A worker's side of its ring. A step is one record, unless it has more rows than the format allows for."""

    def __init__(
        self, ring: Ring, tables: Sequence[str], mailbox: Mailbox, depth: int, on_wait: Callable[[], None]
    ) -> None:
        """The ring has more than `depth` records. `on_wait` is called now and then while the worker is blocked."""
        self.ring, self.depth, self._tables, self._on_wait = ring, depth, list(tables), on_wait
        self._parcels, self._mailbox, self._sent = ring.parcels(), mailbox, 0
        self._applied = [0] * len(mailbox.outgoing)
        self._blocked_seconds, self._staleness = 0.0, 0

    def store(self, table: str, data: TableData, kernels: Kernels) -> RowStore:
        return QueuedStore(data, kernels, self, self._tables.index(table))

    @property
    def open_record(self) -> Tensor:
        return self.ring.memory[self._sent % len(self._parcels)]

    @property
    def _open_parcels(self) -> list[Parcel]:
        return self._parcels[self._sent % len(self._parcels)]

    @property
    def _pending(self) -> int:
        return self._sent - min(self._applied)

    def put(self, table: int, gradients: MergedGradients, lr: float | Tensor) -> None:
        """Each table in turn. After the last, the step is sent, which blocks while the ring is full."""
        ids, owners, room = gradients.ids.numpy(), len(self._applied), self.ring.format.tables[table].rows
        entries = np.flatnonzero(ids >= 0)
        entries = entries[np.argsort(ids[entries] % owners, kind="stable")]
        for start in range(0, len(entries), room):
            if start:
                self._send_filled()
            parcel, part = self._open_parcels[table], entries[start : start + room]
            parcel.starts.numpy()[:] = np.searchsorted(ids[part] % owners, np.arange(owners + 1))
            parcel.lr.fill_(lr)
            for target, source in zip(parcel.gradients, gradients, strict=True):
                torch.index_select(source, 0, torch.from_numpy(part), out=target[: len(part)])
        if table == len(self._tables) - 1:
            self._send_filled()

    def send(self) -> None:
        """The open record."""
        for updater in range(len(self._applied)):
            self._mailbox.notify(updater)
        self._sent += 1

    def wait_for_turn(self, unsent: int = 0) -> None:
        """Until a lookup would miss the updates of at most `depth` steps, of which some may not be sent yet."""
        self._collect(0)
        self._wait(self.depth - unsent)
        self._staleness += self._pending + unsent

    def flush(self) -> dict[str, float]:
        self._wait(0)
        counters = {"blocked_seconds": self._blocked_seconds, "staleness": self._staleness}
        self._blocked_seconds, self._staleness = 0.0, 0
        return counters

    def _send_filled(self) -> None:
        self.send()
        self.wait_for_turn()
        for parcel in self._open_parcels:
            parcel.starts.zero_()

    def _collect(self, milliseconds: int) -> None:
        for updater in self._mailbox.senders(milliseconds):
            self._applied[updater] += 1

    def _wait(self, most_pending: int) -> None:
        started = time.perf_counter()
        while self._pending > most_pending:
            self._collect(POLL_MILLISECONDS)
            self._on_wait()
        self._blocked_seconds += time.perf_counter() - started


class QueuedStore(RowStore):
    """Rows are read straight from the shared table, and written only by their updaters."""

    in_place = False

    def __init__(self, data: TableData, kernels: Kernels, queue: GradientQueue, table: int) -> None:
        super().__init__(data, kernels)
        self.queue, self.table = queue, table

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        self.queue.put(self.table, gradients, lr)


def receive(
    rings: Sequence[Ring], mailbox: Mailbox, on_poll: Callable[[], None]
) -> Iterator[tuple[int, MergedGradients, float]]:
    """An updater's side: (table, its own gradients, lr) from each worker in turn. Asking for more frees the last."""
    records, received = [ring.parcels() for ring in rings], [0] * len(rings)
    while True:
        on_poll()
        for worker in mailbox.senders(POLL_MILLISECONDS):
            for table, (gradients, starts, lr) in enumerate(records[worker][received[worker] % len(records[worker])]):
                entries = slice(*starts.numpy()[mailbox.number : mailbox.number + 2])
                yield table, MergedGradients(*(part[entries] for part in gradients)), float(lr)
            received[worker] += 1
            mailbox.notify(worker)
            on_poll()
